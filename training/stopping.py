"""Stop on a signal: at once when nothing is unsaved, and otherwise after the iteration, on all ranks."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from torch_utils import distributed

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
EXIT_UNFINISHED = 75  # EX_TEMPFAIL of sysexits.h: try again later.


class StopRequest:
    def __init__(self) -> None:
        self.received = False
        self._deferred = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        previous = {number: signal.signal(number, self) for number in SIGNALS}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        # A signal in a run's last iteration finds it finished, but a caller that listens has more to stop.
        if self.received and isinstance(outer := previous[signal.SIGTERM], StopRequest):
            outer()

    @contextmanager
    def deferred(self, deferred: bool = True) -> Iterator[None]:
        """Inside, a signal only sets `received`; with False, it ends the process again."""
        outer, self._deferred = self._deferred, deferred
        try:
            yield
        finally:
            self._deferred = outer

    def agreed(self) -> bool:
        """Whether any rank has had a signal. All ranks call this together."""
        return distributed.any_rank(self.received)[0]

    def __call__(self, *_: object) -> None:
        self.received = True
        if not self._deferred:
            self._deferred = True  # A second signal must not break into the cleaning up.
            print("Stopped by a signal, with nothing unsaved.", file=sys.stderr)
            leave_unfinished()


def leave_unfinished() -> NoReturn:
    sys.exit(EXIT_UNFINISHED)
