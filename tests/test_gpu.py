"""The fast step on a GPU. `python -m benchmarks.gpu_check` runs these."""

import pytest
import torch

from benchmarks.synthetic import random_batch
from tests.builders import PROJECTED, QUICK, gradient_of, set_p, trainer_for
from tests.helpers import invoke, relative_error
from tests.test_step import compiled_error
from tests.train_helpers import ticks
from training.step.acceleration import accelerate, tune_backend

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def true_float32():
    tune_backend(trainer_for().execution)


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


def test_the_demo_trains_on_graphs_and_resumes(tmp_path):
    output = invoke(
        "train", "--aug=dani", "--reject=qaddrs", "--device=cuda", "--kimg=3", f"--run-dir={tmp_path}"
    ).stdout
    output += invoke("train", f"--resume={tmp_path}", "--kimg=6").stdout
    assert "without CUDA graphs" not in output
    assert ticks(tmp_path)[-1]["Progress/augment"]["mean"] > 0
    assert ticks(tmp_path)[-1]["Progress/nonfinite_steps"]["mean"] < 0.01
