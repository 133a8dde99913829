"""The samples that are nearest to training images, each beside that image: in words and as a picture."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

from torch_utils.likeness import Matches
from torch_utils.pictures import save_picture

PAIRS_SHOWN = 12
PAIRS_PER_ROW = 4
TILE, CAPTION, GAP = 192, 40, 12  # Pixels.


class Images(Protocol):
    def __call__(self, indices: Sequence[int]) -> Tensor: ...  # uint8 [n, C, H, W]
    def name(self, index: int) -> str: ...


class RealImages:
    """A data set's n images, followed by their n mirror images."""

    def __init__(self, image_set: Any) -> None:
        self.image_set = image_set

    def __call__(self, indices: Sequence[int]) -> Tensor:
        mirrored, originals = np.divmod(indices, self.image_set.num_originals)
        images = torch.as_tensor(self.image_set.images(originals))
        return torch.where(torch.from_numpy(mirrored > 0)[:, None, None, None], images.flip(3), images)

    def name(self, index: int) -> str:
        mirrored, original = divmod(index, self.image_set.num_originals)
        return self.image_set.file_name(original) + ", mirrored" * mirrored


def describe_pair(matches: Matches, sample: int, fakes: Images, reals: Images) -> str:
    relation = "is a near copy of" if matches.is_copy[sample] else "is no copy of its nearest,"
    real = reals.name(int(matches.indices[sample]))
    return f"{fakes.name(sample)} {relation} {real} (distance {matches.distances[sample]:.2f})"


def save_closest_pairs(path: Path, matches: Matches, fakes: Images, reals: Images) -> None:
    """Each pair is a sample on the left and its nearest training image on the right."""
    samples = matches.closest_samples(PAIRS_SHOWN)
    in_order = sorted(samples)  # Samples of one group are then generated together.
    images = dict(zip(in_order, fakes(in_order), strict=True))
    width, height = 2 * TILE + GAP, TILE + CAPTION + GAP
    columns, rows = min(len(samples), PAIRS_PER_ROW), -(-len(samples) // PAIRS_PER_ROW)
    sheet = Image.new("RGB", (columns * width + GAP, rows * height + GAP), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)

    def fitted(name: str) -> str:
        text = name.encode("ascii", "backslashreplace").decode()  # All that the font has.
        endings = (f"...{text[-length:]}" for length in range(50, 0, -1))
        return next(each for each in (text, *endings) if font.getlength(each) < TILE - 4)

    for place, sample in enumerate(samples):
        left, top = GAP + place % columns * width, GAP + place // columns * height
        real, is_copy = int(matches.indices[sample]), bool(matches.is_copy[sample])
        distance = f"distance {matches.distances[sample]:.2f}" + ", near copy" * is_copy
        halves = (
            (images[sample], f"{fitted(fakes.name(sample))}\n{distance}"),
            (reals([real])[0], f"{fitted(reals.name(real))}\ntraining image"),
        )
        for x, (image, caption) in zip((left, left + TILE), halves, strict=True):
            pixels = image.expand(3, -1, -1).permute(1, 2, 0).cpu().numpy()
            tile = ImageOps.pad(Image.fromarray(pixels), (TILE, TILE), Image.Resampling.LANCZOS, "white")
            sheet.paste(tile, (x, top))
            pen.text((x, top + TILE + 3), caption, "firebrick" if is_copy else "black", font)
    save_picture(path, np.asarray(sheet))
