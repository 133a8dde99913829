"""Keep a live run's report, and the pictures and findings in it, up to date."""

import json

from training.dataset import ImageFolderDataset
from training.report import exhibits, page, probes
from training.report.health import Examiner
from training.run import history, run_files
from training.run.run_folder import RunFolder
from training.run.sample_grid import SampleGrid, Samples
from training.step.trainer import Trainer


class ReportKeeper:
    def __init__(
        self,
        trainer: Trainer,
        dataset: ImageFolderDataset,
        folder: RunFolder,
        grid: SampleGrid | None,
    ) -> None:
        self.trainer, self.dataset, self.folder = trainer, dataset, folder
        self._grid = grid
        self.examiner: Examiner | None = None
        self._announced: str | None = None

    def prepare(self) -> None:
        """It reads many images, so it waits until the first state is saved."""
        self.examiner = Examiner(self.dataset, self._grid) if self._grid else None

    def write_exhibits(self, samples: Samples | None, seconds: float, going_on: bool) -> None:
        """All ranks call this together. Only the one that writes has `samples`."""
        folder = self.folder
        if samples is not None:
            with folder.dispensable("The examination of the samples failed"):
                self._examine(samples, seconds, going_on)
        with folder.dispensable("The picture of what D sees failed"):
            view = probes.discriminator_view(self.trainer, self.dataset.class_names)
            if folder.writer:
                view.save(folder.path / exhibits.D_VIEW)

    def write_page(self) -> None:
        if self.folder.writer:
            with self.folder.dispensable(f"Writing {page.FILE} failed"):
                page.write_report([self.folder.path], self.folder.path / page.FILE)

    def write_failure(self, cause: str, seconds: float) -> None:
        if self.folder.writer:
            with self.folder.dispensable(f"Writing {run_files.STATUS_FILE} failed"):
                self._write_status(
                    history.status(self.folder.path) | {"trouble": cause[0].upper() + cause[1:]}, seconds
                )
            self.write_page()

    def _examine(self, samples: Samples, seconds: float, going_on: bool) -> None:
        assert self.examiner is not None and self._grid is not None
        trainer = self.trainer
        trouble = self.examiner.trouble(samples, trainer.finished) if trainer.iteration > 1 else None
        if trouble and going_on and trouble.kind != self._announced:  # A run's last lines say it anyway.
            self.folder.say(trouble.text)
        self._announced = trouble.kind if trouble else None
        copies = self.examiner.copies(samples, self.folder.path / exhibits.NEAREST)
        findings: dict[str, object] = {"trouble": trouble and trouble.text, "copies": copies}
        self._write_status(
            findings | ({"classes": classes} if (classes := self._grid.classes()) else {}), seconds
        )

    def _write_status(self, findings: dict[str, object], seconds: float) -> None:
        progress = {"kimg": self.trainer.images_shown / 1000, "seconds": seconds}
        self.folder.replace(run_files.STATUS_FILE, json.dumps(findings | progress) + "\n")
