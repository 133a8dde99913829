"""How much disk a run will need, and whether it is there."""

import math
import shutil
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from dnnlib import UserError
from dnnlib.console import format_bytes
from dnnlib.sizes import size_of
from training.run import checkpoints, run_files
from training.run.sample_grid import sheet_shape
from training.step.trainer import Trainer

LOG_BYTES_PER_TICK = 4000
REPORT_BYTES = 5_000_000  # The page and its pictures.
HEADER_BYTES_PER_TENSOR = 120
SPARE_SNAPSHOTS = 2  # A refresh is written before the last one is deleted.


def require_room(trainer: Trainer, folder: Path) -> str:
    """Call once the state is restored. Returns a line for the log. `folder` need not exist yet."""
    execution, G = trainer.execution, trainer.G_ema
    batch = trainer.experiment.batch_size
    tick_images = batch * max(math.ceil(round(execution.kimg_per_tick * 1000) / batch), 1)
    left = 1 if execution.total_kimg is None else max(execution.total_images - trainer.images_shown, 0)
    ticks = math.ceil(left / tick_images)
    count = math.ceil(ticks / execution.snapshot_ticks) + (trainer.iteration == 0)
    snapshot = _file_size(
        tensor for each in trainer.networks.values() for tensor in each.state_dict().values()
    )
    sheet = math.prod(sheet_shape(size_of(G))) * size_of(G).pixels * G.img_channels  # At most.
    states = checkpoints.KEPT + 1 - min(len(run_files.states(folder)), checkpoints.KEPT)
    fixed = states * _file_size(trainer.tensors().values()) + SPARE_SNAPSHOTS * snapshot
    fixed += (count + SPARE_SNAPSHOTS + 2) * sheet + ticks * LOG_BYTES_PER_TICK + REPORT_BYTES
    present = len(run_files.snapshots(folder))
    added = count if execution.keep is None else min(count, max(max(execution.keep, 2) - present, 0))
    needed = fixed + added * snapshot
    free = shutil.disk_usage(
        next(path for path in (folder, *folder.absolute().parents) if path.exists())
    ).free
    more = "more " if trainer.iteration else ""
    line = f"up to {format_bytes(needed)} {more}of disk, at {format_bytes(snapshot)} a snapshot"
    line += f", and {format_bytes(free)} is free"
    if needed > free:
        fitting = (free - fixed) // snapshot + present
        remedy = f"give --keep={fitting} or less, " if free > fixed and fitting >= 2 else ""
        raise UserError(f"this run needs {line}; {remedy}raise --snap, shorten the run, or make room")
    return f"It needs {line}"


def _file_size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes + HEADER_BYTES_PER_TENSOR for tensor in tensors)
