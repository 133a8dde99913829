"""The start-up check catches faults in every precision, and passes honest phases."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import pytest
import torch

from benchmarks.synthetic import random_batch
from dani.pipe import DANIPipe
from qaddrs.rejection import Rejection
from tests.builders import PROJECTED, QUICK, phase_named, trainer_for
from torch_utils.precision import best_precision, set_precision
from training.augment.gauss import GaussianNoise
from training.step import acceleration, checks

PRECISIONS = ("fp32", "fp16", "bf16")
METHODS = {"aug": ["dani"], "reject": "qaddrs", "batch": 8}
FAMILIES = {
    "stylegan2": {"resolution": 16},
    "insgen": {"cfg": "insgen", "resolution": 8},
    "projected": PROJECTED,
    "quick": QUICK | {"without": ["warmup"], "cmax": 16},
}


def started(precision, **flags):
    trainer = trainer_for(**METHODS | flags, precision=precision)
    trainer.begin(*random_batch(trainer))
    return trainer


def verdict(trainer, name, during=nullcontext, spoil=lambda name, gradient: None):
    """On a stand-in for the compiler. Like it, that rounds less often than the plain path does."""
    phase = phase_named(trainer, name)
    names = {parameter: name for name, parameter in trainer.loss.named_parameters()}

    def compiled(*batch):
        set_precision(trainer.loss, "fp32")
        with during():
            flat, moments = phase.eager(*batch)
        set_precision(trainer.loss, trainer.precision)
        for parameter, gradient in phase.split(flat):
            spoil(names[parameter], gradient)
        return flat, moments

    before = {name: tensor.clone() for name, tensor in trainer.tensors().items()}
    with patch.object(acceleration, "compile_module", lambda *_: compiled):
        problem = acceleration.compile_phase(trainer, phase)
    assert (phase.gradient is phase.eager) == bool(problem)
    assert all(torch.equal(tensor, before[name]) for name, tensor in trainer.tensors().items())
    return problem


def absent(pipe):
    """It still draws its random numbers, so that nothing else changes."""
    forward = pipe.forward
    return lambda: patch.object(pipe, "forward", lambda self, x: (forward(self, x), x)[1])


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("value", "said"), [(torch.nan, "is not finite"), (0, "differs")])
def test_a_dead_mapping_network_is_caught(precision, value, said):
    problem = verdict(started(precision), "Gmain", spoil=lambda name, x: "mapping" in name and x.fill_(value))
    assert "G.mapping" in problem and said in problem


@pytest.mark.parametrize("precision", PRECISIONS)
def test_missing_bias_gradients_in_r1_are_caught(precision):
    problem = verdict(started(precision), "Dreg", spoil=lambda name, x: name.endswith("bias") and x.zero_())
    assert "bias differs" in problem


@pytest.mark.parametrize(
    ("family", "precision"),
    [*(("stylegan2", precision) for precision in PRECISIONS), ("projected", "fp32"), ("projected", "bf16")],
)
@pytest.mark.parametrize("method", ["qaddrs", "dani"])
def test_a_missing_method_is_caught(family, precision, method):
    def keeping_all():
        return patch.object(Rejection, "mean", lambda self, losses, *_: losses.mean())

    during, said = (keeping_all, "rejection.count") if method == "qaddrs" else (absent(DANIPipe), ".p")
    assert f"{said} has no effect" in verdict(started(precision, **FAMILIES[family]), "Dmain", during)


def test_missing_fixed_noise_is_caught():
    trainer = started(
        best_precision(torch.device("cpu"), torch.nn.Module()), **FAMILIES["quick"], aug=["gauss"]
    )
    with patch.object(trainer.loss.bank, "patch_errors", lambda maps, c: maps[0].float().mean()):
        assert "sigma has no effect" in verdict(trainer, "GDmain", absent(GaussianNoise))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("name", "buffer"), [("Gmain", "G.mapping.w_avg"), ("Greg", "pl_mean")])
def test_a_buffer_that_is_not_updated_is_caught(precision, name, buffer):
    trainer = started(precision)
    tensor = trainer.loss.get_buffer(buffer).fill_(1)

    @contextmanager
    def forgetting():
        yield
        tensor.fill_(1)

    assert f"{buffer} differs" in verdict(trainer, name, forgetting)


@pytest.mark.parametrize(("rounding", "passes"), [(1e-6, False), (0.1, True)])
def test_a_small_error_passes_only_where_rounding_explains_it(rounding, passes, monkeypatch):
    monkeypatch.setitem(checks.ROUNDING, "fp32", rounding)
    assert (verdict(started("fp32"), "Gmain", spoil=lambda name, x: x.mul_(1.05)) is None) == passes


@pytest.mark.parametrize(
    ("family", "precision"),
    [
        ("stylegan2", "fp16"),
        ("stylegan2", "bf16"),
        ("insgen", "fp16"),
        ("insgen", "bf16"),
        ("projected", "bf16"),
    ],
)
def test_honest_rounding_passes(family, precision):
    trainer = started(precision, **FAMILIES[family])
    assert [verdict(trainer, phase.name) for phase in trainer.phases] == [None] * len(trainer.phases)


def test_a_recorded_reference_does_not_run_again():
    trainer = started("fp32")
    phase, calls = phase_named(trainer, "Dmain"), []

    def plain():
        calls.append(1)
        return {"D": phase.mean_gradient()}

    reference = checks.Reference(trainer, plain)
    reference.record()
    calls.clear()
    reference.require_agreement(lambda: {"D": phase.mean_gradient()})
    with pytest.raises(checks.Disagreement, match="differs"):
        reference.require_agreement(lambda: {"D": 2 * phase.mean_gradient()})
    assert not calls


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_really_compiled_phases_pass(family, precision):
    trainer, lines = started(precision, **FAMILIES[family], compile="on"), []
    acceleration.accelerate(trainer, lines.append)
    assert lines and all(line.startswith("Compiling") for line in lines)
