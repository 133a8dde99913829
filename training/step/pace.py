"""How long iterations take, from a rehearsal that leaves no trace. All ranks call these together."""

import statistics
import time
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, islice

import torch

from torch_utils import distributed
from training.loader import BatchLoader
from training.step.trainer import Trainer

MOST_REPEATS = 200
MOST_ITERATIONS = 10**10
QUICK_PASS_SECONDS = 0.1  # If G draws a pass more slowly than this, a rehearsal would keep the user waiting.
PASSES_PER_ITERATION = (
    14  # What an iteration costs, in passes of G alone: about right for each published family.
)


@dataclass(frozen=True)
class Pace:
    phases: list[tuple[Callable[[int, int], int], float]]  # How often each runs, and its seconds.
    overhead: float
    loading: float = 0  # Of a batch. Other processes do it meanwhile.

    def seconds(self, first: int, end: int) -> float:
        work = (end - first) * self.overhead + sum(runs(first, end) * each for runs, each in self.phases)
        return max(work, (end - first) * self.loading)

    def reach(self, first: int, seconds: float) -> int:
        """The iteration that is reached from `first` in that time."""
        ends = range(first, first + MOST_ITERATIONS)
        return ends[max(bisect_right(ends, seconds, key=lambda end: self.seconds(first, end)) - 1, 0)]


def measure(trainer: Trainer, seconds: float) -> Pace:
    """Call after `trainer.begin`. It takes about `seconds`, or two runs of each phase if that is longer."""
    iteration, share = trainer.iteration, seconds / len(trainer.phases)
    with trainer.rehearsal():
        times = [_typical(phase.run, share / phase.interval, trainer.device) for phase in trainer.phases]
        overhead = _typical(trainer.end, share / 20, trainer.device)
    trainer.iteration = iteration
    times, overhead = distributed.broadcast_object((times, overhead))
    return Pace([(phase.runs, each) for phase, each in zip(trainer.phases, times, strict=True)], overhead)


def loading(trainer: Trainer, loader: BatchLoader, seconds: float) -> float:
    """The seconds in which a batch is decoded, once those that lay ready are used up."""
    positions = count(trainer.images_shown, trainer.experiment.batch_size)
    for position in islice(positions, loader.batches_ahead):
        loader.batch(position)
    return distributed.broadcast_object(
        _typical(lambda: loader.batch(next(positions)), seconds, trainer.device)
    )


def guess(trainer: Trainer) -> Pace:
    """Within seconds, however large the model is."""
    z, c = trainer.inputs.z[:2], trainer.inputs.fake_c[:2]
    with torch.no_grad():
        each = _typical(lambda: trainer.G_ema(z, c), 0, trainer.device) / len(z)
    share = distributed.broadcast_object(each * len(trainer.inputs.z))
    if trainer.device.type == "cpu" and share > QUICK_PASS_SECONDS:
        return Pace([], PASSES_PER_ITERATION * share)
    return measure(trainer, 0)


def _typical(work: Callable[[], object], seconds: float, device: torch.device) -> float:
    """The first call tunes kernels and fills caches, and is not counted."""

    def timed() -> float:
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    timed()
    times = [timed()]
    repeats = distributed.broadcast_object(min(int(seconds / times[0]), MOST_REPEATS))
    return statistics.median(times + [timed() for _ in range(repeats)])
