"""An ordered map on threads. Pillow and zlib release the interpreter lock while they work."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

MAX_THREADS = 16
ITEMS_PER_TASK = 4

Item = TypeVar("Item")
Result = TypeVar("Result")


def default_threads() -> int:
    # A scheduler may grant this job only some of the machine's cores.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_THREADS)


def parallel_map(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int | None = None
) -> Generator[Result, None, None]:
    """Unlike `Executor.map`, this reads only a little ahead, so memory does not grow with the input."""
    threads = threads or default_threads()
    remaining = iter(items)
    if threads == 1:
        yield from map(function, remaining)
        return
    pool = ThreadPoolExecutor(threads, "decode")
    pending: deque[Future[list[Result]]] = deque()
    try:
        while task := list(islice(remaining, ITEMS_PER_TASK)):
            pending.append(pool.submit(list, map(function, task)))
            if len(pending) > 2 * threads:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
