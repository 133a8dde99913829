"""The fixed sheet of reals and of G_ema's samples that shows a run's progress."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dnnlib.sizes import Size
from torch_utils.pictures import quantise, save_grid
from training.dataset import ImageFolderDataset

SHEET_PIXELS = (2048, 1024)  # Width and height, before the limits below.
COLUMNS, ROWS = (4, 16), (2, 8)
SPARSE = 7  # Every such value is enough for a median.


class Samples(NamedTuple):
    pixels: Tensor  # uint8 [n, C, H, W], on the CPU.
    magnitude: float  # The median size of G's output, before it is clipped.


def sheet_shape(size: Size) -> tuple[int, ...]:
    """Columns and rows."""
    limits = zip(SHEET_PIXELS, size, (COLUMNS, ROWS), strict=True)
    return tuple(int(np.clip(whole // side, *ends)) for whole, side, ends in limits)


class SampleGrid:
    def __init__(self, dataset: ImageFolderDataset, z_dim: int, seed: int) -> None:
        self.dataset = dataset
        self.columns, self.rows = sheet_shape(dataset.size)
        random = np.random.RandomState(seed)
        indices = np.resize(random.permutation(len(dataset)), self.rows * self.columns)
        if dataset.label_dim:  # Classes stand together.
            indices = indices[dataset.labels(indices).argmax(1).argsort(kind="stable")]
        self.indices = indices
        self.z = torch.from_numpy(random.randn(len(indices), z_dim)).float()
        self.c = torch.from_numpy(dataset.labels(indices))

    def classes(self) -> list[str]:
        """The name of each picture's class, unless the labels are vectors."""
        if not self.c.numel() or not ((self.c.sum(1) == 1) & (self.c.amax(1) == 1)).all():
            return []
        names = self.dataset.class_names
        return [names[index] if names else f"Class {index}" for index in self.c.argmax(1).tolist()]

    def save_reals(self, path: Path) -> None:
        self._save(path, self.dataset.images(self.indices))

    def save_fakes(self, path: Path, G: Any, batch: int, device: torch.device) -> Samples:
        images = self._draw(G, batch, device)
        samples = Samples(quantise(images), float(images.flatten()[::SPARSE].abs().median()))
        self._save(path, samples.pixels.numpy())
        return samples

    def _draw(self, G: Any, batch: int, device: torch.device) -> Tensor:
        """Fewer at a time if memory is short: what the CUDA graphs hold is of no use here."""
        parts = zip(self.z.split(batch), self.c.split(batch), strict=True)
        try:
            return torch.cat([G(z.to(device), c.to(device), noise_mode="const").cpu() for z, c in parts])
        except torch.OutOfMemoryError:
            if batch == 1:
                raise
        return self._draw(G, batch // 2, device)

    def _save(self, path: Path, images: np.ndarray) -> None:
        save_grid(path, images.reshape(self.rows, self.columns, *images.shape[1:]).transpose(0, 3, 1, 4, 2))
