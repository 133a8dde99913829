"""Choose images to keep out of training, so that no photo is on both sides in two versions."""

from collections.abc import Callable
from itertools import product

import numpy as np
from PIL import Image, ImageFilter

from dnnlib import UserError
from training.data.parallel import parallel_map

RESOLUTION, STORED_SIDE, SIDE = 64, 48, 24  # At which images are read, kept and compared.
ZOOMS, SHIFTS = (0.94, 0.88, 0.82, 0.76, 0.7), (0, 0.25, 0.5, 0.75, 1)
SAME_PHOTO = (0.75, 0.97)  # The least and the greatest threshold on the correlation of fine detail.
PROBES = 32
LIKELIEST = 8
CHUNK = 4096


def choose(image: Callable[[int], np.ndarray], total: int, count: int) -> list[int]:
    """`count` of `total` images, whatever the seed. All versions of a photo are held out, or none is."""
    greys = list(parallel_map(lambda index: _grey(image(index)), range(total)))
    details = np.stack([_detail(grey, (0, 0, STORED_SIDE, STORED_SIDE)) for grey in greys])

    def likeness_to(index: int) -> np.ndarray:
        """Of each other image, with either of the two cropped or mirrored."""
        crops = _crops(greys[index])
        likeness = np.concatenate(
            [(part @ crops.T).max(1) for part in np.split(details, range(CHUNK, total, CHUNK))]
        )
        # A crop of another image cannot be searched for in all of them, so only in the likeliest.
        for other in np.argsort(-likeness)[:LIKELIEST]:
            likeness[other] = max(likeness[other], (_crops(greys[other]) @ details[index]).max())
        likeness[index] = 0
        return likeness

    # In a set such as digits, even different images are alike: go halfway from those to identity.
    unrelated = np.quantile([likeness_to(index).max() for index in range(0, total, -(-total // PROBES))], 0.1)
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


def _grey(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels.mean(0).astype(np.uint8)).resize(
        (STORED_SIDE, STORED_SIDE), Image.Resampling.BOX
    )


def _crops(grey: Image.Image) -> np.ndarray:
    boxes: list[tuple[float, ...]] = [(0, 0, STORED_SIDE, STORED_SIDE)]
    for zoom, across, down in product(ZOOMS, SHIFTS, SHIFTS):
        side = zoom * STORED_SIDE
        left, top = across * (STORED_SIDE - side), down * (STORED_SIDE - side)
        boxes.append((left, top, min(left + side, STORED_SIDE), min(top + side, STORED_SIDE)))
    crops = np.stack([_detail(grey, box) for box in boxes]).reshape(-1, SIDE, SIDE)
    return np.concatenate([crops, crops[:, :, ::-1]]).reshape(-1, SIDE**2)


def _detail(grey: Image.Image, box: tuple[float, ...]) -> np.ndarray:
    """A unit vector that recolouring leaves much as it is. The root keeps the outline from deciding alone."""
    small = grey.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box)  # type: ignore[arg-type]
    detail = (np.asarray(small, np.float32) - np.asarray(small.filter(ImageFilter.GaussianBlur(1.5)))).ravel()
    detail = np.sign(detail) * np.sqrt(np.abs(detail))
    return detail / max(float(np.linalg.norm(detail)), 1e-6)
