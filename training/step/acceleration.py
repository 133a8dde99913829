"""Compile each phase and capture it as a CUDA graph, checking both against the plain path."""

import math
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dnnlib import UserError
from dnnlib.errors import gist
from dnnlib.sizes import size_of
from frugan_core.ranks import world_size
from torch_utils import cuda_graphs, distributed
from torch_utils.compiled import compile_module
from torch_utils.memory import reuse_freed_memory
from torch_utils.ops import kernels
from training.settings import options
from training.settings.config import Config
from training.step import checks
from training.step.identity import identity
from training.step.optimisers import first_moments
from training.step.phases import PhaseStep
from training.step.trainer import Trainer

# How often a phase must run on a GPU to repay its compilation, and how long a run with each iteration in it.
GPU_BREAK_EVEN_RUNS = 5000
BREAK_EVEN_MINUTES = {"cpu": 15, "cuda": 20}


def tune_backend(config: Config) -> None:
    execution = config.execution
    torch.backends.cudnn.benchmark = execution.cudnn_benchmark
    torch.backends.cuda.matmul.allow_tf32 = execution.allow_tf32
    # TF32 rounds less than bf16 does, so it cannot harm convolutions that learn in that.
    harmless = options.preset_of(config).learns_in_bf16 and execution.precision != "fp32"
    torch.backends.cudnn.allow_tf32 = config.flags.get("allow_tf32", harmless)
    kernels.allowed = kernels.WANTED and execution.compile != "off"


def worth_compiling(trainer: Trainer) -> list[PhaseStep]:
    """Judged from the whole run's size and never from a clock, so a continued run decides alike."""
    execution, batch = trainer.execution, trainer.experiment.batch_size

    def repaid(phase: PhaseStep) -> bool:
        if execution.compile != "auto":
            return execution.compile == "on"
        if execution.minutes:
            return execution.minutes / phase.interval >= BREAK_EVEN_MINUTES[trainer.device.type]
        runs = phase.runs(0, math.ceil(execution.total_images / batch))
        if trainer.device.type == "cuda":
            return runs >= GPU_BREAK_EVEN_RUNS
        return runs * batch * size_of(trainer.G_ema).pixels / world_size() >= trainer.family.cpu_compiles_from

    # A phase that only opens a run never is.
    return [phase for phase in trainer.phases if phase.eager.phase.stop == sys.maxsize and repaid(phase)]


def accelerate(trainer: Trainer, say: Callable[[str], None]) -> None:
    """Call after `trainer.begin`, on all ranks. What fails a stage goes on without that stage."""
    for phase in worth_compiling(trainer):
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

    def way(gradient: Callable[..., Sequence[Tensor]]) -> checks.Way:
        def run() -> checks.Tensors:
            names, (flat, _) = _names(trainer), gradient(*phase.rounds[0])
            return {names[parameter]: part for parameter, part in phase.split(flat)}

        return run

    def build() -> None:
        phase.gradient = compile_module(phase.eager, phase.rounds[0], identity(trainer, phase.name))

    reference = checks.Reference(trainer, way(phase.eager))
    reference.draw_first()  # Our kernels are admitted on their first call, which must not be traced.
    if problem := _attempt(build) or _check(reference, way(phase.gradient)):
        phase.gradient = phase.eager
    return problem


def capture_phases(trainer: Trainer) -> str | None:
    """All or none: an eager phase beside the graphs' pool would need the memory twice."""
    recorder, names = cuda_graphs.Recorder(), _names(trainer)

    def way(phase: PhaseStep, update: Callable[[], None]) -> checks.Way:
        def run() -> checks.Tensors:
            moments = first_moments(phase.optimizers)
            torch._foreach_zero_([*moments.values()])
            update()
            return {names[parameter]: moment.clone() for parameter, moment in moments.items()}

        return run

    def build() -> None:
        for phase in trainer.phases:
            phase.run = recorder.record(phase.update)

    references = [checks.Reference(trainer, way(phase, phase.update), True) for phase in trainer.phases]
    for reference in references:
        reference.record()
    with checks.trial(trainer):
        for phase in trainer.phases:
            recorder.warm_up(phase.update)
    problem = _attempt(build)
    for phase, reference in zip(trainer.phases, references, strict=True):
        problem = problem or _check(reference, way(phase, phase.run))
    if problem:
        for phase in trainer.phases:
            phase.run = phase.update
    return problem


def _names(trainer: Trainer) -> dict[Tensor, str]:
    return {parameter: name for name, parameter in trainer.loss.named_parameters()}


def _attempt(stage: Callable[[], None]) -> str | None:
    """What went wrong on any rank, so that all reach the same verdict. `stage` runs no collective."""
    problem = None
    try:
        stage()
    except UserError:
        raise
    except Exception as error:  # Compilers fail in many ways, and none of them should cost the run.
        problem = f"{type(error).__name__}: {gist(error)}"
    return next(filter(None, distributed.gather_objects(problem)), None)


def _check(reference: checks.Reference, fast: checks.Way) -> str | None:
    try:
        reference.require_agreement(fast)
    except checks.Disagreement as fault:
        return str(fault)
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        problem = f"{type(error).__name__}: {gist(error)}"
        if world_size() > 1:  # The other ranks may be waiting in one of the phase's collectives.
            raise UserError(f"the fast step failed ({problem}); continue with --compile=off") from error
        return problem
    return None
