"""The fast step on a GPU. `python -m benchmarks.gpu_check` runs these."""

import gc
import re

import pytest
import torch

from benchmarks.synthetic import config_for, random_batch
from tests.builders import PROJECTED, QUICK, SMALL, gradient_of, set_p, trainer_for
from tests.helpers import invoke, refusal, relative_error, run
from tests.test_step import compiled_error
from tests.train_helpers import BACKBONES, backbone_flags, quick_flags, start, tick_count, ticks, wait_until
from training.step.acceleration import accelerate, tune_backend

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def true_float32():
    tune_backend(config_for(**SMALL))


@pytest.mark.parametrize("backbone", [{}, {"cfg": "insgen"}, PROJECTED, QUICK | {"without": ["warmup"]}])
def test_graph_replay_trains_as_eager_does(backbone):
    flags = backbone | {
        "aug": ["dani"],
        "reject": "qaddrs",
        "kimg": 1,
        "batch": 8,
        "batch_gpu": 4,
        "label_dim": 2,
    }
    flags |= {"glr": 1e-5, "dlr": 1e-5}  # Adam's first steps turn rounding into whole learning rates.
    eager, replayed, notes = trainer_for("cuda", **flags), trainer_for("cuda", **flags), []
    replayed.begin(*random_batch(replayed))
    accelerate(replayed, notes.append)
    assert notes == []
    assert all(phase.run != phase.update for phase in replayed.phases)
    assert all(torch.equal(tensor, replayed.tensors()[name]) for name, tensor in eager.tensors().items())
    for trainer in (eager, replayed):
        set_p(trainer, 0.8)
        for iteration in range(5):
            trainer.step(*random_batch(trainer, iteration))
    expected, actual = eager.stats.take(), replayed.stats.take()
    for name, value in expected.items():
        assert actual[name] == pytest.approx(value, rel=0.02, abs=0.02), name
    assert replayed.status() == pytest.approx(eager.status(), abs=0.02)


def test_an_iteration_never_waits_for_the_gpu():
    trainer = trainer_for("cuda", aug=["dani"], reject="qaddrs", label_dim=2, precision="fp16")
    batch = random_batch(trainer)
    trainer.step(*batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(16):
            trainer.step(*batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.stats.take()["Loss/r1_penalty"]["num"] == 8


@pytest.mark.parametrize("name", ["Gmain", "Greg", "Dmain", "Dreg"])
def test_fp16_gradients_are_near_float32s(name):
    exact, half = (
        gradient_of(trainer_for("cuda", precision=precision), name) for precision in ("fp32", "fp16")
    )
    assert 0 < relative_error(half, exact) < 0.2


@pytest.mark.parametrize("name", ["Gmain", "Greg", "Dmain", "Dreg"])
def test_compiled_gradients_match_eager_ones(name):
    assert compiled_error(name, "cuda", resolution=8) < 1e-3


def stop_and_continue(family, folder, *more):
    """A compiled run in its default precision, stopped by a signal and then finished."""
    flags = quick_flags(folder) if family == "quick" else backbone_flags(family, folder)
    run_dir, flags = folder / "run", [flag for flag in flags if flag != "--device=cpu"]
    process = start(*flags, *more, "--compile=on", "--kimg=1000", "--tick=1", f"--run-dir={run_dir}")
    wait_until(lambda: tick_count(run_dir) >= 4, process, 500)
    process.terminate()
    output = process.communicate()[0]
    stopped_at = ticks(run_dir)[-1]["Progress/kimg"]["mean"]
    output += run("train", f"--resume={run_dir}", f"--kimg={int(stopped_at) + 3}").stdout
    assert output.count("Compiling") >= 2 and not re.search("runs eagerly|runs without", output), output
    last = ticks(run_dir)[-1]
    assert last["Progress/kimg"]["mean"] >= int(stopped_at) + 3
    assert last["Progress/augment"]["mean"] > 0 and last["Progress/nonfinite_steps"]["mean"] < 0.01


@pytest.mark.parametrize("family", [*BACKBONES, "quick"])
def test_a_family_as_users_get_it(family, tmp_path):
    stop_and_continue(family, tmp_path)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("family", ["stylegan2", "quick"])
def test_two_gpus(family, tmp_path):
    stop_and_continue(family, tmp_path, "--gpus=2", "--batch=8")


@pytest.fixture
def small_card():
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(3 * 2**30 / torch.cuda.mem_get_info()[1])
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_run_fits_itself_to_a_small_card_or_says_how(small_card, tmp_path):
    flags = ["--cfg=auto", "--resolution=128", "--batch=32", "--kimg=0.1", "--nobench=1"]
    error = refusal("train", *flags, "--reject=qaddrs", f"--run-dir={tmp_path / 'refused'}")
    assert "--batch-gpu=" in error and not (tmp_path / "refused").exists()
    gc.collect()
    output = invoke("train", *flags, f"--run-dir={tmp_path / 'fitted'}").stdout
    assert "train the same" in output and "runs without" not in output
