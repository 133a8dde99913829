"""What the samples of a run say about it: whether it has diverged, has collapsed, or copies."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from torch_utils import likeness
from torch_utils.likeness import PIXELS
from torch_utils.pair_sheet import RealImages, save_closest_pairs
from training.dataset import ImageFolderDataset
from training.run.sample_grid import SampleGrid, Samples

MOST_SEARCHED = 2000
CHUNK = 64
DIVERGED_FROM = 4  # The median size of G's output. White is 1, and an untrained G gives up to about 2.
# As shares of the reals': the spread shows one picture, and the distance to the nearest neighbour a few.
COLLAPSED_SPREAD, COLLAPSED_CROWDING = 0.5, 0.25
SMALLER_STEPS = "a lower --glr and --dlr"


class Trouble(NamedTuple):
    kind: str
    text: str


class Examiner:
    """Works on thumbnails, which need no detector."""

    def __init__(self, dataset: ImageFolderDataset, grid: SampleGrid) -> None:
        self.dataset = dataset
        self.searched = torch.arange(dataset.num_originals)[:: -(-dataset.num_originals // MOST_SEARCHED)]
        chunks = (dataset.images(chunk.numpy()) for chunk in self.searched.split(CHUNK))
        self.reals = likeness.searched_thumbnails(chunks)
        small = self.reals[: len(self.searched)]
        self.spacing = PIXELS.spacing(self.reals)
        peers = small[:: -(-len(small) // len(grid.z))]  # No more than there are samples.
        self.peers, self.spread, self.crowding = len(peers), PIXELS.spread(small), PIXELS.crowding(peers)

    def trouble(self, samples: Samples, finished: bool) -> Trouble | None:
        if not samples.magnitude < DIVERGED_FROM:
            saturated = float(((samples.pixels == 0) | (samples.pixels == 255)).float().mean())
            return Trouble(
                "diverged",
                f"Training diverged: {saturated:.0%} of the samples' values are saturated. Start again with "
                f"{SMALLER_STEPS}, or with --precision=fp32",
            )
        if self.spacing is None:
            return None
        fakes = likeness.thumbnails(samples.pixels)
        if (spread := PIXELS.spread(fakes) / self.spread) < COLLAPSED_SPREAD:
            sign = f"nearly one picture, with {spread:.0%} of the reals' spread"
        elif self._repeats_a_few(fakes):
            sign = "a few pictures, over and over"
        else:
            return None
        remedies = f"{SMALLER_STEPS}, more augmentation or a higher --gamma"
        text = f"The samples have collapsed: they are {sign}. Train longer, or try {remedies}"
        if not finished:  # Healthy runs, too, pass through an average picture.
            text = f"The samples are {sign}. That is usual early on; if it lasts, the run has collapsed"
            text += f": try {remedies}"
        return Trouble("collapsed", text)

    def copies(self, samples: Samples, picture: Path) -> str:
        """Draws the closest pairs, and returns the verdict."""
        if self.spacing is None:
            return "Copies cannot be told from new pictures, since the training images are all alike."
        found = PIXELS.match(likeness.thumbnails(samples.pixels), self.reals, self.spacing)
        total = self.dataset.num_originals
        indices = torch.cat([self.searched, self.searched + total])[found.indices]
        matches = likeness.Matches(found.distances, indices, total)
        save_closest_pairs(picture, matches, _Numbered(samples.pixels), RealImages(self.dataset))
        scope = f" Only {len(self.searched):,} training images were searched." * (len(self.searched) < total)
        return matches.verdict() + scope

    def _repeats_a_few(self, fakes: Tensor) -> bool:
        # Among many samples, even a generator that draws every training image would repeat itself.
        few = fakes[:: -(-len(fakes) // max(self.peers // 2, 2))]
        return PIXELS.crowding(few) < COLLAPSED_CROWDING * self.crowding


class _Numbered:
    def __init__(self, pixels: Tensor) -> None:
        self.pixels = pixels

    def __call__(self, indices: Sequence[int]) -> Tensor:
        return self.pixels[list(indices)]

    def name(self, index: int) -> str:
        return f"sample {index}"
