"""All 16 bits of colour images. Pillow keeps the high byte, and told the other byte order, the low one."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, TiffImagePlugin

OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
INTERLEAVED = tuple(f"{bands};16{order}" for bands in ("RGB", "RGBA", "RGBX") for order in OTHER_ORDER)
GREY_WITH_ALPHA = "LA;16B"  # Which Pillow opens as RGBA.
SEPARATE_PLANES = 2  # A TIFF's planar configuration.
FEWEST_LEVELS = 64


def is_deep(image: Any) -> bool:
    """Call before the image is loaded."""
    if not getattr(image, "tile", None) or image.mode not in ("RGB", "RGBA"):
        return False
    return (
        _raw_mode(image.tile[0]) in (*INTERLEAVED, GREY_WITH_ALPHA) or is_planar(image) or _is_deep_ppm(image)
    )


def is_planar(image: Any) -> bool:
    tags = getattr(image, "tag_v2", {})
    planar = tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == SEPARATE_PLANES
    return planar and tags.get(TiffImagePlugin.BITSPERSAMPLE, [8])[0] == 16


def read(image: Any) -> np.ndarray:
    """float32 [H, W, 3], from 0 to 65,535."""
    first = image.tile[0]
    if _raw_mode(first) == GREY_WITH_ALPHA:  # Four bytes a pixel, like 8-bit RGBA.
        pixels = _decoded(image, lambda tile: _with_raw_mode(tile, "RGBA"))
        return (256 * pixels[..., :1] + pixels[..., 1:2]).repeat(3, 2)
    if is_planar(image) and first.codec_name != "raw":  # libtiff's planes give the high byte in any mode.
        if (high := _decoded(image, lambda tile: tile)).max() < FEWEST_LEVELS:
            raise ValueError("dark 16-bit colour in compressed planes cannot be read; save it interleaved")
        return 257 * high

    def byte(tile: Any, low: bool) -> Any:
        if _is_deep_ppm(image):
            tile = tile._replace(codec_name="raw", args="RGB;16B")
        elif is_planar(image):
            tile = _with_raw_mode(
                tile, f"{_raw_mode(tile)[0]};16{'B' if image.tag_v2.prefix == b'MM' else 'L'}"
            )
        mode = _raw_mode(tile)
        return _with_raw_mode(tile, mode[:-1] + OTHER_ORDER[mode[-1]]) if low else tile

    return 256 * _decoded(image, lambda tile: byte(tile, False)) + _decoded(
        image, lambda tile: byte(tile, True)
    )


def _is_deep_ppm(image: Any) -> bool:
    """Any other maximum is the file's own statement of white, which Pillow follows."""
    return image.tile[0].codec_name == "ppm" and image.tile[0].args[-1] == 65535


def _raw_mode(tile: Any) -> Any:
    return tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args


def _with_raw_mode(tile: Any, mode: str) -> Any:
    return tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)


def _decoded(image: Any, change: Callable[[Any], Any]) -> np.ndarray:
    twin = Image.open(image.fp, formats=[image.format])
    twin.tile = list(map(change, twin.tile))
    return np.asarray(twin, np.float32)[..., :3]
