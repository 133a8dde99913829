"""When things happen: steps, ticks, snapshots, refreshes, saves and stops."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from dnnlib.cli import progress_bar
from torch_utils import distributed
from training import checkpoints
from training.checkpoints import Ledger
from training.loader import BatchLoader
from training.report.keeper import ReportKeeper
from training.run_folder import RunFolder
from training.snapshot_keeper import SnapshotKeeper
from training.stopping import StopRequest
from training.ticks import TickReporter
from training.trainer import Trainer

SAVE_EVERY_SECONDS = 600
REFRESH_EVERY_SECONDS = 60
FIRST_REFRESH_SECONDS = 15  # The pauses then double, since a model changes fastest at first.
TRAINING_PER_REFRESH = 60  # Times as long as the last one took, which keeps refreshes under 2%.


def training_loop(
    trainer: Trainer,
    loader: BatchLoader,
    folder: RunFolder,
    ledger: Ledger,
    snapshots: SnapshotKeeper,
    report: ReportKeeper,
    stop: StopRequest,
) -> bool:
    """Train on from the saved state. Returns False if a signal ended it early, with the state saved."""
    execution = trainer.execution
    ticks = TickReporter(trainer, folder, ledger)
    began_at = saved_at = refreshed_at = time.monotonic()

    def save() -> None:
        nonlocal saved_at
        ticks.update_clock()
        checkpoints.save(trainer, ledger, folder, snapshots.info())
        saved_at = time.monotonic()

    @contextmanager
    def refreshing() -> Iterator[None]:
        """After a snapshot and its state are written inside, the rest of the folder follows."""
        nonlocal refreshed_at
        start = time.monotonic()
        yield
        snapshots.tidy()
        report.write_page()
        refreshed_at = time.monotonic()
        ledger.refresh_seconds = refreshed_at - start
        ticks.leave_out(ledger.refresh_seconds)

    def score() -> bool:
        # Scoring may outlast a scheduler's grace, and the saved state will ask for it again.
        with stop.deferred(False):
            if stop.agreed():
                return False
            snapshots.score()
        save()
        snapshots.tidy()
        report.write_page()
        return True

    if ledger.interim_is_newest and trainer.images_shown >= execution.total_images:
        # The run is ended where it stopped, so that snapshot must stay and be scored.
        with stop.deferred():
            snapshots.write()
            save()
    if ledger.unscored:
        if not score():
            return False
    elif ledger.last_snapshot:  # The last job may have been killed before it got to these.
        snapshots.tidy()
        report.write_page()
    show_bar = folder.writer and sys.stderr.isatty()
    with stop.deferred(), progress_bar("Training", execution.total_images, show=show_bar) as bar:
        bar.n = bar.initial = bar.last_print_n = trainer.images_shown
        ticks.begin_tick()
        while trainer.images_shown < execution.total_images:
            trainer.step(*loader.batch(trainer.images_shown))
            bar.update(min(trainer.images_shown, execution.total_images) - bar.n)

            done = trainer.images_shown >= execution.total_images
            into_tick = trainer.images_shown - ledger.tick_start_images
            tick_ends = done or ledger.tick == 0 or into_tick >= round(execution.kimg_per_tick * 1000)
            snapshot_due = done or (tick_ends and ledger.tick % execution.snapshot_ticks == 0)
            if tick_ends:
                ticks.end_tick()
                checkpoints.require_finite(trainer)

            now = time.monotonic()
            pause = min(max(FIRST_REFRESH_SECONDS, refreshed_at - began_at), REFRESH_EVERY_SECONDS)
            pause = max(pause, TRAINING_PER_REFRESH * ledger.refresh_seconds)
            stopping, refresh_due, save_due = distributed.any_rank(
                stop.received,
                folder.writer and now - refreshed_at > pause,
                now - saved_at > SAVE_EVERY_SECONDS,
            )
            if snapshot_due:
                with refreshing():
                    samples = snapshots.write()
                    save()
                    report.write_exhibits(samples, going_on=not (done or stopping))
            elif stopping or refresh_due:
                with refreshing():
                    snapshots.announce_interim()
                    save()  # First, since a scheduler's grace may be short.
                    report.write_exhibits(snapshots.write_interim(), going_on=not stopping)
            elif save_due:
                save()
            if (ledger.unscored and not score()) or (stopping and not done):
                return False
            if tick_ends:
                ticks.begin_tick()
    return True
