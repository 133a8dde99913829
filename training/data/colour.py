"""From the colour space that a file names to sRGB."""

import io
import struct
from contextlib import suppress
from functools import cache, lru_cache

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFilter

# Cameras embed no profile for Adobe RGB. They set these two EXIF tags (JEITA's DCF 2.0, "option file").
UNCALIBRATED, ADOBE_RGB_INDEX = 0xFFFF, "R03"
ADOBE_GAMMA = 563 / 256
ADOBE_TO_SRGB = ((1.39836, -0.39836, 0), (0, 1, 0), (0, -0.04293, 1.04293))  # In linear light.
TABLE_SIDE = 65


def names_other_colours(image: Image.Image) -> bool:
    """Whether `to_srgb` changes this image. It need not be loaded."""
    profile = image.info.get("icc_profile")
    return _transform(profile, _colour_model(image)) is not None if profile else _is_camera_adobe_rgb(image)


def to_srgb(pixels: Image.Image, original: Image.Image) -> Image.Image:
    """`pixels` are 8-bit grey, RGB or CMYK, and `original` has the file's metadata."""
    if not names_other_colours(original):
        return pixels
    if profile := original.info.get("icc_profile"):
        transform = _transform(profile, pixels.mode)
        return transform.apply(pixels) if transform else pixels
    return pixels.filter(_adobe_rgb_table())


def _colour_model(image: Image.Image) -> str:
    if image.mode == "CMYK":
        return "CMYK"
    return "L" if image.mode[0] != "P" and Image.getmodebase(image.mode) == "L" else "RGB"


@lru_cache(32)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB itself, whose pixels must stay exact, and for a profile that viewers, too, pass over."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, TypeError):
        return None
    probe = Image.frombytes(mode, (1024, 1), np.random.default_rng(0).bytes(1024 * len(mode)))
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 2 else None


def _is_camera_adobe_rgb(image: Image.Image) -> bool:
    if image.format not in ("JPEG", "MPO") or image.mode != "RGB":
        return False
    with suppress(KeyError, SyntaxError, ValueError, struct.error):
        exif = image.getexif()
        uncalibrated = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.ColorSpace) == UNCALIBRATED
        return (
            uncalibrated
            and exif.get_ifd(ExifTags.IFD.Interop)[ExifTags.Interop.InteropIndex] == ADOBE_RGB_INDEX
        )
    return False


@cache
def _adobe_rgb_table() -> ImageFilter.Color3DLUT:
    steps = np.linspace(0, 1, TABLE_SIDE) ** ADOBE_GAMMA
    light = np.stack(np.meshgrid(steps, steps, steps, indexing="ij")[::-1], -1) @ np.transpose(ADOBE_TO_SRGB)
    light = light.clip(0, 1)
    encoded = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(TABLE_SIDE, encoded.astype(np.float32))
