"""Collectives that also work in a single process, where they do nothing."""

from collections.abc import Iterable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def sum_(tensor: Tensor) -> Tensor:
    if world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def mean_(tensor: Tensor) -> Tensor:
    return sum_(tensor).div_(world_size()) if world_size() > 1 else tensor


def broadcast_(tensors: Iterable[Tensor]) -> None:
    """Overwrite each tensor with rank 0's."""
    if world_size() > 1:
        for tensor in tensors:
            dist.broadcast(tensor, 0)


def any_rank(*flags: bool) -> list[bool]:
    """Whether each flag is set on some rank. It travels between hosts, so no GPU waits for it."""
    if world_size() == 1:
        return list(flags)
    return sum_(torch.tensor(flags, dtype=torch.int32)).bool().tolist()


def broadcast_object(value: T) -> T:
    """Rank 0's value, on every rank."""
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box)
    return box[0]


def gather_objects(value: T) -> list[T]:
    """Every rank's value, in rank order, on every rank."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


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
