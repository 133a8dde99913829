"""This process's place under `torch.distributed`, and one collective. Alone, it is rank 0 of 1."""

import torch
import torch.distributed as dist
from torch import Tensor


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def all_gather(rows: Tensor) -> Tensor:
    """Concatenate equal-shaped tensors in rank order, without gradient. Safe inside a traced phase."""
    return _all_gather(rows.detach(), world_size()) if world_size() > 1 else rows.detach()


# An operator of our own, so that tracing records the collective and the compiler leaves it whole.
@torch.library.custom_op("frugan::all_gather", mutates_args=())
def _all_gather(rows: Tensor, ranks: int) -> Tensor:
    gathered = _gathered_like(rows, ranks)
    dist.all_gather(list(gathered.chunk(ranks)), rows.contiguous())
    return gathered


def _gathered_like(rows: Tensor, ranks: int) -> Tensor:
    return rows.new_empty(ranks * len(rows), *rows.shape[1:])


_all_gather.register_fake(_gathered_like)
