"""Compile each phase and capture it as a CUDA graph, checking both against the plain path."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from dnnlib import UserError
from dnnlib.errors import gist
from frugan_core.ranks import world_size
from torch_utils import cuda_graphs, distributed
from torch_utils.compiled import compile_module
from torch_utils.memory import reuse_freed_memory
from torch_utils.ops import kernels
from training.settings.config import Execution
from training.step.optimisers import first_moments
from training.step.phases import PhaseStep
from training.step.trainer import Trainer

# Compilation takes minutes. These are the lengths from which it is repaid, per rank.
GPU_BREAK_EVEN_ITERATIONS = 5000
BREAK_EVEN_MINUTES = {"cpu": 30, "cuda": 20}

# Relative L2 error of a whole phase's gradient. Rounding flips a few activations, so it is never 0.
TOLERANCE = {"fp32": 0.02, "fp16": 0.25, "bf16": 0.5}
# A deep feature network flips far more: Projected GAN's gradient can move 1% when z moves by a millionth.
# So an error also passes within a few times of what rounding the weights does to the plain path.
ROUNDING = {"fp32": 1e-6, "fp16": 5e-4, "bf16": 4e-3}
ROUNDING_MARGIN = 3
UNRELATED = 0.9  # Never passes. A gradient of zeros has an error of 1.
TRIAL_P = 0.9
TRIAL_STEPS = 3  # For N to leave 0.


def tune_backend(execution: Execution) -> None:
    torch.backends.cudnn.benchmark = execution.cudnn_benchmark
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = execution.allow_tf32
    kernels.allowed = kernels.WANTED and execution.compile != "off"


def worth_compiling(trainer: Trainer) -> bool:
    """Judged from the whole run's size and never from a clock, so a continued run decides alike."""
    if trainer.execution.compile != "auto":
        return trainer.execution.compile == "on"
    if trainer.execution.minutes:
        return trainer.execution.minutes >= BREAK_EVEN_MINUTES[trainer.device.type]
    images = trainer.execution.total_images
    if trainer.device.type == "cuda":
        return images / trainer.experiment.batch_size >= GPU_BREAK_EVEN_ITERATIONS
    return images * trainer.G_ema.img_resolution**2 / world_size() >= trainer.family.cpu_compiles_from


def accelerate(trainer: Trainer, say: Callable[[str], None]) -> None:
    """Call after `trainer.begin`, on all ranks. What fails a stage goes on without that stage."""
    if worth_compiling(trainer):
        # A phase that only opens a run would not repay it.
        for phase in (phase for phase in trainer.phases if phase.eager.phase.stop == sys.maxsize):
            say(f"Compiling {phase.name}...")
            if problem := compile_phase(trainer, phase):
                say(f"{phase.name} runs eagerly: {problem}")
    graphs = trainer.device.type == "cuda" and trainer.execution.compile != "off"
    if graphs and (problem := capture_phases(trainer)):
        say(f"Training runs without CUDA graphs: {problem}")
    if trainer.device.type == "cpu":
        reuse_freed_memory()  # Only now, or the holes that the checks leave in the heap would stay.


def compile_phase(trainer: Trainer, phase: PhaseStep) -> str | None:
    """Returns what went wrong, if anything did."""
    with trial(trainer, optimising=False):
        expected = phase.mean_gradient()

    def build() -> None:
        phase.gradient = compile_module(phase.eager, phase.rounds[0])

    def check() -> None:
        with trial(trainer, optimising=False):
            error = _error(phase.mean_gradient(), expected)
        tolerance = TOLERANCE[trainer.precision]
        if tolerance < error < UNRELATED:
            tolerance = ROUNDING_MARGIN * _error(_rounded_gradient(trainer, phase), expected)
        _require(phase, error, tolerance)

    if problem := _attempt(build) or _attempt(check):
        phase.gradient = phase.eager
    return problem


def capture_phases(trainer: Trainer) -> str | None:
    """All or none: an eager phase beside the graphs' pool would need the memory twice."""
    recorder, expected = cuda_graphs.Recorder(), {}

    def gradient_seen_by_optimisers(phase: PhaseStep) -> Tensor:
        with trial(trainer):
            moments = [moment for optimizer in phase.optimizers for moment in first_moments(optimizer)]
            torch._foreach_zero_(moments)
            phase.run()
            return torch.cat([moment.flatten() for moment in moments]).cpu()

    for phase in trainer.phases:
        expected[phase.name] = gradient_seen_by_optimisers(phase)
        with trial(trainer):
            recorder.warm_up(phase.update)

    def build() -> None:
        for phase in trainer.phases:
            phase.run = recorder.record(phase.update)

    def check() -> None:
        actual = [gradient_seen_by_optimisers(phase) for phase in trainer.phases]  # Ranks must stay in step.
        for phase, gradient in zip(trainer.phases, actual, strict=True):
            _require(phase, _error(gradient, expected[phase.name]), TOLERANCE[trainer.precision])

    if problem := _attempt(build) or _attempt(check):
        for phase in trainer.phases:
            phase.run = phase.update
    return problem


@contextmanager
def trial(trainer: Trainer, optimising: bool = True) -> Iterator[None]:
    """A rehearsal in which the methods act. At a new run's p = 0, a check would pass over all of them."""
    with trainer.rehearsal(optimising):
        for _ in range(TRIAL_STEPS):
            trainer.loss.controller.p.fill_(TRIAL_P)
            trainer.loss.after_step(trainer.loss.controller.p)
        yield


def _rounded_gradient(trainer: Trainer, phase: PhaseStep) -> Tensor:
    """The plain path's gradient with every weight a rounding error off. It draws no random numbers."""
    compiled, phase.gradient = phase.gradient, phase.eager
    with trial(trainer, optimising=False):
        for weight in trainer.loss.parameters():
            pattern = torch.arange(weight.numel(), device=weight.device).view_as(weight).cos()
            weight.mul_(1 + ROUNDING[trainer.precision] * pattern)
        gradient = phase.mean_gradient()
    phase.gradient = compiled
    return gradient


def _error(actual: Tensor, expected: Tensor) -> float:
    actual, expected = actual.nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0)
    return float(torch.dist(actual, expected) / expected.norm().clamp(min=1e-30))


def _require(phase: PhaseStep, error: float, tolerance: float) -> None:
    if not error <= tolerance:
        raise ArithmeticError(f"{phase.name}'s gradient differs from the plain path's by {error:.2g}")


def _attempt(stage: Callable[[], None]) -> str | None:
    """What went wrong on any rank, so that all reach the same verdict."""
    problem = None
    try:
        stage()
    except UserError:
        raise
    except Exception as error:  # Compilers fail in many ways, and none of them should cost the run.
        problem = f"{type(error).__name__}: {gist(error)}"
    return next(filter(None, distributed.gather_objects(problem)), None)
