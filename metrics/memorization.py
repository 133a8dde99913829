"""Does the generator copy its training set? Distances are between feature vectors of unit length."""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from dnnlib import UserError, atomic_path
from metrics.detectors import as_rgb
from metrics.neighbours import ROW_BLOCK, nearest, squared_distances
from metrics.ranks import in_blocks
from metrics.samples import Images

COPY_RATIO = 0.6  # A near copy is closer than this share of the training images' spacing.
DUPLICATE_RATIO = 0.25  # Training images closer than this share of the set's spread are one picture.
RESOLVABLE = 0.01  # Float32 puts identical features up to about a tenth of this apart.

PAIRS_SHOWN = 12
PAIRS_PER_ROW = 4
TILE, CAPTION, GAP = 192, 22, 12  # Pixels.


@dataclass(frozen=True)
class Matches:
    """Each sample's nearest training image."""

    distances: Tensor
    indices: Tensor  # Among the n training images, followed by their n mirror images.
    num_originals: int
    spacing: float

    @property
    def is_copy(self) -> Tensor:
        return self.distances < COPY_RATIO * self.spacing

    def scores(self) -> dict[str, float]:
        distance = float(self.distances.quantile(0.5))
        return {
            "copy_rate": int(self.is_copy.sum()) / len(self.distances),
            "distance_ratio": distance / self.spacing,
            "sample_distance": distance,
            "train_distance": self.spacing,
        }

    def closest_samples(self) -> list[int]:
        """Nearest first, and one for each training image, so that a single copy cannot fill the picture."""
        originals = (self.indices % self.num_originals).tolist()
        best: dict[int, int] = {}
        for sample in self.distances.argsort(stable=True).tolist():
            best.setdefault(originals[sample], sample)
        return list(best.values())[:PAIRS_SHOWN]


def match(fakes: Tensor, reals: Tensor, verbose: bool = False) -> Matches:
    """`reals` holds the features of n training images, then those of their mirror images."""
    fakes, reals = F.normalize(fakes, dim=1), F.normalize(reals, dim=1)
    distances, indices = nearest(fakes, reals, 1, verbose)
    return Matches(distances[:, 0].sqrt(), indices[:, 0], len(reals) // 2, _spacing(reals, verbose))


def _spacing(reals: Tensor, verbose: bool) -> float:
    """The median distance from a training image to the nearest different one, mirrored or not.

    Duplicates are passed over: a set that holds each picture twice would otherwise hide every copy.
    """
    originals, mirrors = reals.chunk(2)
    spread = float((2 * originals.var(0).sum()).sqrt())  # The root mean square distance of a pair.
    duplicate = max(DUPLICATE_RATIO * spread, RESOLVABLE)

    def nearest_different(indices: range) -> Tensor:
        rows = originals[indices.start : indices.stop]
        best = rows.new_full((len(rows),), torch.inf)
        blocks = zip(squared_distances(rows, originals), squared_distances(rows, mirrors), strict=True)
        for (_, direct), (_, mirrored) in blocks:
            distances = direct.minimum(mirrored).sqrt()
            best = best.minimum(distances.where(distances > duplicate, torch.inf).amin(1))
        return best.cpu()

    distances = torch.cat(list(in_blocks(nearest_different, len(originals), ROW_BLOCK, "Spacing", verbose)))
    if not distances.isfinite().any():
        raise UserError("memorization needs training images that differ, and these are all one picture")
    return float(distances[distances.isfinite()].quantile(0.5))


def save_closest_pairs(path: Path, matches: Matches, fakes: Images, reals: Images) -> None:
    """Each pair is a sample on the left and its nearest training image on the right."""
    samples = matches.closest_samples()
    in_order = sorted(samples)  # Samples of one group are then generated together.
    images = dict(zip(in_order, fakes(in_order), strict=True))
    width, height = 2 * TILE + GAP, TILE + CAPTION + GAP
    columns, rows = min(len(samples), PAIRS_PER_ROW), -(-len(samples) // PAIRS_PER_ROW)
    sheet = Image.new("RGB", (columns * width + GAP, rows * height + GAP), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for place, sample in enumerate(samples):
        left, top = GAP + place % columns * width, GAP + place // columns * height
        real = int(matches.indices[sample])
        mirrored, original = divmod(real, matches.num_originals)
        ratio, is_copy = float(matches.distances[sample]) / matches.spacing, bool(matches.is_copy[sample])
        halves = (
            (images[sample], f"sample: ratio {ratio:.2f}" + ", near copy" * is_copy),
            (reals([real])[0], f"training image {original}" + ", mirrored" * mirrored),
        )
        for x, (image, caption) in zip((left, left + TILE), halves, strict=True):
            pixels = as_rgb(image[None])[0].permute(1, 2, 0).cpu().numpy()
            sheet.paste(Image.fromarray(pixels).resize((TILE, TILE), Image.Resampling.LANCZOS), (x, top))
            pen.text((x, top + TILE + 3), caption, "firebrick" if is_copy else "black", font)
    with atomic_path(path) as partial:
        sheet.save(partial, "PNG")
