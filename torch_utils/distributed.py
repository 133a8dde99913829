"""Collectives that also work in a single process, where they do nothing."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from dnnlib.errors import gist
from frugan_core.ranks import world_size

T = TypeVar("T")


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


@contextmanager
def failing_together() -> Iterator[None]:
    """Around work without collectives: if it raises on one rank, it does on all."""
    try:
        yield
    except Exception as error:
        gather_objects(gist(error))
        raise
    if causes := [cause for cause in gather_objects("") if cause]:
        raise RuntimeError(f"on another rank, {causes[0]}")
