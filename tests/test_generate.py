import re
import subprocess
import sys

import imageio_ffmpeg
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from dnnlib import UserError
from frugan.inference import files
from frugan.inference.generation import closed_curve
from frugan.inference.options import NumberList
from tests.helpers import ROOT, invoke, reference_file, refusal
from tests.model_helpers import (
    REFERENCE_MODELS,
    grey_error,
    read_picture,
    saved_fastgan,
    saved_stylegan2,
    seed_z,
)
from training.models.snapshots import save_snapshot


def generate(network, outdir, *flags):
    return invoke("generate", f"--network={network}", f"--outdir={outdir}", *flags)


def video_frames(path):
    reader = imageio_ffmpeg.read_frames(str(path))
    facts = next(reader)
    width, height = facts["size"]
    return [np.frombuffer(data, np.uint8).reshape(height, width, 3).astype(int) for data in reader], facts


@pytest.mark.parametrize("name", REFERENCE_MODELS)
@pytest.mark.parametrize(("key", "noise_mode"), [("img", "const"), ("img_no_noise", "none")])
def test_a_seed_gives_nvidias_picture(tmp_path, name, key, noise_mode):
    reference = np.load(reference_file(f"{name}.npz"))
    for seed, (image, label) in enumerate(zip(reference[key], reference["c"], strict=True)):
        flags = ["--seeds=0-3", f"--noise-mode={noise_mode}", f"--batch={seed + 1}"]
        flags += [f"--class={label.argmax()}"] if len(label) else []
        generate(reference_file(f"{name}.pkl"), tmp_path, *flags)
        assert (
            grey_error(tmp_path / f"seed{seed:04}.png", image) <= 1
        )  # Also holds grey models to grey files.


def test_truncation_classes_and_grid(tmp_path):
    path, networks = saved_stylegan2(tmp_path, ["cat", "dog", "0"])
    G, seeds = networks["G_ema"], [7, 3, 4, 5, 2**32 - 1]
    for given_class, index in (("dog", 1), ("2", 2), ("0", 2)):
        flags = ["--seeds=7,3-5,4294967295", "--trunc=0.6", f"--class={given_class}", "--grid", "--batch=2"]
        generate(path, tmp_path, *flags)
        ws = G.mapping(seed_z(seeds, G.z_dim), torch.eye(3)[[index] * 5])
        expected = G.synthesis(G.mapping.w_avg + 0.6 * (ws - G.mapping.w_avg), noise_mode="const")
        for seed, image in zip(seeds, expected, strict=True):
            assert grey_error(tmp_path / f"seed{seed:04}.png", image) <= 1
    grid = read_picture(tmp_path / "grid.png")
    assert grid.shape == (32, 48, 3) and not grid[16:, 32:].any()
    assert np.array_equal(grid[16:, :16], read_picture(tmp_path / "seed0005.png"))
    assert "one of cat, dog, 0" in refusal(
        "generate", f"--network={path}", f"--outdir={tmp_path}", "--seeds=1"
    )


def test_random_noise_differs_between_calls(tmp_path):
    path, _ = saved_stylegan2(tmp_path)
    for folder in "ab":
        generate(path, tmp_path / folder, "--seeds=0", "--noise-mode=random")
    assert not np.array_equal(*(read_picture(tmp_path / folder / "seed0000.png") for folder in "ab"))


def test_saved_codes_need_no_class(tmp_path):
    path, networks = saved_stylegan2(tmp_path, ["a", "b"])
    ws = torch.randn(2, 6, 12)
    np.savez(tmp_path / "w.npz", w=ws.double().numpy())
    generate(path, tmp_path, f"--projected-w={tmp_path / 'w.npz'}", "--grid=1")
    for index, image in enumerate(networks["G_ema"].synthesis(ws, noise_mode="const")):
        assert grey_error(tmp_path / f"proj{index:02}.png", image) <= 1
    assert read_picture(tmp_path / "grid.png").shape == (32, 16, 3)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"w": np.zeros((1, 18, 512))}, "needs [n, 6, 12]"),
        ({"w": np.full((1, 6, 12), np.nan)}, "not finite"),
        ({"w": np.array([{}])}, "not an .npz"),
        ({"z": np.zeros(3)}, "not an .npz"),
    ],
)
def test_unusable_codes(tmp_path, arrays, message):
    np.savez(tmp_path / "w.npz", **arrays)
    flags = [f"--network={saved_stylegan2(tmp_path)[0]}", f"--projected-w={tmp_path / 'w.npz'}"]
    assert message in refusal("generate", *flags, f"--outdir={tmp_path}")


@pytest.mark.parametrize("kind", ["mp4", "gif"])
def test_a_video_passes_through_the_seeds_and_loops(tmp_path, kind):
    path, _ = saved_stylegan2(tmp_path, channels=1)
    generate(path, tmp_path, "--seeds=1-3", f"--video={kind}", "--frames=6", "--fps=20")
    frames, facts = video_frames(tmp_path / f"video.{kind}")
    assert len(frames) == 18 and facts["fps"] == 20
    for seed in (1, 2, 3):
        errors = [np.abs(frame - read_picture(tmp_path / f"seed{seed:04}.png")).mean() for frame in frames]
        assert np.argmin(errors) == 6 * (seed - 1) and min(errors) < 4
    if kind == "gif":
        with Image.open(tmp_path / "video.gif") as gif:
            assert gif.info["loop"] == 0


def test_video_colours_survive(tmp_path):
    colour = np.array([200, 40, 90], np.uint8)
    files.save_video(tmp_path / "a b.mp4", [np.tile(colour, (16, 16, 1))] * 2, 10)
    assert np.abs(video_frames(tmp_path / "a b.mp4")[0][0] - colour).max() <= 3


def test_a_failed_video_leaves_nothing(tmp_path):
    with pytest.raises(UserError, match="cannot write"):  # H.264 needs even sizes.
        files.save_video(tmp_path / "odd.mp4", [np.zeros((99, 99, 3), np.uint8)] * 500, 10)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("count", [2, 5])
def test_the_curve_has_no_jump_or_kink(count):
    points = torch.randn(count, 3, dtype=torch.float64)
    curve = torch.stack(list(closed_curve(iter(points), 200)))
    torch.testing.assert_close(curve[::200], points)
    bend = curve.roll(1, 0) - 2 * curve + curve.roll(-1, 0)
    assert bend.abs().max() < 20 * points.abs().max() / 200**2  # A kink would be of order 1 / 200.


def test_fastgan_generates_without_its_discriminator_or_timm(tmp_path):
    path, G = saved_fastgan(tmp_path, c_dim=2)
    script = "import sys, generate; generate.main(standalone_mode=False); assert 'timm' not in sys.modules"
    flags = [f"--network={path}", f"--outdir={tmp_path}", "--seeds=4,9", "--class=1", "--video", "--frames=2"]
    subprocess.run([sys.executable, "-c", script, *flags], cwd=ROOT, check=True)
    (image,) = G(seed_z([9], G.z_dim), torch.tensor([[0.0, 1.0]]), noise_mode="const")
    assert grey_error(tmp_path / "seed0009.png", image) <= 1
    assert len(video_frames(tmp_path / "video.mp4")[0]) == 4


def test_what_fastgan_cannot_do_is_refused(tmp_path):
    path, _ = saved_fastgan(tmp_path, lite=True)
    model, out = f"--network={path}", f"--outdir={tmp_path / 'out'}"
    for command in (
        ("style_mixing", out, "--rows=0", "--cols=1"),
        ("export", f"--out={tmp_path / 'out' / 'a.pkl'}"),
    ):
        assert "StyleGAN2" in refusal(*command, model)
    assert "needs a generator with noise inputs" in refusal(
        "generate", model, out, "--seeds=0", "--noise-mode=none"
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "either --seeds, --count or --projected-w"),
        ("--seeds=5-2", "run upwards"),
        ("--seeds=4294967296", "stay below"),
        ("--seeds=a", "not a number"),
        ("--seeds=0-4000000000", "at most 1,000,000"),
        ("--seeds=0 --class=1", "unconditional"),
        ("--seeds=0 --trunc=nan", "finite"),
        ("--seeds=0 --video", "at least two"),
        ("--seeds=0,1 --video=a.avi", "mp4, gif"),
        ("--seeds=0 --fps=10", "need --video"),
        ("--seeds=0 --drs-percentile=0", "need --drs"),
        ("--seeds=0 --drs --noise-mode=random", "fixed pictures"),
        ("--seeds=0 --grid=9999999", "too large"),
    ],
)
def test_bad_flags(tmp_path, flags, message):
    path, _ = saved_stylegan2(tmp_path)
    assert message in refusal("generate", f"--network={path}", f"--outdir={tmp_path / 'out'}", *flags.split())
    assert not (tmp_path / "out").exists()


def test_a_diverged_model_gives_no_black_pictures(tmp_path):
    path, networks = saved_stylegan2(tmp_path)
    networks["G_ema"].synthesis.b8.conv1.bias[0] = torch.nan
    save_snapshot(path, networks, {})
    assert "not finite" in refusal("generate", f"--network={path}", f"--outdir={tmp_path}", "--seeds=0")
    assert not list(tmp_path.glob("*.png"))


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 2**32 - 9), st.integers(0, 8)), min_size=1))
def test_number_lists(runs):
    text = ",".join(f"{first}-{first + more}" if more else str(first) for first, more in runs)
    assert NumberList()(text) == tuple(first + step for first, more in runs for step in range(more + 1))


def test_help_needs_no_torch():
    script = "import sys, generate, style_mixing, projector, export; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize("timestep", [False, True])
def test_drs_keeps_seeds_that_the_discriminator_prefers(tmp_path, timestep):
    path, networks = saved_stylegan2(tmp_path, ["a", "b"], timestep=timestep)
    networks["D"].b4.out.weight.data *= 200  # A new D hardly tells samples apart.
    save_snapshot(path, networks, {"class_names": ["a", "b"]})
    flags = ["--seeds=0-59", "--class=b", "--drs", "--drs-burn-in=256"]
    output = generate(path, tmp_path / "out", *flags).stdout
    kept = sorted(int(file.stem[4:]) for file in (tmp_path / "out").iterdir())
    assert len(kept) == 60
    assert 10 < float(re.search(r"acceptance rate: ([\d.]+)%", output)[1]) < 50
    count = kept[-1] // 32 * 32 + 32
    images = networks["G_ema"](seed_z(range(count), 8), torch.eye(2)[[1] * count], noise_mode="const")
    label = torch.eye(2 + timestep)[[1] * 32]
    logits = torch.cat([networks["D"](group, label) for group in images.split(32)]).detach()
    assert logits[kept].mean() > logits.mean() + 0.3 * logits.std()
    assert grey_error(tmp_path / "out" / f"seed{kept[-1]:04}.png", images[kept[-1]]) <= 1
    generate(path, tmp_path / "again", *flags, "--batch=7")
    assert sorted(int(file.stem[4:]) for file in (tmp_path / "again").iterdir()) == kept


def test_style_mixing(tmp_path):
    path, networks = saved_stylegan2(tmp_path, ["a", "b"])
    flags = [f"--network={path}", f"--outdir={tmp_path}", "--rows=5,1", "--cols=1,8,9", "--class=b"]
    invoke("style_mixing", *flags, "--styles=0-2")
    G = networks["G_ema"]
    coarse, fine = G.mapping(seed_z([8, 5], G.z_dim), torch.eye(2)[[1, 1]])
    (image,) = G.synthesis(torch.cat([coarse[:3], fine[3:]])[None], noise_mode="const")
    assert grey_error(tmp_path / "5-8.png", image) <= 1
    layout = [[None, "1-1", "8-8", "9-9"], ["5-5", "5-1", "5-8", "5-9"], ["1-1", "1-1", "1-8", "1-9"]]
    black = np.zeros((16, 16, 3))
    rows = [[read_picture(tmp_path / f"{name}.png") if name else black for name in row] for row in layout]
    assert np.array_equal(read_picture(tmp_path / "grid.png"), np.vstack([np.hstack(row) for row in rows]))
    assert "layers 0 to 5" in refusal("style_mixing", *flags, "--styles=6")
    invoke("style_mixing", *flags)  # The default reaches past this small model's layers, and takes all six.
    assert np.abs(read_picture(tmp_path / "5-8.png") - read_picture(tmp_path / "8-8.png")).max() <= 1
