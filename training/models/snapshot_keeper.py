"""Write, score and prune a run's snapshots."""

import json
import math
from typing import Any

from training.dataset import ImageFolderDataset
from training.models import model_info
from training.models.snapshots import save_snapshot
from training.run import run_files
from training.run.ledger import Shelf
from training.run.run_folder import RunFolder
from training.run.sample_grid import SampleGrid, Samples
from training.run.scorer import Scorer
from training.step.trainer import Trainer


class SnapshotKeeper:
    """Those of `--snap` stay. An interim one, from the clock or a stop, lasts until any later one."""

    def __init__(
        self,
        trainer: Trainer,
        dataset: ImageFolderDataset,
        folder: RunFolder,
        shelf: Shelf,
        scorer: Scorer | None,
    ) -> None:
        self.trainer, self.dataset, self.folder = trainer, dataset, folder
        self.shelf, self.scorer = shelf, scorer
        seed = trainer.experiment.random_seed
        self.grid = SampleGrid(dataset, trainer.G_ema.z_dim, seed) if folder.writer else None

    def info(self) -> dict[str, Any]:
        trainer = self.trainer
        return model_info.describe(
            trainer.experiment, self.dataset, trainer.images_shown / 1000, trainer.status()
        )

    def write_first_pictures(self) -> None:
        if self.grid:
            self.grid.save_reals(self.folder.path / "reals.png")
            self._write_samples("fakes_init.png")

    def write(self) -> Samples | None:
        """Returns the samples, on the rank that writes."""
        images, shelf = self.trainer.images_shown, self.shelf
        taken = run_files.stamp(images, exact=False) in (shelf.last_snapshot or "")
        exact = taken or self.trainer.execution.kimg_per_tick < 1
        shelf.last_snapshot = run_files.snapshot_name(run_files.stamp(images, exact))
        shelf.unscored, shelf.interim_is_newest = self.scorer is not None, False
        shelf.interims = [name for name in shelf.interims if name != shelf.last_snapshot]
        return self._write(shelf.last_snapshot)

    def announce_interim(self) -> None:
        """The state that is saved next then knows the file, so that not even a kill leaves it for good."""
        self.shelf.interims.append(
            run_files.snapshot_name(run_files.stamp(self.trainer.images_shown, exact=True))
        )
        self.shelf.interim_is_newest = True

    def write_interim(self) -> Samples | None:
        with self.folder.dispensable("Refreshing the snapshot and its samples failed"):
            return self._write(self.shelf.interims[-1])
        return None

    def score(self) -> None:
        """All ranks call this together."""
        shelf = self.shelf
        shelf.unscored = False
        if self.scorer is None or shelf.last_snapshot is None:
            return
        score = None
        with self.folder.dispensable(f"The metrics failed for {shelf.last_snapshot}"):
            score = self.scorer(self.trainer.G_ema, self.folder.path / shelf.last_snapshot)
        if score is None:
            return
        for line in score.lines:
            self.folder.say(line)
        self.folder.chart(
            {f"Metrics/{k}": value for k, value in score.results.items()}, self.trainer.images_shown
        )
        if score.cost is None:
            return
        # Scores under another protocol are on another scale, so each protocol has its own best.
        best = shelf.bests.pop(score.protocol, None)
        if math.isfinite(score.cost) and (best is None or score.cost < best["cost"]):
            value = next(iter(score.results.values()))
            best = {
                "snapshot": shelf.last_snapshot,
                "metric": score.metric,
                "value": value,
                "cost": score.cost,
            }
        if best:
            shelf.bests[score.protocol] = best | {"scored_up_to": shelf.last_snapshot}

    def tidy(self) -> None:
        """Mark the best, drop old interim snapshots and apply `--keep`. Call once the state is saved."""
        shelf, keep, folder = self.shelf, self.trainer.execution.keep, self.folder.path
        if shelf.best:
            self.folder.replace(run_files.BEST_FILE, json.dumps(shelf.best) + "\n")
        if not self.folder.writer or not (folder / str(shelf.newest_snapshot)).exists():
            return  # Nothing is deleted before its successor is there.
        for name in [name for name in shelf.interims if name != shelf.newest_snapshot]:
            for file in (name, run_files.samples_name(name)):
                (folder / file).unlink(missing_ok=True)
            shelf.interims.remove(name)
        if keep is None:
            return
        names = [path.name for path in run_files.snapshots(folder)]
        names = [name for name in names if name <= (shelf.last_snapshot or "") and name not in shelf.interims]
        protected = {shelf.last_snapshot, *(each["snapshot"] for each in shelf.bests.values())}
        for name in [name for name in names if name not in protected][: max(len(names) - keep, 0)]:
            (folder / name).unlink()

    def _write(self, name: str) -> Samples | None:
        if self.grid is None:
            return None
        save_snapshot(self.folder.path / name, self.trainer.networks, self.info())
        return self._write_samples(run_files.samples_name(name))

    def _write_samples(self, name: str) -> Samples | None:
        assert self.grid is not None
        path, trainer = self.folder.path / name, self.trainer
        with self.folder.dispensable(f"Drawing {name} failed"):
            return self.grid.save_fakes(path, trainer.G_ema, trainer.execution.batch_gpu, trainer.device)
        return None
