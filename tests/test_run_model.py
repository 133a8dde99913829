"""A run folder always means its trained model, and says how the run is doing."""

import json
import os
import pty
import shutil
import signal
import subprocess
import time
from types import SimpleNamespace

import psutil
import pytest
import torch

from tests.helpers import command, invoke, refusal
from tests.metrics_helpers import random_images, use_small_detectors, write_images
from tests.model_helpers import read_picture
from tests.train_helpers import (
    BACKBONES,
    TINY,
    assert_same_run,
    at_iteration,
    backbone_flags,
    start,
    states,
    tick_count,
    wait_until,
)
from training import recorder, training_loop
from training.dataset import ImageFolderDataset
from training.models.opening import load_networks
from training.models.snapshot_keeper import SnapshotKeeper
from training.report.health import Examiner
from training.run import disk, stopping
from training.run.sample_grid import SampleGrid, Samples
from training.step.trainer import Trainer


def pictures(run, out):
    invoke("generate", f"--network={run}", "--seeds=0-2", f"--outdir={out}")
    return [read_picture(path).tobytes() for path in sorted(out.iterdir())]


def snapshots(run):
    return [path.stem.removeprefix("network-snapshot-") for path in sorted(run.glob("network-*"))]


@pytest.fixture
def always_refreshing(monkeypatch):
    monkeypatch.setattr(training_loop, "REFRESH_EVERY_SECONDS", 0)
    monkeypatch.setattr(training_loop, "TRAINING_PER_REFRESH", 0)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_a_stopped_run_generates_what_an_unbroken_one_of_that_length_does(backbone, tmp_path, monkeypatch):
    flags, stopped = backbone_flags(backbone, tmp_path), tmp_path / "stopped"
    invoke("train", *flags, "--kimg=0.02", f"--run-dir={tmp_path / 'whole'}")
    at_iteration(monkeypatch, 5, lambda _: signal.raise_signal(signal.SIGINT))
    result = invoke("train", *flags, "--kimg=0.04", f"--run-dir={stopped}", ok=False)
    assert stopping.ACKNOWLEDGEMENT in result.stderr and "network-snapshot-000000_020" in result.stdout
    assert "0.02 of 0.04 kimg" in " ".join(page_text(stopped).split())
    expected = pictures(tmp_path / "whole", tmp_path / "expected")
    assert pictures(stopped, tmp_path / "from-snapshot") == expected
    (stopped / "network-snapshot-000000_020.safetensors").unlink()  # As after a kill that followed the save.
    assert pictures(stopped, tmp_path / "from-state") == expected


def test_a_run_that_is_ended_where_it_stopped_keeps_that_snapshot(tmp_path, monkeypatch):
    at_iteration(monkeypatch, 5, lambda _: signal.raise_signal(signal.SIGINT))
    invoke("train", *TINY, f"--run-dir={tmp_path}", ok=False)
    for kimg in (0.02, 0.028):
        assert "until the next" not in invoke("train", f"--resume={tmp_path}", f"--kimg={kimg}").stdout
    assert snapshots(tmp_path) == ["000000", "000000_020", "000000_028"]


def page_text(run):
    return (run / "report.html").read_text().replace('<span class="word">', "").replace("</span>", "")


def test_each_refresh_replaces_the_last_and_changes_nothing(tmp_path, monkeypatch, request):
    flags, run, seen = [*TINY, "--kimg=0.048", "--tick=0.02", "--snap=2", "--keep=2"], tmp_path / "run", []
    invoke("train", *flags, f"--run-dir={tmp_path / 'plain'}")
    request.getfixturevalue("always_refreshing")

    def look(_):
        seen.append((snapshots(run), sorted(path.name for path in run.glob("fakes0*")), page_text(run)))

    at_iteration(monkeypatch, 5, look)
    invoke("train", *flags, f"--run-dir={run}")
    ((names, sheets, page),) = seen
    assert names == ["000000_004", "000000_016"] and sheets == [f"fakes{name}.png" for name in names]
    assert "0.016 of 0.048 kimg" in " ".join(page.split())
    assert_same_run(tmp_path / "plain", run)


def test_a_kill_during_a_refresh_leaves_no_snapshot_behind(tmp_path, monkeypatch, always_refreshing):
    flags, tidy = [*TINY, "--kimg=0.024", f"--run-dir={tmp_path}"], SnapshotKeeper.tidy
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            SnapshotKeeper, "tidy", lambda self: 1 / 0 if self.trainer.iteration == 3 else tidy(self)
        )
        invoke("train", *flags)
    assert snapshots(tmp_path) == ["000000", "000000_008", "000000_012"]
    invoke("train", *flags)
    assert snapshots(tmp_path) == ["000000", "000000_024"]


@pytest.mark.parametrize(
    ("cost", "step_seconds", "steps_apart"), [(0.1, 11, [2, 4, 6, 6]), (5, 55, [6, 6, 6])]
)
def test_refreshes_follow_the_clock_and_take_under_two_percent(
    tmp_path, monkeypatch, cost, step_seconds, steps_apart
):
    clock, moments, step, write = [0.0], [], Trainer.step, SnapshotKeeper._write
    for module in (training_loop, recorder):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock[0]))

    def stepping(trainer, *batch):
        clock[0] += step_seconds
        step(trainer, *batch)

    def writing(keeper, name):
        moments.append(clock[0])
        clock[0] += cost
        return write(keeper, name)

    monkeypatch.setattr(Trainer, "step", stepping)
    monkeypatch.setattr(SnapshotKeeper, "_write", writing)
    invoke("train", *TINY, "--kimg=0.088", f"--run-dir={tmp_path}")
    gaps = torch.tensor(moments[:-1]).diff()
    assert (gaps / step_seconds).round().tolist() == steps_apart
    assert len(gaps) * cost / gaps.sum() < 0.02


def test_a_signal_is_acknowledged_before_the_iteration_ends(tmp_path, monkeypatch):
    told = []
    monkeypatch.setattr(stopping, "_tell", told.append)

    def slow_iteration(_):
        signal.raise_signal(signal.SIGINT)
        deadline = time.monotonic() + 30
        while not told:
            assert time.monotonic() < deadline

    at_iteration(monkeypatch, 2, slow_iteration)
    invoke("train", *TINY, f"--run-dir={tmp_path}", ok=False)
    assert told == [stopping.ACKNOWLEDGEMENT]


def without_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests themselves may run under it.


def test_a_dropped_connection_saves_and_stops(tmp_path):
    terminal, inner = pty.openpty()
    arguments = ["setsid", "--ctty", *command("train", *TINY, "--kimg=100", f"--run-dir={tmp_path}")]
    process = subprocess.Popen(arguments, stdin=inner, stdout=inner, stderr=inner, preexec_fn=without_nohup)
    try:
        os.close(inner)
        wait_until(lambda: (tmp_path / "report.html").exists(), process)
        time.sleep(0.3)
        os.close(terminal)
        assert process.wait(120) == stopping.EXIT_UNFINISHED
    finally:
        process.kill()
    assert "Stopped at" in (tmp_path / "log.txt").read_text()
    assert round(1000 * load_networks(tmp_path).kimg) == int(states(tmp_path)[-1].stem.split("-")[-1])


def test_under_nohup_a_hangup_stops_nothing(tmp_path, monkeypatch):
    at_iteration(monkeypatch, 2, lambda _: signal.raise_signal(signal.SIGHUP))
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert "Finished" in invoke("train", *TINY, "--kimg=0.016", f"--run-dir={tmp_path}").stdout
    finally:
        signal.signal(signal.SIGHUP, previous)


@pytest.mark.slow
def test_two_processes_leave_a_snapshot_of_their_stop(tmp_path):
    process = start(*TINY, "--gpus=2", "--kimg=100", f"--run-dir={tmp_path}", preexec_fn=without_nohup)
    wait_until(lambda: tick_count(tmp_path) and (tmp_path / "report.html").exists(), process)
    time.sleep(1)
    for each in (parent := psutil.Process(process.pid), *parent.children()):
        each.send_signal(signal.SIGHUP)
    assert "until the next one replaces it" in process.communicate()[0]
    assert process.returncode == stopping.EXIT_UNFINISHED and len(snapshots(tmp_path)) == 2


@pytest.fixture
def scored(tmp_path, monkeypatch):
    """The flags of a run whose first snapshot scores best."""
    use_small_detectors(monkeypatch)
    costs = iter(range(100))
    monkeypatch.setattr("training.run.scorer.headline", lambda _: next(costs))
    flags = [*TINY, "--metrics=fid5k_full", "--num-gen=8", f"--run-dir={tmp_path}"]
    invoke("train", *flags, "--kimg=0.008")
    assert load_networks(tmp_path).kimg == 0.004
    return flags


def test_a_best_does_not_count_after_training_without_scores(tmp_path, scored):
    assert "Best by" not in invoke("train", f"--resume={tmp_path}", "--metrics=none", "--kimg=0.016").stdout
    assert load_networks(tmp_path).kimg == 0.016
    invoke("calc_metrics", f"--network={tmp_path}", "--metrics=fid5k_full", "--num-gen=8")
    assert load_networks(tmp_path).kimg == 0.016
    assert "Best by" in invoke("train", *scored, "--kimg=0.024").stdout
    assert load_networks(tmp_path).kimg == 0.004


def test_a_best_does_not_count_after_failed_scores_or_a_stop(tmp_path, scored, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("training.run.scorer.headline", lambda _: 1 / 0)
        invoke("train", *scored, "--kimg=0.016")
    assert load_networks(tmp_path).kimg == 0.016
    invoke("train", *scored, "--kimg=0.02")
    at_iteration(monkeypatch, 7, lambda _: signal.raise_signal(signal.SIGTERM))
    invoke("train", *scored, "--kimg=1", ok=False)
    assert load_networks(tmp_path).kimg == 0.028


@pytest.mark.parametrize(
    ("metrics", "ranking"),
    [("memorization", None), ("ppl2_wend", None), ("memorization,fd_dinov2", "fd_dinov2")],
)
def test_metrics_that_favour_a_useless_generator_never_rank(tmp_path, monkeypatch, metrics, ranking):
    use_small_detectors(monkeypatch)
    flags = ["--resolution=16", f"--metrics={metrics}", "--num-gen=4", "--kimg=0.008", "--keep=1"]
    invoke("train", *TINY, *flags, f"--run-dir={tmp_path}")
    if ranking:
        assert json.loads((tmp_path / "best.json").read_text())["metric"] == ranking
    else:
        assert not (tmp_path / "best.json").exists() and snapshots(tmp_path) == ["000000_008"]


def test_the_average_of_a_short_run_is_not_the_untrained_network(tmp_path):
    invoke("train", *TINY, "--cfg=low_shot", "--kimg=0.08", f"--run-dir={tmp_path}")
    first, last = (load_networks(path) for path in sorted(tmp_path.glob("network-*")))
    begun, trained, averaged = (G.synthesis.b8.conv1.weight for G in (first.G, last.G, last.G_ema))
    assert torch.dist(averaged, trained) < 0.3 * torch.dist(begun, trained)


def test_a_diverged_run_says_so_last_and_in_its_report(tmp_path):
    for _ in range(2):  # The second finds it ended.
        lines = invoke("train", *TINY, "--glr=10", "--kimg=0.1", f"--run-dir={tmp_path}").stdout.splitlines()
        assert lines[-1].startswith("Training diverged") and not any("Finished" in line for line in lines)
    assert "Training diverged" in page_text(tmp_path)


def test_weights_that_are_not_finite_reach_the_report(tmp_path, monkeypatch):
    at_iteration(monkeypatch, 3, lambda trainer: trainer.loss.D.b4.out.bias.fill_(torch.nan))
    assert "diverged" in refusal("train", *TINY, "--kimg=0.02", f"--run-dir={tmp_path}")
    assert "Training diverged" in page_text(tmp_path)


@pytest.mark.parametrize(
    ("draw", "finding"),
    [
        (lambda new, reals: new, None),
        (lambda new, reals: 0.3 * new + 0.7 * new[0], "nearly one picture, with 30%"),
        (lambda new, reals: new[torch.randint(3, (128,))], "a few pictures"),
        (lambda new, reals: reals[torch.randint(len(reals), (128,))], None),  # Copies, and no collapse.
    ],
)
def test_collapse_is_told_from_variety(tmp_path, draw, finding):
    reals, new = (torch.from_numpy(random_images(count, seed=count)) for count in (60, 128))
    dataset = ImageFolderDataset(write_images(tmp_path, reals))
    examiner = Examiner(dataset, SampleGrid(dataset, 1, 0))
    trouble = examiner.trouble(Samples(draw(new, reals).byte(), 0.5), finished=True)
    assert finding in trouble.text if finding else trouble is None


def test_the_start_says_how_much_disk_is_needed_and_refuses_without_it(tmp_path, monkeypatch):
    flags, asked = [*TINY, "--cfg=low_shot", "--kimg=0.06", "--tick=0.004", "--snap=1"], []
    with monkeypatch.context() as patch:
        patch.setattr(disk, "format_bytes", lambda count: asked.append(count) or "X")
        assert "It needs up to X of disk" in invoke("train", *flags, f"--run-dir={tmp_path / 'all'}").stdout
    used = sum(path.stat().st_size for path in (tmp_path / "all").iterdir())
    assert used <= asked[0] < 1.6 * used
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=int(0.8 * asked[0])))
    message = refusal("train", *flags, f"--outdir={tmp_path / 'runs'}")
    assert not (tmp_path / "runs").exists()
    invoke(
        "train", *flags, next(word for word in message.split() if "--keep" in word), f"--outdir={tmp_path}"
    )
    assert "more of disk" in refusal("train", f"--resume={tmp_path / 'all'}", "--kimg=1")


def test_a_fine_tuning_run_continues_without_its_base_and_after_a_move(tmp_path, monkeypatch):
    monkeypatch.chdir(project := write_images(tmp_path / "project/photos", random_images(4, 8)).parent)
    common = ["--data=photos", "--metrics=none", "--device=cpu", "--batch=4"]
    invoke("train", *TINY, *common, "--kimg=0.008", "--run-dir=base")
    (project / "other").mkdir()
    for snapshot, copy in zip(
        sorted(project.glob("base/network-*")), ("other/m.safetensors", "m.safetensors"), strict=True
    ):
        shutil.copy(snapshot, copy)
    own = [*common, "--run-dir=tuned"]
    invoke("train", *own, "--resume=m.safetensors", "--kimg=0.004")
    assert "--resume was" in refusal("train", *own, "--resume=other/m.safetensors")
    monkeypatch.chdir(moved := project.rename(tmp_path / "moved"))
    assert "Continuing" in invoke("train", "--resume=tuned", "--kimg=0.008").stdout
    assert "Continuing" in invoke("train", *own, "--resume=m.safetensors", "--kimg=0.012").stdout
    (moved / "m.safetensors").unlink()
    assert "Continuing" in invoke("train", *own, "--resume=m.safetensors", "--kimg=0.016").stdout
