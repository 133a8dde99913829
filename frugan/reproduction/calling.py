"""Call `train.py` or `calc_metrics.py` with a cell's flags."""

import inspect
import subprocess
import sys
import time

import click

from dnnlib import UserError, cli
from frugan.reproduction.tables import Flags, spell_flags

POLL_SECONDS = 0.2


def call(command: click.Command, flags: Flags) -> None:
    """In this process, since importing torch takes longer than a small cell does."""
    assert command.callback is not None
    command.callback(**cli.parsed(command, spell_flags(flags)))


def carry_out(command: click.Command, flags: Flags) -> None:
    """Several ranks get a process of their own: a process group that has failed cannot be used again."""
    if int(flags.get("--gpus") or 1) == 1:
        call(command, flags)
        return
    from training.run.stopping import EXIT_UNFINISHED, StopRequest, leave_unfinished  # Imports torch.

    assert command.callback is not None
    script, stop = inspect.getfile(command.callback), StopRequest()
    with (
        stop.listening(),
        stop.deferred(),
        subprocess.Popen([sys.executable, script, *spell_flags(flags)]) as job,
    ):
        while job.poll() is None and not stop.received:
            time.sleep(POLL_SECONDS)
        job.terminate()  # It saves first, and leaving the block waits for that.
    if job.returncode == EXIT_UNFINISHED:
        leave_unfinished()
    if job.returncode:
        raise UserError(f"{script} ended with status {job.returncode}")
