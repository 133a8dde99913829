"""When things happen: steps, ticks, snapshots, refreshes, saves and stops."""

import time

from dnnlib.console import is_watched, progress_bar
from torch_utils import distributed
from training.loader import BatchLoader
from training.recorder import Recorder
from training.run.stopping import StopRequest
from training.step.trainer import Trainer

SAVE_EVERY_SECONDS = 600
REFRESH_EVERY_SECONDS = 60
FIRST_REFRESH_SECONDS = 15  # The pauses then double, since a model changes fastest at first.
TRAINING_PER_REFRESH = 60  # Times as long as the last one took, which keeps refreshes under 2%.


def training_loop(trainer: Trainer, loader: BatchLoader, recorder: Recorder, stop: StopRequest) -> bool:
    """Train on from the saved state. Returns False if a signal ended it early, with the state saved."""
    execution, ticks, writer = trainer.execution, recorder.ticks, recorder.folder.writer
    recorder.start_clock()
    began_at = time.monotonic()
    if not _catch_up(recorder, stop):
        return False
    with (
        stop.deferred(),
        progress_bar("Training", execution.total_images, show=writer and is_watched()) as bar,
    ):
        bar.n = bar.initial = bar.last_print_n = trainer.images_shown
        ticks.begin_tick()
        while not trainer.finished:
            trainer.step(*loader.batch(trainer.images_shown))
            bar.update(min(trainer.images_shown, execution.total_images) - bar.n)

            done = trainer.finished
            tick_ends = done or ticks.tick_ends()
            snapshot_due = done or (tick_ends and ticks.clock.tick % execution.snapshot_ticks == 0)
            if tick_ends:
                recorder.end_tick()

            now = time.monotonic()
            pause = min(max(FIRST_REFRESH_SECONDS, recorder.refreshed_at - began_at), REFRESH_EVERY_SECONDS)
            pause = max(pause, TRAINING_PER_REFRESH * ticks.clock.refresh_seconds)
            stopping, refresh_due, save_due = distributed.any_rank(
                stop.received,
                writer and now - recorder.refreshed_at > pause,
                now - recorder.saved_at > SAVE_EVERY_SECONDS,
            )
            if snapshot_due:
                recorder.write_snapshot(going_on=not (done or stopping))
            elif stopping or refresh_due:
                recorder.write_interim(going_on=not stopping)
            elif save_due:
                recorder.save_state()
            if not _score(recorder, stop) or (stopping and not done):
                return False
            if tick_ends:
                ticks.begin_tick()
    return True


def _catch_up(recorder: Recorder, stop: StopRequest) -> bool:
    """Do what the last job may have been stopped or killed before."""
    shelf = recorder.snapshots.shelf
    if shelf.interim_is_newest and recorder.trainer.finished:
        # The run is ended where it stopped, so that snapshot must stay and be scored.
        with stop.deferred():
            recorder.snapshots.write()
            recorder.save_state()
    if shelf.last_snapshot and not shelf.unscored:
        recorder.tidy()
    return _score(recorder, stop)


def _score(recorder: Recorder, stop: StopRequest) -> bool:
    """The last snapshot, if it awaits that. False if a signal came first."""
    if recorder.snapshots.shelf.unscored:
        # Scoring may outlast a scheduler's grace, and the saved state will ask for it again.
        with stop.deferred(False):
            if stop.agreed():
                return False
            recorder.score()
        recorder.save_state()
        recorder.tidy()
    return True
