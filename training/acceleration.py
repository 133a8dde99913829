"""Compile each phase and capture it as a CUDA graph, checking both against the plain path."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_utils import cuda_graphs, distributed
from torch_utils.compiled import compile_module
from torch_utils.memory import reuse_freed_memory
from training.config import Execution
from training.step import PhaseStep
from training.trainer import Trainer

# Compilation takes minutes. These are the lengths from which it is repaid, per rank.
CPU_BREAK_EVEN_PIXELS = 50e6
GPU_BREAK_EVEN_ITERATIONS = 5000

# Relative L2 error of a whole phase's gradient. Rounding flips a few activations, so it is never 0.
TOLERANCE = {"fp32": 0.02, "fp16": 0.25, "bf16": 0.5}


def tune_backend(execution: Execution, device: torch.device) -> None:
    torch.backends.cudnn.benchmark = execution.cudnn_benchmark
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = execution.allow_tf32
    if device.type == "cpu":
        reuse_freed_memory()


def worth_compiling(trainer: Trainer) -> bool:
    """Judged from the whole run's size and never from a clock, so a continued run decides alike."""
    if trainer.execution.compile != "auto":
        return trainer.execution.compile == "on"
    images = trainer.execution.total_images
    if trainer.device.type == "cuda":
        return images / trainer.experiment.batch_size >= GPU_BREAK_EVEN_ITERATIONS
    return images * trainer.G_ema.img_resolution**2 / distributed.world_size() >= CPU_BREAK_EVEN_PIXELS


def accelerate(trainer: Trainer, say: Callable[[str], None]) -> None:
    """Call after `trainer.begin`, on all ranks. A phase that fails a stage goes on without that stage."""
    if worth_compiling(trainer):
        for phase in trainer.phases:
            say(f"Compiling {phase.name}...")
            if problem := compile_phase(trainer, phase):
                say(f"{phase.name} runs eagerly: {problem}")
    if trainer.device.type == "cuda" and trainer.execution.compile != "off":
        pool = torch.cuda.graph_pool_handle()
        for phase in trainer.phases:
            if problem := capture_phase(trainer, phase, pool):
                say(f"{phase.name} runs without a CUDA graph: {problem}")


def compile_phase(trainer: Trainer, phase: PhaseStep) -> str | None:
    """Returns what went wrong, if anything did."""

    def build() -> None:
        phase.gradient = compile_module(phase.eager, phase.rounds[0])

    problem = _try(trainer, build, phase.mean_gradient)
    if problem:
        phase.gradient = phase.eager
    return problem


def capture_phase(trainer: Trainer, phase: PhaseStep, pool: "torch.cuda._POOL_HANDLE") -> str | None:
    def build() -> None:
        torch.cuda.empty_cache()  # The graph's pool cannot use what eager passes left cached.
        phase.run = cuda_graphs.capture(phase.update, pool)

    def gradient_seen_by_adam() -> Tensor:
        phase.run()
        states = [state for optimizer in phase.optimizers for state in optimizer.state.values()]
        return torch.cat([state["exp_avg"].flatten() for state in states])  # β₁ is 0.

    problem = _try(trainer, build, gradient_seen_by_adam)
    if problem:
        phase.run = phase.update
    return problem


def _try(trainer: Trainer, build: Callable[[], None], measure: Callable[[], Tensor]) -> str | None:
    """`measure` must give the same before and after `build`. All ranks reach the same verdict."""
    with trainer.rehearsal():
        expected = measure().nan_to_num(0, 0, 0)

    def check() -> None:
        actual = measure().nan_to_num(0, 0, 0)
        error = float((actual - expected).norm() / expected.norm().clamp(min=1e-30))
        if not error <= TOLERANCE[trainer.precision]:
            raise ArithmeticError(f"its gradient differs from the plain path's by {error:.2g}")

    for stage in (build, check):
        problem = None
        try:
            with trainer.rehearsal():
                stage()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Compilers fail in many ways, and none of them should cost the run.
            problem = f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
        if problem := next(filter(None, distributed.gather_objects(problem)), None):
            return problem
    return None
