"""Images of more than 8 bits, and the one linear scale that takes a whole set of them to 8."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image, TiffImagePlugin

from dnnlib import UserError
from training.data import deep_colour

#: The values of black and of white. "full" is each file's own: 0 to 65,535, or 0 to 1 for floats.
ValueRange = Sequence[float] | Literal["full"]

NO_DEEP_IMAGES = "--range would have no effect: no image here has more than 8 bits"
WHITE_IS_ZERO = 0  # A TIFF's photometric interpretation.
FLATTEST = 1 / 64  # The least share of the scale that the floats, or the integers, of a set may span.


class Levels(NamedTuple):
    low: float
    high: float
    white: float  # By the file's type.


def is_deep(image: Image.Image) -> bool:
    """Call before the image is loaded."""
    return image.mode.startswith(("I", "F")) or deep_colour.is_deep(image)


def levels_of(image: Image.Image) -> Levels:
    values = _values(image)
    return Levels(float(values.min()), float(values.max()), _white(image))


def range_of_set(levels: Iterable[Levels]) -> ValueRange:
    """The files' own range, or that of fewer bits, if the values span half of it. Else their extremes."""
    by_type: dict[float, tuple[float, float]] = {}
    for low, high, white in levels:
        least, most = by_type.get(white, (low, high))
        by_type[white] = min(low, least), max(high, most)
    if all(_spans_half(*ends, white) for white, ends in by_type.items()):
        return "full"
    low, high = min(ends[0] for ends in by_type.values()), max(ends[1] for ends in by_type.values())
    if low == high:
        return "full"
    if any(most - least < FLATTEST * (high - low) for least, most in by_type.values()):
        spans = " and ".join(f"from {least:g} to {most:g}" for least, most in by_type.values())
        raise UserError(
            f"the set's floats and integers, {spans}, fit no one scale; convert one kind, or give --range"
        )
    white = 2 ** max(int(np.ceil(high)).bit_length(), 1) - 1
    return [0, white] if _spans_half(low, high, white) else [low, high]


def describe_range(value_range: ValueRange) -> str:
    ends = "0 to 65,535, or 0 to 1 for floats"
    if not isinstance(value_range, str):
        ends = f"{value_range[0]:g} to {value_range[1]:g}"
    return f"In images of more than 8 bits, black to white is {ends}; --range=LOW,HIGH sets that"


def to_8_bits(image: Image.Image, value_range: ValueRange) -> Image.Image:
    """Values outside the range are clipped. Pillow's own conversion would clip at 255."""
    if value_range == "full" and deep_colour.is_deep(image) and not deep_colour.is_planar(image):
        return image  # Pillow's own 8 bits, as in NVIDIA's tool.
    black, white = (0, _white(image)) if isinstance(value_range, str) else value_range
    pixels = np.rint((_values(image) - black) * (255 / (white - black))).clip(0, 255).astype(np.uint8)
    if getattr(image, "tag_v2", {}).get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == WHITE_IS_ZERO:
        pixels = 255 - pixels  # Pillow does this only up to 8 bits.
    result = Image.fromarray(pixels)
    if image.mode == "RGBA":
        result.putalpha(image.getchannel("A"))
    return result


def _spans_half(low: float, high: float, white: float) -> bool:
    return low >= 0 and high <= white and high - low >= white / 2


def _white(image: Image.Image) -> float:
    return 1 if image.mode == "F" else 65535


def _values(image: Image.Image) -> np.ndarray:
    """[H, W] or [H, W, 3]."""
    if deep_colour.is_deep(image):
        return deep_colour.read(image)
    values = np.asarray(image, np.float32 if image.mode.startswith("I;16") else np.float64)
    if not np.isfinite(values).all():
        raise ValueError("some of its values are not finite")
    return values
