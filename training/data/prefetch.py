"""Processes that decode batches into shared memory. Run as a module, this file is one of them.

Threads, which Windows gets, contend with the training step for the interpreter lock. `multiprocessing` would
import the trainer, and with it torch, in every worker, and would leave its workers behind after `kill -9`.
"""

import itertools
import mmap
import os
import signal
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from multiprocessing.connection import Connection, Pipe
from typing import Protocol

import numpy as np

from dnnlib import UserError
from dnnlib.signals import STOP_SIGNALS
from dnnlib.sizes import Size

CAN_PASS_DESCRIPTORS = os.name == "posix"


class Images(Protocol):
    """What is decoded. It is pickled for each worker."""

    @property
    def num_channels(self) -> int: ...
    @property
    def size(self) -> Size: ...
    def image(self, index: int) -> np.ndarray: ...


class Prefetcher(Protocol):
    """A queue of batches: `put` indices, and `get` their images in the same order."""

    def put(self, indices: np.ndarray) -> None: ...
    def get(self) -> np.ndarray: ...  # uint8 [n, C, H, W], valid until the next `put`.
    def close(self) -> None: ...


def prefetcher(dataset: Images, batch_size: int, capacity: int, workers: int) -> Prefetcher:
    """It holds at most `capacity` batches."""
    if CAN_PASS_DESCRIPTORS:
        return _Processes(dataset, batch_size, capacity, workers)
    return _Threads(dataset, workers)


class _Threads:
    def __init__(self, dataset: Images, workers: int) -> None:
        self._dataset, self._pool = dataset, ThreadPoolExecutor(workers, "decode")
        self._queued: deque[Iterator[np.ndarray]] = deque()

    def put(self, indices: np.ndarray) -> None:
        self._queued.append(self._pool.map(self._dataset.image, indices.tolist()))

    def get(self) -> np.ndarray:
        return np.stack([*self._queued.popleft()])

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


class _Processes:
    def __init__(self, dataset: Images, batch_size: int, capacity: int, workers: int) -> None:
        shape = (capacity * batch_size, dataset.num_channels, *dataset.size.shape)
        self._batch_size = batch_size
        self._first_rows = itertools.cycle(range(0, shape[0], batch_size))
        self._queued: deque[tuple[int, list[Connection]]] = deque()
        with ExitStack() as stack, _anonymous_file() as memory, _reporting_death():
            os.ftruncate(memory, int(np.prod(shape)))
            self._rows = _map(memory, shape)
            connections = [stack.enter_context(_worker(memory)) for _ in range(workers)]
            for connection in connections:
                connection.send((dataset, shape))
            self._turns = itertools.cycle(connections)
            self._held = stack.pop_all()

    def close(self) -> None:
        self._held.close()

    def put(self, indices: np.ndarray) -> None:
        first_row = next(self._first_rows)
        jobs: dict[Connection, list[tuple[int, int]]] = {}
        for job in enumerate(indices.tolist(), first_row):
            jobs.setdefault(next(self._turns), []).append(job)
        with _reporting_death():
            for connection, rows in jobs.items():
                connection.send(rows)
        self._queued.append((first_row, list(jobs)))

    def get(self) -> np.ndarray:
        first_row, connections = self._queued.popleft()
        with _reporting_death():
            faults = [connection.recv() for connection in connections]
        if fault := next(filter(None, faults), None):
            raise UserError(fault)
        return self._rows[first_row : first_row + self._batch_size]


@contextmanager
def _anonymous_file() -> Iterator[int]:
    """Having no name, it cannot be left behind, and a container's small /dev/shm does not limit it."""
    with FileIO(os.memfd_create("batches")) if sys.platform == "linux" else tempfile.TemporaryFile() as file:
        yield file.fileno()


def _map(memory: int, shape: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(mmap.mmap(memory, 0), np.uint8).reshape(shape)


@contextmanager
def _worker(memory: int) -> Iterator[Connection]:
    ours, theirs = Pipe()
    with theirs:
        descriptors = (theirs.fileno(), memory)
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *map(str, descriptors)],
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
            start_new_session=True,  # Out of reach of Ctrl-C, even while it starts.
        )
    with ours, process:
        try:
            yield ours
        finally:
            process.kill()


@contextmanager
def _reporting_death() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError) as error:
        raise UserError(
            "a process that decodes images has died; if memory ran out, lower --workers"
        ) from error


def _serve(connection: Connection, memory: int) -> None:
    # A scheduler signals every process of a job, and the trainer still needs batches to finish its step.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):  # However the trainer ends, its end of the pipe closes.
        dataset, shape = connection.recv()
        rows = _map(memory, shape)
        while True:
            try:
                for row, index in connection.recv():
                    rows[row] = dataset.image(index)
            except UserError as error:
                connection.send(str(error))
            else:
                connection.send(None)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
