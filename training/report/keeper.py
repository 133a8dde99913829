"""Keep a live run's report, and the pictures in it, up to date."""

import numpy as np

from training.dataset import ImageFolderDataset
from training.report import exhibits, page, probes
from training.run_folder import RunFolder
from training.trainer import Trainer


class ReportKeeper:
    def __init__(self, trainer: Trainer, dataset: ImageFolderDataset, folder: RunFolder) -> None:
        self.trainer, self.dataset, self.folder = trainer, dataset, folder
        self.search = probes.NearestSearch(dataset)

    def write_exhibits(self, fakes: np.ndarray | None) -> None:
        """All ranks call this together. Only the one that writes has `fakes`."""
        folder = self.folder
        if fakes is not None:
            with folder.dispensable("The search for the nearest training images failed"):
                nearest = self.search.exhibit(fakes, self.trainer.images_shown / 1000)
                nearest.save(folder.path / exhibits.NEAREST)
        with folder.dispensable("The picture of what D sees failed"):
            view = probes.discriminator_view(self.trainer, self.dataset.class_names)
            if folder.writer:
                view.save(folder.path / exhibits.D_VIEW)

    def write_page(self) -> None:
        if self.folder.writer:
            with self.folder.dispensable(f"Writing {page.FILE} failed"):
                page.write_report([self.folder.path], self.folder.path / page.FILE)
