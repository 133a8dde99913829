"""Keep a live run's report, and the pictures and findings in it, up to date."""

import json

from training import history, run_files
from training.checkpoints import Ledger
from training.dataset import ImageFolderDataset
from training.report import exhibits, page, probes
from training.report.health import Examiner
from training.run_folder import RunFolder
from training.sample_grid import SampleGrid, Samples
from training.trainer import Trainer


class ReportKeeper:
    def __init__(
        self,
        trainer: Trainer,
        dataset: ImageFolderDataset,
        folder: RunFolder,
        ledger: Ledger,
        grid: SampleGrid | None,
    ) -> None:
        self.trainer, self.dataset, self.folder, self.ledger = trainer, dataset, folder, ledger
        self.examiner = Examiner(dataset, grid) if grid else None
        self._announced: str | None = None

    def write_exhibits(self, samples: Samples | None, going_on: bool) -> None:
        """All ranks call this together. Only the one that writes has `samples`."""
        folder = self.folder
        if samples is not None:
            with folder.dispensable("The examination of the samples failed"):
                self._examine(samples, going_on)
        with folder.dispensable("The picture of what D sees failed"):
            view = probes.discriminator_view(self.trainer, self.dataset.class_names)
            if folder.writer:
                view.save(folder.path / exhibits.D_VIEW)

    def write_page(self) -> None:
        if self.folder.writer:
            with self.folder.dispensable(f"Writing {page.FILE} failed"):
                page.write_report([self.folder.path], self.folder.path / page.FILE)

    def write_failure(self, cause: str) -> None:
        if self.folder.writer:
            with self.folder.dispensable(f"Writing {run_files.STATUS_FILE} failed"):
                self._write_status(
                    history.status(self.folder.path) | {"trouble": cause[0].upper() + cause[1:]}
                )
            self.write_page()

    def _examine(self, samples: Samples, going_on: bool) -> None:
        assert self.examiner is not None
        trainer = self.trainer
        finished = trainer.images_shown >= trainer.execution.total_images
        trouble = self.examiner.trouble(samples, finished) if trainer.iteration > 1 else None
        if trouble and going_on and trouble.kind != self._announced:  # A run's last lines say it anyway.
            self.folder.say(trouble.text)
        self._announced = trouble.kind if trouble else None
        copies = self.examiner.copies(samples, self.folder.path / exhibits.NEAREST)
        self._write_status({"trouble": trouble and trouble.text, "copies": copies})

    def _write_status(self, findings: dict[str, object]) -> None:
        progress = {"kimg": self.trainer.images_shown / 1000, "seconds": self.ledger.seconds}
        self.folder.replace(run_files.STATUS_FILE, json.dumps(findings | progress) + "\n")
