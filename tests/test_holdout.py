"""`--holdout`, and the metrics for few references."""

import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps
from scipy.spatial.distance import cdist
from torch_fidelity.metric_kid import mmd2

import frugan
from metrics import density_coverage, kernel_distance
from tests.helpers import invoke, refusal
from tests.metrics_helpers import random_images, use_small_detectors, write_images
from tests.train_helpers import STYLEGAN2, TINY, assert_same_state, ticks
from training.data import holdout
from training.dataset import ImageFolderDataset

CPU = torch.device("cpu")


def held_out(run):
    return json.loads((run / "training_options.json").read_text())["training_set_kwargs"]["held_out"]


def test_the_kernel_distance_is_torch_fidelitys_and_has_no_bias_with_few_reals(monkeypatch):
    monkeypatch.setattr(kernel_distance, "BLOCK", 16)
    fakes, reals = torch.randn(40, 8) + 0.5, torch.randn(40, 8)
    pairs = ((fakes, fakes), (fakes, reals), (reals, reals))
    expected = mmd2(*(((x.double() @ y.double().T / 8 + 1) ** 3).numpy() for x, y in pairs))
    assert kernel_distance.whole_kernel_distance(fakes, reals, CPU) == pytest.approx(expected, rel=1e-9)
    draws = [
        kernel_distance.whole_kernel_distance(torch.randn(60, 8), torch.randn(10, 8), CPU) for _ in range(300)
    ]
    assert abs(np.mean(draws)) < 3 * np.std(draws) / 300**0.5


def test_density_and_coverage_are_the_papers(monkeypatch):
    monkeypatch.setattr(density_coverage, "ROW_BLOCK", 32)
    fakes, reals = 0.7 * torch.randn(90, 6) + 0.8, torch.randn(25, 6)
    inside = cdist(reals, fakes) < np.sort(cdist(reals, reals))[:, 5:6]
    expected = {"density": inside.sum() / (5 * 90), "coverage": inside.any(1).mean()}
    assert (
        density_coverage.density_coverage(fakes, reals) == pytest.approx(expected)
        and expected["coverage"] < 1
    )


@pytest.mark.parametrize("count", [3, 8, 13])
def test_versions_of_a_photo_stay_on_one_side(count):
    changes = [
        lambda photo: ImageEnhance.Brightness(photo).enhance(0.6),
        lambda photo: ImageOps.mirror(photo.convert("L").convert("RGB")),
        lambda photo: photo.crop((11, 3, 59, 51)).resize((64, 64)),
    ]
    photos = [
        Image.fromarray(x.transpose(1, 2, 0)).resize((64, 64), Image.BICUBIC) for x in random_images(18, 8)
    ]
    photos += [changes[index % 3](photos[index]) for index in range(12)]
    held = holdout.choose(lambda index: np.asarray(photos[index]).transpose(2, 0, 1), 30, count)
    assert len(held) == count and all((index in held) == (index + 18 in held) for index in range(12))


def test_a_run_never_sees_them_scores_against_them_and_continues(tmp_path, monkeypatch):
    use_small_detectors(monkeypatch)
    monkeypatch.chdir(tmp_path)
    photos = write_images(tmp_path / "photos", random_images(20))
    flags = [
        *TINY,
        "--data=photos",
        "--holdout=7",
        "--tick=0.016",
        "--metrics=kd_dinov2,dc_dinov2",
        "--num-gen=16",
    ]
    assert "real/holdout/fake" in invoke("train", *flags, "--kimg=0.032", "--run-dir=run").stdout
    invoke("train", *flags, "--kimg=0.016", "--run-dir=parts")
    invoke("train", "--resume=parts", "--kimg=0.032")
    invoke("train", *flags, "--kimg=0.004", "--seed=5", "--subset=4", "--resolution=16", "--run-dir=other")
    assert held_out(tmp_path / "run") == held_out(tmp_path / "other")
    assert "held-out reals" in (tmp_path / "run/report.html").read_text()

    for folder in ("seen", "unseen"):
        (tmp_path / folder).mkdir()
    for index, path in enumerate(sorted(photos.iterdir())):
        (tmp_path / ("unseen" if index in held_out(tmp_path / "run") else "seen") / path.name).write_bytes(
            path.read_bytes()
        )
    invoke("train", *TINY, "--data=seen", "--metrics=none", "--kimg=0.032", "--run-dir=without")
    for other in ("parts", "without"):
        assert_same_state(tmp_path / "run", tmp_path / other)

    asked = {"metrics": "fd_dinov2,kd_clip,dc_dinov2,memorization", "num_gen": 16, "outdir": "scores"}
    scores = frugan.score("run", **asked)
    direct, seen = (frugan.score("run", data=name, resize=True, **asked) for name in ("unseen", "seen"))
    for name, suffix in (
        ("fd_dinov2", ""),
        ("kd_clip", ""),
        ("dc_dinov2", "_density"),
        ("dc_dinov2", "_coverage"),
    ):
        assert scores[f"{name}_holdout{suffix}"] == pytest.approx(direct[name + suffix])
    assert scores["memorization_distance_ratio"] == pytest.approx(seen["memorization_distance_ratio"])
    assert "kd_dinov2_holdout" in list(frugan.Run(tmp_path / "run").scores.values())[-1]


def test_the_gap_opens_when_d_learns_a_few_images_by_heart(tmp_path):
    photos = write_images(tmp_path / "photos", random_images(24))
    flags = [f"--data={photos}", "--holdout=20", "--metrics=none", "--cmax=32", "--cbase=256", "--tick=0.2"]
    invoke("train", *STYLEGAN2, *flags, "--kimg=0.6", f"--run-dir={tmp_path / 'run'}")
    last = ticks(tmp_path / "run")[-1]
    assert last["Loss/scores/holdout"]["mean"] < last["Loss/scores/real"]["mean"]
    assert frugan.Run(tmp_path / "run").summary["holdout_gap"] > 0.5


def test_impossible_counts_are_refused(tmp_path):
    same = write_images(tmp_path / "same", random_images(1).repeat(5, 0))
    flags = [*TINY, "--metrics=none", f"--data={same}", f"--outdir={tmp_path}"]
    assert "leave none" in refusal("train", *flags, "--holdout=5")
    assert "near-duplicates" in refusal("train", *flags, "--holdout=2")
    assert len(ImageFolderDataset(same, held_out=[1, 3])) == 3
