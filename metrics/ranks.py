"""Sharing work between ranks so that all get the results, and all raise if one fails."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from dnnlib import UserError
from dnnlib.console import progress_bar
from frugan_core.ranks import rank, world_size
from torch_utils import distributed

T = TypeVar("T")


def on_every_rank(work: Callable[[], T]) -> list[T]:
    """Every rank's result, in rank order. `work` must not itself call a collective."""
    try:
        result = work()
    except Exception as error:
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        distributed.gather_objects((None, f"rank {rank()}: {cause}"))
        raise
    outcomes = distributed.gather_objects((result, ""))
    for _, failure in outcomes:
        if failure:
            raise UserError(failure)
    return [result for result, _ in outcomes]


def on_first_rank(work: Callable[[], T]) -> T:
    """Rank 0's result, on every rank."""
    return on_every_rank(lambda: work() if rank() == 0 else None)[0]  # type: ignore[return-value]


def in_blocks(
    work: Callable[[range], T], count: int, block: int, description: str, verbose: bool = True
) -> Iterator[T]:
    """`work` on each block of range(count), in order, on every rank. Each block is computed by one rank.

    Ranks meet after every block, so that messages stay small and a failure shows at once.
    """
    ranks, own = world_size(), rank()
    blocks = [range(start, min(start + block, count)) for start in range(0, count, block)]

    def own_part(turn: list[range]) -> list[T]:
        return [work(indices) for indices in turn[own : own + 1]]

    with progress_bar(description, count, show=verbose and own == 0) as bar:
        for first in range(0, len(blocks), ranks):
            turn = blocks[first : first + ranks]
            for part in on_every_rank(partial(own_part, turn)):
                yield from part
            bar.update(sum(map(len, turn)))
