"""Find a table's data sets, and say at once what is missing or is not the paper's."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from dnnlib import UserError
from frugan.reproduction.tables import DataSet
from training.data import demo
from training.dataset import ImageFolderDataset


@dataclass(frozen=True)
class DataRoot:
    folder: Path | None  # None stands for pictures that Frugan draws itself.
    _hashes: dict[Path, str] = field(default_factory=dict, init=False)

    def path(self, dataset: DataSet) -> Path:
        if self.folder is None:
            return demo.pictures(cast=1 + zlib.crc32(dataset.name.encode()))
        unpacked, packed = self.folder / dataset.file, self.folder / f"{dataset.file}.zip"
        return unpacked if unpacked.is_dir() and not packed.exists() else packed

    def content_hash(self, dataset: DataSet) -> str | None:
        """None if the set is not there."""
        path = self.path(dataset)
        if path not in self._hashes and path.exists():
            self._hashes[path] = ImageFolderDataset(path, verify=False).content_hash
        return self._hashes.get(path)

    def complaint(self, datasets: Iterable[DataSet], exact: bool) -> str | None:
        """One message for all of them. `exact` also holds them to the recipe's count and size."""
        if self.folder is None:
            return None
        by_source: dict[str, list[str]] = {}
        for dataset in {each.file: each for each in datasets}.values():
            if fault := self._fault(dataset, exact):
                by_source.setdefault(dataset.source, []).append(f"  {fault}")
        lines = [line for source, faults in by_source.items() for line in (*faults, source) if line]
        return "\n".join(["the data is not ready:", *lines]) if lines else None

    def _fault(self, dataset: DataSet, exact: bool) -> str | None:
        path = self.path(dataset)
        if not path.exists():
            return f"{path} is missing (a folder {dataset.file} would do too)"
        try:
            images = ImageFolderDataset(path, verify=False)
        except UserError as error:
            return str(error)
        if exact and dataset.images not in (None, len(images)):
            return f"{path} has {len(images):,} images, and the recipe needs {dataset.images:,}"
        if exact and dataset.side not in (None, images.native_resolution):
            return (
                f"{path} must hold {dataset.side} px squares, since the way of shrinking changes the scores"
            )
        return None
