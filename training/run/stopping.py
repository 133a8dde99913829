"""Stop on a signal: at once when nothing is unsaved, and otherwise after the iteration, on all ranks."""

import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from dnnlib.signals import STOP_SIGNALS
from frugan_core.ranks import rank
from torch_utils import distributed

EXIT_UNFINISHED = 75  # EX_TEMPFAIL of sysexits.h: try again later.
ACKNOWLEDGEMENT = "Stopping: the state and a snapshot are saved after this iteration."


class StopRequest:
    def __init__(self) -> None:
        self.received = False
        self._deferred = self._leaving = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():  # Signals reach only that one.
            yield
            return
        # Under nohup, a hang-up stays ignored.
        numbers = [n for n in STOP_SIGNALS if (n.name, signal.getsignal(n)) != ("SIGHUP", signal.SIG_IGN)]
        previous = {number: signal.signal(number, self) for number in numbers}
        try:
            with self._acknowledging():
                yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        # A signal in a run's last iteration finds it finished, but a caller that listens has more to stop.
        if self.received and isinstance(outer := previous[signal.SIGTERM], StopRequest):
            outer()

    @contextmanager
    def _acknowledging(self) -> Iterator[None]:
        """From a thread, since Python runs a handler only once a backward pass has returned."""
        reader, writer = socket.socketpair()

        def answer() -> None:
            while numbers := reader.recv(64):
                if self._deferred and set(numbers) & set(STOP_SIGNALS) and rank() == 0:
                    _tell(ACKNOWLEDGEMENT)

        thread = threading.Thread(target=answer, daemon=True)
        with reader, writer:
            writer.setblocking(False)
            thread.start()
            previous = signal.set_wakeup_fd(writer.fileno())
            try:
                yield
            finally:
                signal.set_wakeup_fd(previous)
                writer.shutdown(socket.SHUT_WR)
                thread.join()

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
        if not (self._deferred or self._leaving):
            self._leaving = True  # A second signal must not break into the cleaning up.
            _tell("Stopped by a signal, with nothing unsaved.")
            leave_unfinished()


def _tell(line: str) -> None:
    with suppress(OSError):  # The terminal may be gone.
        print(f"\n{line}" if sys.stderr.isatty() else line, file=sys.stderr, flush=True)


class Unfinished(SystemExit):
    def __init__(self, run_dir: Path | None) -> None:
        super().__init__(EXIT_UNFINISHED)
        self.run_dir = run_dir


def leave_unfinished(run_dir: Path | None = None) -> NoReturn:
    raise Unfinished(run_dir)
