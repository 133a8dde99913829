"""Labelled sets, the filter for copies, what a picture says about itself, and videos of grids."""

import json

import imageio_ffmpeg
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder

from frugan.inference.projection import project
from tests.builders import QUICK, trainer_for
from tests.helpers import invoke, refusal
from tests.model_helpers import read_picture, saved_fastgan, saved_stylegan2
from tests.test_shapes import photos


def settings_of(path):
    with Image.open(path) as image:
        return json.loads(image.info["Comment"])


def test_every_class_gets_a_folder_and_a_row(tmp_path):
    names = ["Katze ä", "../=up", "CAT", "cat"]
    network, out = f"--network={saved_stylegan2(tmp_path, names)[0]}", tmp_path / "set"
    for _ in range(2):
        invoke("generate", network, "--class=all", "--count=3", f"--outdir={out}")
    rows = [json.loads(line) for line in (out / "metadata.jsonl").read_text().splitlines()]
    assert [(row["label"], row["seed"]) for row in rows] == [
        (name, seed) for name in names for seed in range(3)
    ]
    read = ImageFolder(out)
    assert {path for path, _ in read.samples} == {str(out / row["file_name"]) for row in rows}
    assert len({name.lower() for name in read.classes}) == 4 and "Katze ä" in read.classes
    invoke("generate", network, "--class=../=up", "--seeds=2", f"--outdir={tmp_path}")
    assert (
        np.abs(read_picture(tmp_path / "seed0002.png") - read_picture(out / rows[5]["file_name"])).max() <= 1
    )
    assert "seed0002.png would not belong" in refusal(
        "generate", network, "--class=all", "--count=2", f"--outdir={out}"
    )


def test_copies_are_passed_over_and_counted(tmp_path):
    network = f"--network={saved_stylegan2(tmp_path, resolution=32)[0]}"
    invoke("generate", network, "--seeds=1,3", f"--outdir={tmp_path / 'drawn'}")
    data = photos(tmp_path / "photos", (32, 32))
    for seed in (1, 3):
        Image.open(tmp_path / f"drawn/seed000{seed}.png").save(data / f"photo{seed}.png")
    flags = [network, "--count=5", "--no-copies", f"--outdir={tmp_path / 'out'}"]
    assert "--data" in refusal("generate", *flags)
    said = invoke("generate", *flags, f"--data={data}").stdout
    seeds = sorted(settings_of(path)["seed"] for path in (tmp_path / "out").iterdir())
    assert len(seeds) == 5 and not {1, 3} & {*seeds}
    assert f"Passed over {seeds[-1] + 1 - 5} near copies" in said


def test_a_picture_says_how_to_draw_it_again(tmp_path):
    network = saved_stylegan2(tmp_path, ["cat", "dog"], resolution=32)[0]
    flags = ["--seeds=5,7", "--class=1", "--trunc=0.7", "--grid=2", "--show-seeds"]
    invoke("generate", f"--network={network}", *flags, f"--outdir={tmp_path}")
    said = settings_of(tmp_path / "seed0007.png")
    assert (said["network"], said["seed"], said["class"], said["trunc"]) == (network.name, 7, "dog", 0.7)
    assert settings_of(tmp_path / "grid.png")["seeds"] == [5, 7]
    changed = (read_picture(tmp_path / "grid.png")[:, 32:] != read_picture(tmp_path / "seed0007.png")).any(2)
    assert changed[16:, :16].any() and not changed[:16].any()


@pytest.fixture(params=["fastgan", "quick"])
def without_w(request, tmp_path):
    return (
        saved_fastgan(tmp_path, c_dim=2)[1]
        if request.param == "fastgan"
        else trainer_for(**QUICK, label_dim=2).G_ema
    )


def test_truncation_draws_a_class_together(without_w):
    z, c = torch.randn(16, without_w.z_dim), torch.eye(2).repeat(8, 1)
    drawn = [without_w(z, c, noise_mode="const", truncation_psi=psi) for psi in (1, 0.5, 0)]
    spreads = [float(images[::2].std(0).mean()) for images in drawn]
    assert spreads[0] > spreads[1] > 100 * spreads[2]
    assert not torch.allclose(drawn[2][0], drawn[2][1])


def test_projection_finds_a_picture_without_a_w_space(without_w):
    def draw(z):
        return without_w(z, torch.eye(2)[1:].expand(len(z), -1), noise_mode="const")

    def distance(a, b):
        return (a - b).square().mean((1, 2, 3))

    target, others = draw(torch.randn(1, without_w.z_dim)), draw(torch.randn(64, without_w.z_dim))
    found = draw(project(without_w, torch.eye(2)[1:], target, distance, 60)[-1:])
    assert distance(found, target) < 0.3 * distance(others, target).min()


def test_the_video_commands_of_other_tools(tmp_path):
    network = f"--network={saved_stylegan2(tmp_path)[0]}"
    invoke("gen_images", network, "--trunc=1.0", "--seeds=2", f"--outdir={tmp_path}")
    invoke(
        "gen_video", network, "--seeds=0-7", "--grid=2x1", "--w-frames=3", f"--output={tmp_path / 'a.mp4'}"
    )
    frames = imageio_ffmpeg.read_frames(str(tmp_path / "a.mp4"))
    assert next(frames)["size"] == (32, 16) and len(list(frames)) == 12
    flags = [
        "--num-cols=2",
        "--num-phases=2",
        "--resolution=16",
        "--transition-frames=2",
        "--static-frames=0",
    ]
    invoke("generate_gif", network, *flags, f"--output={tmp_path / 'a.gif'}")
    second_cell = np.asarray(Image.open(tmp_path / "a.gif").convert("RGB"))[:, 16:]
    assert np.abs(second_cell - read_picture(tmp_path / "seed0002.png")).mean() < 6
