"""Runs written by the first release, commit d071bd6.

`data/format-1.tar.xz` holds a tiny run of each backbone with DANI and QADDRS, after six iterations on eight
of the demo's faces. `stopped` is the StyleGAN2 one, ended by Ctrl-C. That release also drew seeds 0 to 3
from each, into `drawn`, and again after three more iterations, into `continued`.
"""

import json
import shutil
import tarfile

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.helpers import ROOT, invoke, refusal
from tests.metrics_helpers import use_small_detectors
from tests.model_helpers import read_picture
from tests.train_helpers import states
from training.dataset import ImageFolderDataset
from training.models.opening import load_networks
from training.run import history
from training.step.trainer import Trainer

BACKBONES = ("stylegan2", "insgen", "projected")


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    with tarfile.open(ROOT / "tests/data/format-1.tar.xz") as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("format-1"), filter="data")
    return folder


@pytest.fixture(autouse=True)
def project(unpacked, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(unpacked, tmp_path / "project"))
    return tmp_path / "project"


def difference(run, expected):
    flags = ["--class=b"] if run in ("stylegan2", "stopped") else []
    invoke("generate", f"--network=runs/{run}", "--seeds=0-3", "--outdir=out", *flags)
    names = [f"seed{seed:04}.png" for seed in range(4)]
    return np.abs(
        np.stack([read_picture(f"out/{name}") - read_picture(f"{expected}/{name}") for name in names])
    )


def edit_options(run, change):
    options = json.loads((run / "training_options.json").read_text())
    change(options)
    (run / "training_options.json").write_text(json.dumps(options))


@pytest.mark.parametrize("backbone", BACKBONES)
def test_a_run_gives_the_same_pictures_and_continues(backbone, project, monkeypatch):
    assert difference(backbone, f"drawn/{backbone}").max() <= 1  # Another CPU may round otherwise.
    before = difference(backbone, f"continued/{backbone}").mean()
    stored, begun, step = (
        safetensors.torch.load_file(states(project / "runs" / backbone)[-1]),
        [],
        Trainer.step,
    )

    def stepping(trainer, *batch):
        if not begun:
            begun.append({name: tensor.clone() for name, tensor in trainer.tensors().items()})
        step(trainer, *batch)

    monkeypatch.setattr(Trainer, "step", stepping)
    assert (
        "from 0.024 kimg"
        in invoke("train", f"--resume=runs/{backbone}", "--data=photos", "--kimg=0.036").stdout
    )
    torch.testing.assert_close(begun[0], stored, rtol=0, atol=0)
    assert difference(backbone, f"continued/{backbone}").mean() < 0.1 * before
    assert (
        json.loads((project / "runs" / backbone / "training_options.json").read_text())["format_version"] == 2
    )


def test_a_stopped_run_gives_the_model_in_its_state_and_a_report():
    assert difference("stopped", "drawn/stylegan2").max() <= 1
    invoke("report", "runs/stopped", "--out=page.html")


@pytest.mark.parametrize(
    ("run", "gains"), [("stylegan2", [1.5, 1]), ("stopped", [1.5, 1]), ("projected", [1, 1.5])]
)
def test_the_folder_tells_what_dani_showed_d(run, gains):
    assert load_networks(f"runs/{run}").input_gains == gains


def test_an_export_drops_the_path(project):
    (snapshot,) = project.glob("runs/insgen/network-*")
    assert b"/photos" in snapshot.read_bytes()
    invoke("export", f"--network={shutil.copy(snapshot, project)}", "--out=model.pkl")
    assert b"/photos" not in (project / "model.pkl").read_bytes()


def test_changed_data_is_not_scored_against(project, monkeypatch):
    use_small_detectors(monkeypatch)
    edit_options(
        project / "runs/insgen", lambda options: options["training_set_kwargs"].update(path="photos")
    )
    invoke("calc_metrics", "--network=runs/insgen", "--num-gen=4")
    (project / "photos/a/0.png").unlink()
    assert "has changed" in refusal("calc_metrics", "--network=runs/insgen", "--num-gen=4")


def test_a_run_that_counted_linked_images_twice_still_continues(project):
    (project / "photos/again").symlink_to("a")
    twice = ImageFolderDataset("photos", 8, xflip=True, unfiltered=True)
    assert twice.num_originals == 12
    edit_options(
        project / "runs/insgen", lambda options: options.update(training_set_hash=twice.content_hash)
    )
    for kimg in (0.028, 0.032):
        assert (
            "Using 12 of them"
            in invoke("train", "--resume=runs/insgen", "--data=photos", f"--kimg={kimg}").stdout
        )


@pytest.mark.parametrize("pattern", ["training-state-*", "network-snapshot-*"])
def test_zeros_are_noticed_without_a_checksum(project, pattern):
    (path,) = project.glob(f"runs/insgen/{pattern}")
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    assert "all zeros" in refusal("generate", f"--network={path}", "--seeds=0", "--outdir=out")


@pytest.mark.parametrize(
    ("metric", "later", "up_to"),
    [("fd_dinov2", [9], 2), ("fd_dinov2", [], 1), ("fd_dinov2", [3], 1), ("memorization", [9], None)],
)
def test_how_far_an_old_best_counts(tmp_path, metric, later, up_to):
    names = [f"network-snapshot-00000{kimg}.safetensors" for kimg in (1, 2)]
    lines = [
        {"snapshot_pkl": name, "results": {metric: x}} for name, x in zip(names, [5, *later], strict=False)
    ]
    (tmp_path / f"metric-{metric}.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    (tmp_path / "best.json").write_text(json.dumps({"snapshot": names[0], "metric": metric, "value": 5}))
    best = history.best(tmp_path)
    assert (best and best["scored_up_to"]) == (up_to and names[up_to - 1])


def test_a_tables_cell_continues_with_the_half_life_that_it_had():
    own_flags = ("--resume=runs/insgen", "--data=photos")
    assert "--ema-kimg was 20" in refusal("train", *own_flags, "--ema-kimg=10")
    assert '"ema_rampup": null' in invoke("train", *own_flags, "--ema-kimg=20", "--dry-run").stdout


def test_the_data_tells_which_classes_trained(project):
    def use_local_data(options):
        options["training_set_kwargs"].update(path="photos", max_size=1)
        options["training_set_hash"] = ImageFolderDataset(**options["training_set_kwargs"]).content_hash

    for run in ("stylegan2", "stopped"):
        edit_options(project / "runs" / run, use_local_data)
        assert "no training image had class 'a'" in refusal(
            "generate", f"--network=runs/{run}", "--seeds=0", "--class=a", "--outdir=out"
        )
