"""When things happen: steps, ticks, snapshots, saves and stops."""

import sys
import time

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
    saved_at = time.monotonic()

    def save() -> None:
        nonlocal saved_at
        ticks.update_clock()
        checkpoints.save(trainer, ledger, folder)
        saved_at = time.monotonic()

    def finish_snapshot() -> bool:
        if ledger.unscored:
            # Scoring may outlast a scheduler's grace, and the saved state will ask for it again.
            with stop.deferred(False):
                if stop.agreed():
                    return False
                snapshots.score()
            save()
        snapshots.tidy()
        if ledger.last_snapshot:
            report.write_page()
        return True

    if not finish_snapshot():
        return False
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
            if snapshot_due:
                report.write_exhibits(snapshots.write())

            stopping, save_due = distributed.any_rank(
                stop.received, time.monotonic() - saved_at > SAVE_EVERY_SECONDS
            )
            if snapshot_due or stopping or save_due:
                save()
            if (snapshot_due and not finish_snapshot()) or (stopping and not done):
                return False
            if tick_ends:
                ticks.begin_tick()
    return True
