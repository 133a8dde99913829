"""Choose images to keep out of training, so that no photo is on both sides in two versions."""

from collections.abc import Callable
from functools import cache, lru_cache
from itertools import product

import numpy as np

from dnnlib import UserError
from training.data.parallel import parallel_map

RESOLUTION, SIDE = 64, 24  # At which images are read, and compared.
ZOOMS, SHIFTS = np.linspace(0.97, 0.7, 10), np.linspace(0, 1, 9)
BLUR = 1.5  # What is coarser than this is no detail.
SAME_PHOTO = (0.75, 0.97)  # The least and the greatest threshold on the correlation of fine detail.
PROBES = 32
MOST_VERSIONS = 4  # Of a typical photo, so that its neighbour of this rank is another photo.
ALL_PAIRS_UP_TO, LIKELIEST = 1000, 8


def choose(image: Callable[[int], np.ndarray], total: int, count: int) -> list[int]:
    """`count` of `total` images, whatever the seed. All versions of a photo are held out, or none is."""
    greys = list(parallel_map(lambda index: image(index).mean(0).astype(np.uint8), range(total)))
    details = np.concatenate([_details(grey, 1.0) for grey in greys])

    @lru_cache(ALL_PAIRS_UP_TO)
    def as_crops_of(index: int) -> np.ndarray:
        """How like some crop of this image each image is, mirrored or not."""
        views = product((greys[index], greys[index][:, ::-1]), (1.0, *ZOOMS))
        crops = np.concatenate([_details(*view) for view in views])
        parts = np.split(details, range(ALL_PAIRS_UP_TO, total, ALL_PAIRS_UP_TO))
        return np.concatenate([(part @ crops.T).max(1) for part in parts]).astype(np.float16)

    def likeness_to(index: int) -> np.ndarray:
        """Of each other image, with either of the two cropped."""
        likeness = as_crops_of(index).copy()
        for other in range(total) if total <= ALL_PAIRS_UP_TO else np.argsort(-likeness)[:LIKELIEST].tolist():
            likeness[other] = max(likeness[other], as_crops_of(other)[index])
        likeness[index] = 0
        return likeness

    # In a set such as digits, even different images are alike: go halfway from those to identity.
    probes = range(0, total, -(-total // PROBES))
    unrelated = np.quantile([np.sort(likeness_to(index))[-MOST_VERSIONS:][0] for index in probes], 0.1)
    threshold = np.clip((1 + unrelated) / 2, *SAME_PHOTO)

    held, passed = set[int](), set[int]()
    for first in np.random.RandomState(0).permutation(total).tolist():
        group, pending = {first}, [] if first in held | passed else [first]
        room = count - len(held) if pending else 0
        while pending and len(group) <= room and not group & passed:
            found = set(np.flatnonzero(likeness_to(pending.pop()) > threshold).tolist()) - group - held
            group |= found
            pending += sorted(found)
        if first not in held:
            (held if len(group) <= room and not group & passed else passed).update(group)
        if len(held) == count:
            return sorted(held)
    raise UserError(
        f"--holdout={count} cannot be met without splitting near-duplicates; {len(held)} could be"
    )


def _details(grey: np.ndarray, zoom: float) -> np.ndarray:
    """For each crop of this size, a unit vector that recolouring leaves much as it is."""
    sharp, blurred = (rows @ grey.astype(np.float32) @ rows.T for rows in _croppers(zoom))
    shifts = len(sharp) // SIDE
    detail = (sharp - blurred).reshape(shifts, SIDE, shifts, SIDE).swapaxes(1, 2).reshape(-1, SIDE**2)
    detail = np.sign(detail) * np.sqrt(np.abs(detail))  # Or the outline would decide alone.
    detail[np.abs(detail) < 0.1] = 0  # Rounding, where the picture is flat.
    return detail / np.linalg.norm(detail, axis=1, keepdims=True).clip(1e-6)


@cache
def _croppers(zoom: float) -> tuple[np.ndarray, np.ndarray]:
    """[shifts × SIDE, RESOLUTION]: what crops and shrinks one axis at each shift, sharp and blurred."""
    step = zoom * RESOLUTION / SIDE
    starts = (SHIFTS if zoom < 1 else np.zeros(1)) * (1 - zoom) * RESOLUTION
    centres = (starts[:, None] + step * (np.arange(SIDE) + 0.5)).reshape(-1, 1)
    offsets = (np.arange(RESOLUTION) + 0.5 - centres) / step
    sharp, blurred = (np.exp(-0.5 * (offsets / width) ** 2).astype(np.float32) for width in (0.45, BLUR))
    return sharp / sharp.sum(1, keepdims=True), blurred / blurred.sum(1, keepdims=True)
