"""How long a run will take: `--minutes` as a number of images, or a number of images as a time."""

import math
import time
from dataclasses import replace

from dnnlib.console import format_time
from torch_utils import distributed
from training.loader import BatchLoader
from training.settings.config import Execution
from training.step import pace
from training.step.trainer import Trainer

MEASURING_SHARE, MEASURING_SECONDS = 0.01, (2, 10)
TRAINING_SHARE = 0.95  # The rest goes to refreshes, and to the last snapshot.
LEAST_SHARE = 0.5  # Of the time, however long a download or a compilation took.


def timed(trainer: Trainer, loader: BatchLoader, seconds_before: float, began: float) -> Execution:
    """With the length that fills `--minutes`, of which earlier jobs used `seconds_before`."""
    execution, batch = trainer.execution, trainer.experiment.batch_size
    assert execution.minutes
    seconds = max(60 * execution.minutes - seconds_before, 0)
    measuring = min(max(MEASURING_SHARE * seconds, MEASURING_SECONDS[0]), MEASURING_SECONDS[1], seconds / 4)
    speed = pace.measure(trainer, measuring)
    if loader.batches_ahead:
        speed = replace(speed, loading=pace.loading(trainer, loader, measuring))
    left = distributed.broadcast_object(max(seconds - (time.time() - began), LEAST_SHARE * seconds))
    iterations = max(speed.reach(trainer.iteration, TRAINING_SHARE * left), 1)
    return replace(execution, total_kimg=iterations * batch / 1000)


def forecast(trainer: Trainer, compiles: bool) -> str:
    end = math.ceil(trainer.execution.total_images / trainer.experiment.batch_size)
    seconds = pace.guess(trainer).seconds(trainer.iteration, end)
    line = f"It will take roughly {format_time(float(f'{seconds:.2g}'))}"
    line += ", or less once it is compiled" if compiles else ""
    return line + (", besides its metrics" if trainer.execution.metrics else "")
