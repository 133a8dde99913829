"""From the bytes of an image file to upright 8-bit grey or RGB pixels."""

import io
import struct
import warnings
from contextlib import suppress
from typing import IO

import numpy as np
from PIL import ExifTags, Image

MAX_PIXELS = 128_000_000
# Pillow's other plugins stay unused: one of them hands the file to Ghostscript.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000", "TGA")
MODE_OF_CHANNELS = {1: "L", 3: "RGB"}
BACKGROUND = "white"
TURN_OF_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# MAX_PIXELS takes the place of the first warning. The second is about metadata that we do not use.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")


def open_image(file: bytes | IO[bytes]) -> Image.Image:
    """Read the header only."""
    limit = f"past the limit of {MAX_PIXELS // 10**6} megapixels"
    try:
        image = Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=FORMATS)
    except Image.DecompressionBombError:
        raise ValueError(limit) from None
    except Image.UnidentifiedImageError:
        raise ValueError("not an image in a supported format") from None
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width}x{image.height} is {limit}")
    return image


def is_grey(image: Image.Image) -> bool:
    return image.mode != "P" and Image.getmodebase(image.mode) == "L"


def is_deep(image: Image.Image) -> bool:
    """More than 8 bits of grey. Pillow itself reduces 16-bit colour."""
    return image.mode.startswith(("I", "F"))


def upright_turn(image: Image.Image) -> Image.Transpose | None:
    # Not ImageOps.exif_transpose, which also rewrites the other tags and fails on some cameras' own.
    with suppress(SyntaxError, ValueError, struct.error):  # Viewers, too, pass over damaged EXIF data.
        return TURN_OF_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def decode(image: Image.Image, channels: int) -> Image.Image:
    """The first frame as a viewer shows it."""
    image.load()
    turn = upright_turn(image)
    if is_deep(image):
        image = _scale_to_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, BACKGROUND), image.convert("RGBA"))
    if image.mode not in MODE_OF_CHANNELS.values():
        image = image.convert("RGB")
    if image.mode != MODE_OF_CHANNELS[channels]:
        image = image.convert(MODE_OF_CHANNELS[channels])
    return image if turn is None else image.transpose(turn)


def _scale_to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip at 255."""
    values = np.asarray(image, dtype=np.float32)
    white = 1 if image.mode == "F" else 65535
    low, high = values.min(), values.max()
    if not 0 <= low <= high <= white:
        raise ValueError(f"values from {low:g} to {high:g} lie outside 0 to {white}")
    if image.mode == "I" and image.format == "TIFF" and 0 < high <= 255:
        raise ValueError(f"32-bit integers up to {high:g} leave open which value is white")
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
