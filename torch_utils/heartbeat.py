"""End this process when a peer falls silent. A collective would wait for hours, or for ever in a graph."""

import contextlib
import os
import sys
import threading

import torch.distributed as dist

DEFAULT_TIMEOUT_SECONDS = 45


class Heartbeat:
    """Each rank counts in the store once a second, and watches the count of the next."""

    def __init__(self, store: dist.Store, rank: int, world_size: int) -> None:
        self._store, self._rank, self._peer = store, rank, (rank + 1) % world_size
        self._timeout = int(os.environ.get("FRUGAN_PEER_TIMEOUT", DEFAULT_TIMEOUT_SECONDS))
        self._peer_count = 0
        self._stopped = threading.Event()
        # Two threads, since a call to the store hangs when the store's machine is the one lost.
        self._threads = [threading.Thread(target=job, daemon=True) for job in (self._beat, self._watch)]

    def __enter__(self) -> "Heartbeat":
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join(timeout=1)

    def _beat(self) -> None:
        with contextlib.suppress(dist.DistError):  # A lost store is silence, which the watcher reports.
            while not self._stopped.wait(1):
                self._store.add(f"heartbeat/{self._rank}", 1)
                self._peer_count = self._store.add(f"heartbeat/{self._peer}", 0)

    def _watch(self) -> None:
        # Counting waits rather than reading the clock lets a job that was suspended whole go on.
        seen, silent = 0, 0
        while not self._stopped.wait(1):
            seen, silent = self._peer_count, silent + 1 if seen == self._peer_count else 0
            if silent >= self._timeout:
                message = (
                    f"Error: rank {self._rank} lost contact with rank {self._peer} for {self._timeout} s"
                )
                print(message, file=sys.stderr, flush=True)
                os._exit(1)
