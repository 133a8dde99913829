"""How large a pass the GPU has room for, found without running out. All ranks call these together."""

from collections.abc import Callable, Sequence

import torch

from frugan_core.loss import Batch
from torch_utils import distributed
from training.step.trainer import Trainer

#: On a phase's peak. The graphs' pool has gaps, and samples and scores are made outside it.
HEADROOM_WITH_GRAPHS, HEADROOM = 1.3, 1.1


def largest_pass(trainer: Trainer, sizes: Sequence[int]) -> int | None:
    """Of `sizes`, in rising order. Call once the loss is attached to the data."""
    device = trainer.device
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    # A limit that the user has set on this process counts too.
    allowed = torch.cuda.get_per_process_memory_fraction(device) * torch.cuda.mem_get_info(device)[1]
    room = min(distributed.gather_objects(min(free, allowed) - torch.cuda.memory_allocated(device)))
    headroom = HEADROOM if trainer.execution.compile == "off" else HEADROOM_WITH_GRAPHS
    with trainer.rehearsal(optimising=False):
        return largest_fitting(sizes, lambda size: headroom * _peak(trainer, size), room)


def largest_fitting(sizes: Sequence[int], need: Callable[[int], float], room: float) -> int | None:
    """It works upwards, and measures a size only if those before it say that it will fit."""
    best, measured = None, [(0, 0.0)]
    for size in sizes:
        if len(measured) > 2:
            (small, less), (large, more) = measured[-2:]
            if more + (more - less) * (size - large) / (large - small) > room:
                break
        measured.append((size, needed := need(size)))
        if needed > room:
            break
        if needed * sizes[-1] / size <= room:  # Memory grows no faster than the pass.
            return sizes[-1]
        best = size
    return best


def _peak(trainer: Trainer, size: int) -> int:
    """In bytes, beyond what is held all the time."""
    device, (*buffers, index) = trainer.device, trainer.inputs
    batch, held = (
        Batch._make([*(each[:size] for each in buffers), index]),
        torch.cuda.memory_allocated(device),
    )
    torch.cuda.reset_peak_memory_stats(device)
    # Timing its kernels would take cuDNN long, and all the memory that is free.
    timing, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        for phase in trainer.phases:
            phase.eager(*batch)
    finally:
        torch.backends.cudnn.benchmark = timing
    return max(distributed.gather_objects(torch.cuda.max_memory_allocated(device) - held))
