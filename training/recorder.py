"""Everything that a live run writes, in the order that loses nothing to a kill."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from dnnlib.console import LivePicture
from training.dataset import ImageFolderDataset
from training.models.snapshot_keeper import SnapshotKeeper
from training.report.keeper import ReportKeeper
from training.run import checkpoints, run_files
from training.run.holdout import HoldoutProbe
from training.run.ledger import Ledger
from training.run.run_folder import RunFolder
from training.run.scorer import Scorer
from training.run.ticks import TickReporter
from training.step.trainer import Trainer


class Recorder:
    """All ranks call each method together."""

    def __init__(
        self,
        trainer: Trainer,
        dataset: ImageFolderDataset,
        folder: RunFolder,
        ledger: Ledger,
        scorer: Scorer | None,
    ) -> None:
        self.trainer, self.folder = trainer, folder
        self.ticks = TickReporter(trainer, folder, ledger.clock)
        self.snapshots = SnapshotKeeper(trainer, dataset, folder, ledger.shelf, scorer)
        self.report = ReportKeeper(trainer, dataset, folder, self.snapshots.grid)
        self.saved_at = self.refreshed_at = time.monotonic()
        self._picture, held_out = LivePicture(), dataset.held_out()
        self._probe = HoldoutProbe(trainer, dataset, held_out) if held_out else dict

    def start_clock(self) -> None:
        self.report.prepare()
        self.ticks.start_clock()
        self.saved_at = self.refreshed_at = time.monotonic()

    def save_state(self) -> None:
        self.ticks.update_clock()
        ledger = Ledger(self.ticks.clock, self.snapshots.shelf, self.folder.log_lengths())
        checkpoints.save(self.trainer, ledger, self.folder, self.snapshots.info())
        self.saved_at = time.monotonic()

    def end_tick(self) -> None:
        self.ticks.end_tick(self._scores_on_held_out)
        checkpoints.require_finite(self.trainer)

    def write_snapshot(self, going_on: bool) -> None:
        with self._refreshing():
            samples = self.snapshots.write()
            self.save_state()
            self.report.write_exhibits(samples, self.ticks.clock.seconds, going_on)

    def write_interim(self, going_on: bool) -> None:
        with self._refreshing():
            self.snapshots.announce_interim()
            self.save_state()  # First, since a scheduler's grace may be short.
            self.report.write_exhibits(self.snapshots.write_interim(), self.ticks.clock.seconds, going_on)

    def score(self) -> None:
        start = time.monotonic()
        self.snapshots.score()
        self.ticks.count_scoring(time.monotonic() - start)

    def tidy(self) -> None:
        """Once a snapshot and its state are written, the rest of the folder follows."""
        self.snapshots.tidy()
        self.report.write_page()
        samples = self.folder.path / run_files.samples_name(str(self.snapshots.shelf.newest_snapshot))
        if self.folder.writer and samples.exists():
            self._picture.show(samples)

    def _scores_on_held_out(self) -> dict[str, float]:
        with self.folder.dispensable("Showing D the held-out images failed"):
            return self._probe()
        return {}

    @contextmanager
    def _refreshing(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.tidy()
        self.refreshed_at = time.monotonic()
        self.ticks.count_refresh(self.refreshed_at - start)
