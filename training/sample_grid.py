"""The fixed sheet of reals and of G_ema's samples that shows a run's progress."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from torch_utils.pictures import quantise, save_grid
from training.dataset import ImageFolderDataset

SHEET_PIXELS = (2048, 1024)  # Width and height, before the limits below.
COLUMNS, ROWS = (4, 16), (2, 8)


class SampleGrid:
    def __init__(self, dataset: ImageFolderDataset, z_dim: int, seed: int) -> None:
        self.dataset = dataset
        self.columns, self.rows = (
            int(np.clip(side // dataset.resolution, *limits))
            for side, limits in zip(SHEET_PIXELS, (COLUMNS, ROWS), strict=True)
        )
        random = np.random.RandomState(seed)
        indices = np.resize(random.permutation(len(dataset)), self.rows * self.columns)
        if dataset.label_dim:  # Classes stand together.
            indices = indices[dataset.labels(indices).argmax(1).argsort(kind="stable")]
        self.indices = indices
        self.z = torch.from_numpy(random.randn(len(indices), z_dim)).float()
        self.c = torch.from_numpy(dataset.labels(indices))
        self.reals = dataset.images(indices)

    def save_reals(self, path: Path) -> None:
        self._save(path, self.reals)

    def save_fakes(self, path: Path, G: Any, batch: int, device: torch.device) -> np.ndarray:
        parts = zip(self.z.to(device).split(batch), self.c.to(device).split(batch), strict=True)
        fakes = torch.cat([quantise(G(z, c, noise_mode="const")).cpu() for z, c in parts]).numpy()
        self._save(path, fakes)
        return fakes

    def spread(self, fakes: np.ndarray) -> float:
        """How much the samples differ from each other, as a share of how much the reals do."""
        real_spread = self.reals.std(0, dtype=np.float32).mean()
        return float(fakes.std(0, dtype=np.float32).mean() / real_spread) if real_spread else 1.0

    def _save(self, path: Path, images: np.ndarray) -> None:
        save_grid(path, images.reshape(self.rows, self.columns, *images.shape[1:]).transpose(0, 3, 1, 4, 2))
