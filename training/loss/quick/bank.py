"""The anchor photos and their features. They follow from the data, so no file holds them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frugan_core.loss import TrainingSet
from training.loss.quick.codes import label_distances
from training.networks.quick_generator import are_classes

PRINT_SIDE = 16
PIXEL_MARGIN, FEATURE_MARGIN = 0.65, 0.7  # As shares of the photos' own spacing.
DUPLICATE = 0.125  # Photos nearer than this share of the typical distance are one picture.
BANNED = 1e4
NEAREST_VECTORS = 16  # Patches come from a sample's class, or from this many photos with the nearest labels.


def choose_anchors(data: TrainingSet, count: int) -> np.ndarray:
    """From each class in turn, and a photo's mirror image only after its class's other photos."""
    if count == len(data):
        return np.arange(count)
    random, originals = np.random.RandomState(0), data.num_originals
    photos = random.permutation(originals)
    first = (photos + originals * random.randint(2, size=originals)) % len(data)
    order = np.concatenate([first, (first + originals) % len(data)])[: len(data)]
    labels = (data.labels(part) for part in np.split(order, range(1024, len(order), 1024)))
    classes = np.concatenate(
        [part.argmax(1) if part.shape[1] else np.zeros(len(part), int) for part in labels]
    )
    by_class = classes.argsort(kind="stable")
    turns = np.arange(len(order)) - np.searchsorted(classes[by_class], classes[by_class])
    return np.sort(order[by_class[turns.argsort(kind="stable")[:count]]])


class Level(nn.Module):
    """One feature map of every photo, as [cells, photos, values]."""

    cells: Tensor
    inverse_norms: Tensor

    def __init__(self, count: int, shape: Sequence[int], grid: Sequence[int], dtype: torch.dtype) -> None:
        super().__init__()
        self.channels, self.grid, self.side = shape[0], grid, shape[1] // grid[0]
        cells = torch.zeros(math.prod(grid), count, self.channels * self.side**2, dtype=dtype)
        self.register_buffer("cells", cells, persistent=False)
        self.register_buffer("inverse_norms", torch.zeros(len(cells), count, 1), persistent=False)

    def store(self, first: int, maps: Tensor) -> None:
        rows = slice(first, first + len(maps))
        self.cells[:, rows] = self.cut(maps)
        self.inverse_norms[:, rows] = 1 / (self.cells[:, rows].float().norm(dim=2, keepdim=True) + 1e-6)

    def maps(self, indices: Tensor) -> Tensor:
        cells = self.cells.index_select(1, indices).view(*self.grid, len(indices), self.side, -1)
        rows = cells.permute(2, 0, 3, 1, 4).reshape(len(indices), self.grid[0] * self.side, -1, self.channels)
        return rows.permute(0, 3, 1, 2)

    def cut(self, maps: Tensor) -> Tensor:
        """From [n, C, H, W] to [cells, n, values]."""
        rows = maps.permute(0, 2, 3, 1).reshape(len(maps), self.grid[0], self.side, self.grid[1], -1)
        return rows.permute(1, 3, 0, 2, 4).reshape(len(self.cells), len(maps), -1)


class Bank(nn.Module):
    pixels: Tensor
    labels: Tensor
    pixel_prints: Tensor
    feature_prints: Tensor
    spacings: Tensor

    def __init__(
        self,
        pixels: Tensor,
        labels: Tensor,
        shapes: Sequence[Sequence[int]],
        grid: Sequence[int],
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.register_buffer("pixels", pixels, persistent=False)
        self.register_buffer("labels", labels, persistent=False)
        self._nearest_labels = min(2 if are_classes(labels) else NEAREST_VECTORS, len(labels))
        self.levels: Any = nn.ModuleList(Level(len(pixels), shape, grid, dtype) for shape in shapes)

    def finish(self) -> None:
        """Once every level is stored."""
        parts = torch.arange(len(self.pixels), device=self.pixels.device).split(16)
        prints = zip(*(_prints(self.images(part), self.levels[-1].maps(part)) for part in parts), strict=True)
        pixel_prints, feature_prints = map(torch.cat, prints)
        self.register_buffer("pixel_prints", pixel_prints, persistent=False)
        self.register_buffer("feature_prints", feature_prints, persistent=False)
        self.register_buffer(
            "spacings",
            torch.stack([_spacing(pixel_prints, 1), _spacing(feature_prints, 2)]),
            persistent=False,
        )

    def images(self, indices: Tensor) -> Tensor:
        return self.pixels.index_select(0, indices) / 127.5 - 1

    def maps(self, indices: Tensor) -> list[Tensor]:
        return [level.maps(indices) for level in self.levels]

    def patch_errors(self, maps: Sequence[Tensor], c: Tensor) -> Tensor:
        """[n]: how far each cell is from the most similar real cell in its place.

        The photo that is most similar as a whole is left out, or a sample could be drawn into it.
        """
        cells = [level.cut(x) for level, x in zip(self.levels, maps, strict=True)]
        likeness = [
            level.cells @ own.detach().mT * level.inverse_norms
            for level, own in zip(self.levels, cells, strict=True)
        ]
        distances = label_distances(c, self.labels).T
        reach = distances.topk(self._nearest_labels, dim=0, largest=False).values[-1]
        penalties = BANNED * (distances > reach + 1e-3)
        whole = likeness[-1].mean(0) - penalties
        penalties = penalties + 2 * BANNED * (whole == whole.amax(0))
        errors = []
        for level, own, scores in zip(self.levels, cells, likeness, strict=True):
            places = torch.arange(len(own), device=own.device)[:, None]
            errors.append((own - level.cells[places, (scores - penalties).argmax(1)]).abs().mean((0, 2)))
        return torch.stack(errors).float().mean(0)

    def nearness(self, images: Tensor, deepest: Tensor) -> Tensor:
        """[n]: how far each sample is inside the margins around its nearest photos."""
        pixels, features = _prints(images, deepest)
        # By absolute values. Under squares, G escapes a photo by adding one bright streak to a copy of it.
        closest = (pixels.detach()[:, None] - self.pixel_prints).abs().sum(2).argmin(1)
        in_pixels = (pixels - self.pixel_prints[closest]).abs().sum(1)
        in_features = (2 - 2 * (features @ self.feature_prints.T).amax(1)).clamp(min=1e-8).sqrt()
        return F.relu(PIXEL_MARGIN - in_pixels / self.spacings[0]) + F.relu(
            FEATURE_MARGIN - in_features / self.spacings[1]
        )


def _prints(images: Tensor, deepest: Tensor) -> tuple[Tensor, Tensor]:
    small = F.adaptive_avg_pool2d(images.clamp(-1, 1), PRINT_SIDE)
    return small.flatten(1), F.normalize(deepest.float().flatten(1), dim=1)


def _spacing(prints: Tensor, norm: int) -> Tensor:
    """The median distance to the nearest different photo. If there is none, nothing is near."""
    distances = torch.cdist(prints, prints, norm)
    apart = distances.where(distances > DUPLICATE * distances.mean(), torch.inf).fill_diagonal_(torch.inf)
    return apart.amin(1).median().nan_to_num(posinf=1e-8)
