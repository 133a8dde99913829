"""An interrupted run equals an unbroken one."""

import json
import random
import resource
import shutil
import signal
import time

import psutil
import pytest
import torch

from tests.helpers import invoke, refusal, run
from tests.metrics_helpers import use_small_detectors
from tests.train_helpers import (
    BACKBONES,
    TINY,
    assert_same_run,
    assert_same_state,
    at_iteration,
    backbone_flags,
    history,
    second_rank,
    start,
    states,
    tick_count,
    ticks,
    wait_until,
)
from training import training_loop
from training.data import demo
from training.run.stopping import EXIT_UNFINISHED
from training.step import trainer

SHORT = [*TINY, "--kimg=0.12", "--tick=0.02", "--snap=2"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("unbroken")
    invoke("train", *SHORT, f"--run-dir={run_dir}")
    return run_dir


@pytest.fixture
def copied(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "copy")


@pytest.mark.parametrize(
    ("backbone", "number"), list(zip(BACKBONES, (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT), strict=True))
)
def test_a_signal_in_mid_tick_then_resume_is_bit_identical(backbone, number, tmp_path, monkeypatch):
    flags = [*backbone_flags(backbone, tmp_path), "--kimg=0.072", "--tick=0.02"]
    monkeypatch.setattr("frugan_core.overfitting.signs", torch.sigmoid)  # Above the target, so p and N rise.
    invoke("train", *flags, f"--run-dir={tmp_path / 'whole'}")
    assert max(tick["Progress/reject_N"]["mean"] for tick in ticks(tmp_path / "whole")) == 1
    at_iteration(monkeypatch, 10, lambda _: signal.raise_signal(number))
    stopped = invoke("train", *flags, f"--run-dir={tmp_path / 'broken'}", ok=False)
    assert stopped.exit_code == EXIT_UNFINISHED
    assert "Continuing" in invoke("train", f"--resume={tmp_path / 'broken'}").stdout
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def stop_and_resume_for_real(flags, tmp_path, victim=lambda process: process):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    output = run("train", *flags, f"--run-dir={whole}").stdout
    process = start(*flags, f"--run-dir={broken}")
    wait_until(lambda: tick_count(broken) >= 3, process, 900)
    victim(psutil.Process(process.pid)).send_signal(signal.SIGTERM)
    assert "Stopped at" in process.communicate()[0]
    assert process.returncode == EXIT_UNFINISHED
    run("train", *flags, f"--run-dir={broken}")
    assert_same_run(whole, broken)
    return output


@pytest.mark.parametrize(
    "backbone", ["stylegan2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("insgen", "fastgan"))]
)
def test_two_processes_stop_together_and_resume_bit_identically(backbone, tmp_path):
    flags = [*backbone_flags(backbone, tmp_path), "--gpus=2", "--kimg=0.12", "--tick=0.016"]
    stop_and_resume_for_real(flags, tmp_path, second_rank)


@pytest.mark.slow
@pytest.mark.parametrize("gpus", [1, 2])
def test_a_compiled_run_resumes_bit_identically(gpus, tmp_path):
    flags = [
        *backbone_flags("stylegan2", tmp_path),
        f"--gpus={gpus}",
        "--compile=on",
        "--kimg=0.4",
        "--tick=0.04",
    ]
    output = stop_and_resume_for_real([*flags, "--aug=noaug,dani", f"--batch={4 * gpus}"], tmp_path)
    assert output.count("Compiling") == 4
    assert "eagerly" not in output


@pytest.mark.slow
def test_fifty_kills_at_random_moments(tmp_path):
    flags, dice = [*TINY, "--kimg=3", "--tick=0.008", "--snap=1", "--keep=3"], random.Random(0)
    whole, broken, during_writes = tmp_path / "whole", tmp_path / "broken", 0
    run("train", *flags, f"--run-dir={whole}")
    for kill in range(50):
        process = start(*flags, f"--run-dir={broken}")
        assert any(line.startswith(("Starting", "Continuing")) for line in process.stdout)
        if kill % 5:  # The others fall in the start-up.
            goal = tick_count(broken) + dice.randint(2, 4)
            wait_until(lambda goal=goal: tick_count(broken) >= goal, process)
        time.sleep(dice.uniform(0, 0.1))
        while kill % 2 and process.poll() is None and not any(broken.glob(".training-state*.partial")):
            pass
        process.kill()
        assert "Error" not in process.communicate()[0]
        assert process.returncode == -signal.SIGKILL
        during_writes += any(broken.glob(".training-state*.partial"))
    assert during_writes >= 5
    assert 50 < tick_count(broken) < tick_count(whole)
    run("train", *flags, f"--run-dir={broken}")
    assert_same_run(whole, broken)
    print(f"{during_writes} of the kills came during a save")


@pytest.mark.slow
def test_memory_is_flat_over_20000_iterations(tmp_path):
    run("train", *TINY, "--kimg=80", "--tick=4", "--snap=2", f"--run-dir={tmp_path}")
    memory = [1024 * tick["Resources/cpu_mem_gb"]["mean"] for tick in ticks(tmp_path)]
    print(f"{memory[2]:.1f} MB after 2,000 iterations, and {memory[-1]:.1f} MB after 20,000")
    assert max(memory) - memory[2] < 10


def test_a_crash_between_saves_repeats_no_tick(unbroken, tmp_path, monkeypatch):
    at_iteration(monkeypatch, 19, lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        invoke("train", *SHORT, f"--run-dir={tmp_path}")
    assert tick_count(tmp_path) == 4 and states(tmp_path)[-1].stem.endswith("0044")
    invoke("train", *SHORT, f"--run-dir={tmp_path}")
    assert_same_run(unbroken, tmp_path)


def test_state_is_saved_by_the_clock_too(tmp_path, monkeypatch):
    monkeypatch.setattr(training_loop, "SAVE_EVERY_SECONDS", 0)
    invoke("train", *TINY, "--kimg=0.02", f"--run-dir={tmp_path}")
    assert [path.stem[-3:] for path in states(tmp_path)] == ["016", "020"]


def test_a_signal_during_scoring_scores_that_snapshot_once_on_resume(tmp_path, monkeypatch):
    use_small_detectors(monkeypatch)
    flags = [*TINY, "--kimg=0.02", "--metrics=fid5k_full", "--num-gen=8", f"--run-dir={tmp_path}"]
    with monkeypatch.context() as patch:
        patch.setattr("training.run.scorer.headline", lambda _: signal.raise_signal(signal.SIGTERM))
        assert invoke("train", *flags, ok=False).exit_code == EXIT_UNFINISHED
    invoke("train", *flags)
    lines = (tmp_path / "metric-fid5k_full.jsonl").read_text().splitlines()
    assert [json.loads(line)["snapshot_pkl"] for line in lines] == sorted(
        p.name for p in tmp_path.glob("network-*")
    )


def test_a_signal_while_restoring_takes_no_step(unbroken, copied, monkeypatch):
    monkeypatch.setattr(trainer.Trainer, "load_tensors", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert invoke("train", f"--resume={copied}", "--kimg=1", ok=False).exit_code == EXIT_UNFINISHED
    assert_same_run(unbroken, copied)


def test_a_best_under_another_sample_count_stays_and_is_not_compared(tmp_path, monkeypatch):
    use_small_detectors(monkeypatch)
    costs = iter([1, 2, 9, 8, 10])
    monkeypatch.setattr("training.run.scorer.headline", lambda _: next(costs))
    flags = [*TINY, "--tick=0.004", "--snap=1", "--keep=1", "--metrics=fid5k_full", f"--run-dir={tmp_path}"]
    invoke("train", *flags, "--kimg=0.008", "--num-gen=16")
    invoke("train", *flags, "--kimg=0.02", "--num-gen=8")
    assert [path.stem[-3:] for path in sorted(tmp_path.glob("network-*"))] == ["004", "016", "020"]
    assert json.loads((tmp_path / "best.json").read_text())["cost"] == 8


def test_a_larger_kimg_extends_a_run(unbroken, tmp_path):
    invoke("train", *SHORT, "--kimg=0.05", f"--run-dir={tmp_path}")
    invoke("train", f"--resume={tmp_path}", "--kimg=0.12")
    assert_same_state(unbroken, tmp_path)


def test_a_finished_run_stays_as_it_is(unbroken, copied):
    assert "Finished" in invoke("train", *SHORT, f"--run-dir={copied}").stdout
    assert_same_run(unbroken, copied)


def test_a_truncated_state_falls_back_to_the_previous_one(unbroken, copied):
    previous, newest = states(copied)
    newest.write_bytes(newest.read_bytes()[:-100])
    assert f"falling back to {previous.name}" in invoke("train", f"--resume={copied}").stdout
    assert_same_state(unbroken, copied)
    assert history(unbroken) == history(copied)


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(b"\0" * 9), lambda path: path.unlink()])
def test_without_a_whole_state_a_run_never_starts_afresh(damage, unbroken, copied):
    for path in states(copied):
        damage(path)
    assert "cannot continue" in refusal("train", *SHORT, f"--run-dir={copied}")
    assert history(copied) == history(unbroken)


def test_changes_are_named(copied, tmp_path):
    assert "--cmax was 8 and is now 16" in refusal("train", f"--resume={copied}", "--cmax=16")
    without = [flag for flag in SHORT if flag != "--reject=qaddrs"]
    assert "--reject was qaddrs and is now none" in refusal("train", *without, f"--run-dir={copied}")

    data, run_dir = tmp_path / "data", tmp_path / "run"
    shutil.unpack_archive(demo.pictures(), data)
    invoke("train", *TINY, "--kimg=0.004", "--metrics=none", f"--data={data}", f"--run-dir={run_dir}")
    moved = data.rename(tmp_path / "moved")
    invoke("train", f"--resume={run_dir}", f"--data={moved}", "--kimg=0.008")
    shutil.copy(moved / "00.png", moved / "01.png")
    assert "the data set changed" in refusal("train", f"--resume={run_dir}")


def test_a_folder_with_other_files_of_a_run_is_not_overwritten(copied):
    (copied / "training_options.json").unlink()
    assert "files that a new run would change" in refusal("train", *SHORT, f"--run-dir={copied}")


def test_nonfinite_weights_stop_the_run_with_the_last_state_intact(unbroken, tmp_path, monkeypatch):
    at_iteration(monkeypatch, 21, lambda trainer: trainer.loss.D.b4.out.bias.fill_(torch.nan))
    assert "D.b4.out.bias is not finite" in refusal("train", *SHORT, f"--run-dir={tmp_path}")
    invoke("train", f"--resume={tmp_path}")
    assert_same_run(unbroken, tmp_path)


def test_a_full_disk_is_a_clear_error_and_loses_nothing(unbroken, tmp_path):
    invoke("train", *SHORT, "--kimg=0.044", f"--run-dir={tmp_path}")
    limit = states(tmp_path)[-1].stat().st_size // 2

    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    failed = run("train", *SHORT, f"--run-dir={tmp_path}", ok=False, preexec_fn=fill_disk)
    assert "Error: cannot write" in failed.stderr
    assert not list(tmp_path.glob(".*.partial"))
    invoke("train", f"--resume={tmp_path}")
    assert_same_run(unbroken, tmp_path)


def test_two_jobs_cannot_share_a_folder_and_the_lock_dies_with_its_process(tmp_path):
    flags = [*TINY, f"--run-dir={tmp_path}"]
    process = start(*flags, "--kimg=100")
    try:
        wait_until(lambda: tick_count(tmp_path), process)
        assert "another job is writing" in refusal("train", *flags)
    finally:
        process.kill()
        process.communicate()
    assert "Finished" in invoke("train", *flags, "--kimg=0.02").stdout
