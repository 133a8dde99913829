"""How near samples are to training images and to each other: the one test for copies and for collapse.

Distances count in units of the training set's spacing, so no threshold depends on what the images show.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

SIDE = 32  # Of a thumbnail. The next three are in its pixels.
BORDER = 2  # Left out, since a shifted copy has something else there.
SHIFTS = (-1, -0.5, 0, 0.5, 1)  # Of the sample, along each axis.
BLURS = (1, 1.8, 3.2)  # σ: the first for every thumbnail, against noise; the others to meet a blurred copy.
STRIDE = 2  # A blurred thumbnail has no finer detail.

FEW_COPIES = 0.05  # Unseen photos reach this share, where a set holds some of them twice.
RESOLVABLE = 0.01  # Float32 puts identical vectors up to about a tenth of this apart.
MOST_PROBES = 256  # Training images whose nearest neighbours give the spacing.
ROWS = 4096  # Of either side of a block of distances.


def thumbnails(images: Tensor) -> Tensor:
    """From uint8 [n, C, H, W] to uint8 rows."""
    return (
        torch.stack([F.adaptive_avg_pool2d(image.float(), SIDE) for image in images])
        .round()
        .byte()
        .flatten(1)
    )


def mirrored(rows: Tensor) -> Tensor:
    return rows.unflatten(1, (-1, SIDE)).flip(2).flatten(1)


def searched_thumbnails(batches: Iterable[Any]) -> Tensor:
    """From batches of uint8 training images, the `reals` of a pixel search: all, then their mirror images."""
    small = torch.cat([thumbnails(torch.as_tensor(images)) for images in batches])
    return torch.cat([small, mirrored(small)])


def _resampled(rows: Tensor, settings: list[tuple[float, float, float]]) -> Tensor:
    """[n, len(settings), width]: each thumbnail under each (blur, down, across), scaled to a mean square."""
    places = torch.arange(SIDE, device=rows.device)

    def weights(blur: float, shift: float) -> Tensor:
        centres = places[BORDER:-BORDER:STRIDE, None] + (STRIDE - 1) / 2 + shift
        return (-0.5 * ((places - centres) / blur).square()).softmax(1)

    images = rows.view(len(rows), -1, SIDE, SIDE) / 127.5 - 1
    views = [weights(blur, down) @ images @ weights(blur, across).T for blur, down, across in settings]
    stacked = torch.stack(views, 1).flatten(2)
    return stacked * stacked.shape[2] ** -0.5


def _unit(rows: Tensor) -> Tensor:
    return F.normalize(rows.float(), dim=1)[:, None]


@dataclass(frozen=True)
class Space:
    """Two images are as far apart as the nearest of the one's views and the other's."""

    name: str
    copy_ratio: float  # A copy is nearer than this share of the spacing.
    duplicate_ratio: float  # Training images nearer than this share of the set's spread are one picture.
    sample_views: Callable[[Tensor], Tensor]  # From rows [n, …] to [n, views, width].
    real_views: Callable[[Tensor], Tensor]  # The first is the image as it is.

    def distances(self, samples: Tensor, reals: Tensor) -> Iterator[Tensor]:
        """[block, len(reals)] for each block of samples."""
        sample_block, real_block = (
            ROWS // views(reals[:1]).shape[1] for views in (self.sample_views, self.real_views)
        )
        for a in map(self.sample_views, samples.split(min(sample_block, 256))):
            yield torch.cat([_closest_views(a, self.real_views(part)) for part in reals.split(real_block)], 1)

    def spread(self, rows: Tensor) -> float:
        """The root mean square distance of a pair."""
        return float((2 * self.real_views(_probes(rows))[:, 0].var(0, correction=0).sum()).sqrt())

    def spacing(self, reals: Tensor) -> float | None:
        """The median distance from a training image to the nearest different one, if there is one.

        `reals` holds n images and then their mirror images. Duplicates are passed over: a set that holds each
        picture twice would otherwise hide every copy.
        """
        originals = reals[: len(reals) // 2]
        duplicate = max(self.duplicate_ratio * self.spread(originals), RESOLVABLE)
        blocks = (block.unflatten(1, (2, -1)).amin(1) for block in self.distances(_probes(originals), reals))
        nearest = torch.cat([block.where(block > duplicate, torch.inf).amin(1) for block in blocks])
        return float(nearest[nearest.isfinite()].quantile(0.5)) if nearest.isfinite().any() else None

    def crowding(self, rows: Tensor) -> float:
        """The median distance from one of a few images to its nearest other one, duplicates included."""
        return float(torch.cat(list(self.distances(rows, rows))).fill_diagonal_(torch.inf).amin(1).median())

    def match(self, samples: Tensor, reals: Tensor, spacing: float) -> "Matches":
        nearest = [block.min(1) for block in self.distances(samples, reals)]
        distances, indices = (torch.cat(parts).cpu() for parts in zip(*nearest, strict=True))
        return Matches(distances / (self.copy_ratio * spacing), indices, len(reals) // 2)


PIXELS = Space(
    "pixels",
    copy_ratio=0.45,
    duplicate_ratio=0.125,
    sample_views=lambda rows: _resampled(rows, list(product(BLURS[:1], SHIFTS, SHIFTS))),
    real_views=lambda rows: _resampled(rows, list(product(BLURS, [0], [0]))),
)
FEATURES = Space("features", copy_ratio=0.6, duplicate_ratio=0.25, sample_views=_unit, real_views=_unit)


@dataclass(frozen=True)
class Matches:
    """Each sample's nearest training image."""

    distances: Tensor  # In units of the distance below which a sample is a copy.
    indices: Tensor  # Among the n training images, followed by their n mirror images.
    num_originals: int

    @property
    def is_copy(self) -> Tensor:
        return self.distances < 1

    @property
    def covered(self) -> int:
        """How many training images are some sample's nearest."""
        return len((self.indices % self.num_originals).unique())

    def nearer_of(self, other: "Matches") -> "Matches":
        indices = torch.where(self.distances <= other.distances, self.indices, other.indices)
        return Matches(self.distances.minimum(other.distances), indices, self.num_originals)

    def closest_samples(self, count: int) -> list[int]:
        """Nearest first, and one for each training image, so that a single copy cannot fill a picture."""
        originals = (self.indices % self.num_originals).tolist()
        best: dict[int, int] = {}
        for sample in self.distances.argsort(stable=True).tolist():
            best.setdefault(originals[sample], sample)
        return list(best.values())[:count]

    def verdict(self) -> str:
        copies, total = int(self.is_copy.sum()), len(self.distances)
        covered = f"The samples cover {self.covered:,} of the {self.num_originals:,} training images."
        if not copies:
            return f"No copies: none of {total:,} samples is near a training image. {covered}"
        copied = len((self.indices[self.is_copy] % self.num_originals).unique())
        finding = "A few copies" if copies <= FEW_COPIES * total else "It copies"
        return (
            f"{finding}: {copies:,} of {total:,} samples ({100 * copies / total:.3g}%) "
            f"{'is a near copy' if copies == 1 else 'are near copies'}, "
            f"of {copied:,} of the {self.num_originals:,} training images. {covered}"
        )


def _probes(rows: Tensor) -> Tensor:
    return rows[:: -(-len(rows) // MOST_PROBES)]


def _closest_views(a: Tensor, b: Tensor) -> Tensor:
    """From [n, views, width] and [m, other views, width] to [n, m]."""
    distances = torch.cdist(a.flatten(0, 1), b.flatten(0, 1), compute_mode="use_mm_for_euclid_dist")
    return distances.view(*a.shape[:2], *b.shape[:2]).amin(1).amin(2)
