"""`--cfg=quick` through the command line."""

import json
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import frugan
from tests.helpers import invoke, refusal, run, shared
from tests.train_helpers import assert_same_state, quick_flags, states, ticks
from training.data import demo
from training.families import quick
from training.loss.quick import alignment, codes, game


@pytest.fixture
def flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for module, name in (
        (alignment, "STEPS"),
        (codes, "FITTING_STEPS"),
        (codes, "BALANCING_STEPS"),
        (game, "WARM_ITERATIONS"),
    ):
        monkeypatch.setattr(module, name, 5)
    return [*quick_flags(tmp_path), "--tick=0.008"]


def grey_classes(folder, count=11):
    with zipfile.ZipFile(demo.pictures()) as archive:
        for index, name in enumerate(archive.namelist()[:count]):
            (folder / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
            Image.open(archive.open(name)).convert("L").save(folder / "ab"[index % 2] / name)
    return f"--data={folder}"


def test_labelled_grey_images_train_continue_exactly_and_give_a_video_and_onnx(flags, tmp_path, monkeypatch):
    monkeypatch.setattr("frugan_core.overfitting.signs", torch.sigmoid)  # So that p and N rise.
    flags += [grey_classes(tmp_path / "photos"), "--cond=1"]
    output = invoke("train", *flags, "--run-dir=whole", "--kimg=0.048").stdout
    for kimg in (0.016, 0.032, 0.048):  # In the warm-up, and in the game.
        invoke("train", *flags, "--run-dir=parts", f"--kimg={kimg}")
    first, second = (safetensors.torch.load_file(states(tmp_path / name)[-1]) for name in ("whole", "parts"))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    last = ticks(tmp_path / "whole")[-1]
    assert last["Progress/dani_T"]["mean"] > 5 and last["Progress/reject_N"]["mean"] == 1
    assert "It will take roughly" in output

    assert first["loss.codes"].shape[0] == 11
    snapshot = safetensors.torch.load_file(sorted(tmp_path.glob("whole/network-*"))[-1])
    assert not any(11 in tensor.shape for tensor in snapshot.values())
    assert frugan.load("whole").generate(0, class_name="b")[0].mode == "L"
    common = ["--network=whole", "--class=a", "--seeds=0,1", "--outdir=out"]
    invoke("generate", *common, "--video", "--frames=2", "--drs", "--drs-burn-in=4")
    assert "within" in invoke("export", "--network=whole", "--out=model.onnx").stdout


def test_a_large_set_keeps_a_bounded_number_of_anchors_and_can_be_fine_tuned_on(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(quick, "MOST_ANCHORS", 7)
    invoke("train", *flags, "--run-dir=run", "--kimg=0.024")
    assert len(safetensors.torch.load_file(states(tmp_path / "run")[-1])["loss.codes"]) == 7
    source = sorted(tmp_path.glob("run/network-*"))[-1]
    assert (
        "Fine-tuning"
        in invoke("train", "--cfg=quick", f"--resume={source}", "--resolution=64", "--kimg=0.008").stdout
    )


def test_identical_photos_train(flags, tmp_path):
    (tmp_path / "same").mkdir()
    for index in range(6):
        Image.new("RGB", (20, 20), "red").save(tmp_path / f"same/{index}.png")
    invoke("train", *flags, "--data=same", "--run-dir=run", "--kimg=0.028")
    assert ticks(tmp_path / "run")[-1]["Progress/nonfinite_steps"]["mean"] == 0


@pytest.mark.slow
def test_two_processes_train_and_continue_exactly(flags, tmp_path):
    flags += ["--subset=6", "--gpus=2", "--without=warmup,alignment"]
    run("train", *flags, "--run-dir=whole", "--kimg=0.016")
    for kimg in (0.008, 0.016):
        run("train", *flags, "--run-dir=parts", f"--kimg={kimg}")
    assert_same_state(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--subset=4", "at least 5"),
        ("--without=colour", "--without has no 'colour'"),
        ("--resolution=1024", "32 to 512"),
        ("--precision=fp16", "overflow"),
        ("--cbase=64", "no effect"),
    ],
)
def test_bad_flags(flag, cause):
    assert cause in refusal("train", "--cfg=quick", flag, "--dry-run")


@pytest.mark.slow
def test_it_learns_new_faces_and_glides_between_them(tmp_path):
    data = shared("data/100-shot-obama.zip")
    result = frugan.train(data, cfg="quick", resolution=64, mirror=True, kimg=10, run_dir=tmp_path / "run")
    scores = frugan.score(result, metrics="fd_dinov2,memorization", dinov2="small", num_gen=200)
    assert scores["fd_dinov2"] < 550 and scores["memorization_copy_rate"] <= 0.05
    assert "cover" in json.loads((result.path / "status.json").read_text())["copies"]
    G, angles = result.load("cpu").G, torch.linspace(0, np.pi / 2, 101)[:, None]
    start, end = torch.randn(2, G.z_dim)
    steps = G(angles.cos() * start + angles.sin() * end, None).diff(dim=0).flatten(1).norm(dim=1)
    assert steps.max() < 5 * steps.median()
