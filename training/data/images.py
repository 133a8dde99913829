"""From the bytes of an image file to upright 8-bit grey or RGB pixels."""

import io
import struct
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import IO

import pillow_heif
from PIL import ExifTags, Image

from training.data import colour, depth

MAX_PIXELS = 128_000_000
# Pillow's other plugins stay unused: one of them hands the file to Ghostscript.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF", "HEIF", "JPEG2000", "TGA")
MODE_OF_CHANNELS = {1: "L", 3: "RGB"}
BACKGROUND = "white"
DEEP = "scaled to 8 bits"
TURN_OF_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
QUARTER_TURNS = [TURN_OF_ORIENTATION[orientation] for orientation in (5, 6, 7, 8)]

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)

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
    return image.mode not in ("P", "PA") and Image.getmodebase(image.mode) == "L"


def upright_turn(image: Image.Image) -> Image.Transpose | None:
    # Not ImageOps.exif_transpose, which also rewrites the other tags and fails on some cameras' own.
    with suppress(SyntaxError, ValueError, struct.error):  # Viewers, too, pass over damaged EXIF data.
        return TURN_OF_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def decode(image: Image.Image, channels: int, value_range: depth.ValueRange = "full") -> Image.Image:
    """The first frame as a viewer shows it, in sRGB."""
    original = image
    if depth.is_deep(image):
        image = depth.to_8_bits(image, value_range)
    original.load()
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGBA" if alpha else "RGB").convert("L" if is_grey(image) else "RGB")
    image = colour.to_srgb(image, original)
    if alpha:
        image = image.convert("RGB")
        image.putalpha(alpha)
        image = Image.alpha_composite(Image.new("RGBA", image.size, BACKGROUND), image)
    if image.mode not in MODE_OF_CHANNELS.values():
        image = image.convert("RGB")
    if image.mode != MODE_OF_CHANNELS[channels]:
        image = image.convert(MODE_OF_CHANNELS[channels])
    turn = upright_turn(original)
    return image if turn is None else image.transpose(turn)


def conversions(image: Image.Image) -> list[str]:
    """What `decode` will do to an image that is not loaded yet, in words for the log."""
    applies = {
        DEEP: depth.is_deep(image),
        "with transparency put on white": image.has_transparency_data,
        "from a palette": image.mode in ("P", "PA"),
        "from CMYK": image.mode == "CMYK",
        "from another colour space to sRGB": colour.names_other_colours(image),
        # A phone's JPEG may hold a preview or a depth map, which no viewer shows.
        "cut to the first of several pages or frames": image.format != "MPO"
        and getattr(image, "is_animated", False),
    }
    return [conversion for conversion, applied in applies.items() if applied]


def describe_conversions(counts: Mapping[str, int]) -> list[str]:
    return ["Converted: " + ", ".join(f"{n:,} {what}" for what, n in counts.items())] if counts else []
