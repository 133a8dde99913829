"""Write, score and prune a run's snapshots."""

import json
import math

import numpy as np

from training.checkpoints import Ledger
from training.dataset import ImageFolderDataset
from training.history import BEST_FILE
from training.run_folder import RunFolder
from training.sample_grid import SampleGrid
from training.scorer import Scorer
from training.snapshots import save_snapshot
from training.trainer import Trainer

PREFIX, SUFFIX = "network-snapshot-", ".safetensors"
COLLAPSED_SPREAD = 0.1


def stamp_of(snapshot: str) -> str:
    return snapshot.removeprefix(PREFIX).removesuffix(SUFFIX)


class SnapshotKeeper:
    def __init__(
        self,
        trainer: Trainer,
        dataset: ImageFolderDataset,
        folder: RunFolder,
        ledger: Ledger,
        scorer: Scorer | None,
    ) -> None:
        self.trainer, self.dataset, self.folder, self.ledger, self.scorer = (
            trainer,
            dataset,
            folder,
            ledger,
            scorer,
        )
        seed = trainer.experiment.random_seed
        self.grid = SampleGrid(dataset, trainer.G_ema.z_dim, seed) if folder.writer else None

    def write_first_pictures(self) -> None:
        if self.grid:
            self.grid.save_reals(self.folder.path / "reals.png")
            self._write_fakes("_init")

    def write(self) -> np.ndarray | None:
        """Returns the samples, on the rank that writes."""
        stamp, trainer = self._stamp(), self.trainer
        self.ledger.last_snapshot, self.ledger.unscored = f"{PREFIX}{stamp}{SUFFIX}", self.scorer is not None
        if self.grid is None:
            return None
        info = {
            "kimg": trainer.images_shown / 1000,
            "class_names": self.dataset.class_names,
            "training_set_kwargs": trainer.experiment.training_set_kwargs,
            "augment_p": trainer.status()["Progress/augment"],
        }
        save_snapshot(self.folder.path / self.ledger.last_snapshot, trainer.networks, info)
        fakes = self._write_fakes(stamp)
        if (spread := self.grid.spread(fakes)) < COLLAPSED_SPREAD and self.ledger.tick > 1:
            self.folder.say(
                f"The samples have collapsed: they differ {spread:.0%} as much as the reals do. Try an "
                "earlier snapshot, a lower --glr and --dlr, more augmentation, or a higher --gamma"
            )
        return fakes

    def score(self) -> None:
        """All ranks call this together."""
        ledger = self.ledger
        ledger.unscored = False
        if self.scorer is None or ledger.last_snapshot is None:
            return
        score = None
        with self.folder.dispensable(f"The metrics failed for {ledger.last_snapshot}"):
            score = self.scorer(self.trainer.G_ema, self.folder.path / ledger.last_snapshot)
        if score is None:
            return
        for line in score.lines:
            self.folder.say(line)
        self.folder.chart(
            {f"Metrics/{k}": value for k, value in score.results.items()}, self.trainer.images_shown
        )
        # Scores under another protocol are on another scale, so each protocol has its own best.
        best = ledger.bests.pop(score.protocol, None)
        if math.isfinite(score.cost) and (best is None or score.cost < best["cost"]):
            value = next(iter(score.results.values()))
            best = {
                "snapshot": ledger.last_snapshot,
                "metric": score.metric,
                "value": value,
                "cost": score.cost,
            }
        if best:
            ledger.bests[score.protocol] = best

    def tidy(self) -> None:
        """Mark the best and apply `--keep`. Call once the state that records them is saved."""
        best, keep = self.ledger.best, self.trainer.execution.keep
        if best:
            self.folder.replace(BEST_FILE, json.dumps(best) + "\n")
        if keep is None or not self.folder.writer:
            return
        names = sorted(path.name for path in self.folder.path.glob(f"{PREFIX}*{SUFFIX}"))
        names = [name for name in names if name <= (self.ledger.last_snapshot or "")]
        protected = {self.ledger.last_snapshot, *(each["snapshot"] for each in self.ledger.bests.values())}
        for name in [name for name in names if name not in protected][: max(len(names) - keep, 0)]:
            (self.folder.path / name).unlink()

    def _stamp(self) -> str:
        """The kimg, with the remaining images after it where whole kimg would not tell snapshots apart."""
        kimg, rest = divmod(self.trainer.images_shown, 1000)
        taken = stamp_of(self.ledger.last_snapshot or "").startswith(f"{kimg:06}")
        return f"{kimg:06}_{rest:03}" if taken or self.trainer.execution.kimg_per_tick < 1 else f"{kimg:06}"

    def _write_fakes(self, stamp: str) -> np.ndarray:
        assert self.grid is not None
        path, trainer = self.folder.path / f"fakes{stamp}.png", self.trainer
        return self.grid.save_fakes(path, trainer.G_ema, trainer.execution.batch_gpu, trainer.device)
