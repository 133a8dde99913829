"""Images as 8-bit pictures, and PNG files of one or of a grid."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin
from torch import Tensor

from dnnlib import outputs

PNG_EFFORT = 1  # zlib's default of 6 takes several times as long on photographs, for a tenth fewer bytes.


def quantise(images: Tensor) -> Tensor:
    """From [-1, 1] to uint8."""
    return (images * 127.5 + 128).clamp(0, 255).to(torch.uint8)


def save_picture(
    path: Path,
    picture: np.ndarray,
    kind: outputs.Kind = "sheet",
    label: str = "",
    settings: Mapping[str, Any] | None = None,
) -> None:
    """uint8 [H, W, C] as a PNG, which is grey if C is 1. `settings` say how to draw it again."""
    image, chunks = (
        Image.fromarray(picture[:, :, 0] if picture.shape[2] == 1 else picture),
        PngImagePlugin.PngInfo(),
    )
    chunks.add_text("Software", str(outputs.Mark(kind, label)))
    if settings:
        chunks.add_text("Comment", json.dumps(settings))
    with outputs.replacing(path, kind, label) as partial:
        image.save(partial, "PNG", compress_level=PNG_EFFORT, pnginfo=chunks)


def save_grid(
    path: Path, grid: np.ndarray, label: str = "", settings: Mapping[str, Any] | None = None
) -> None:
    """uint8 [rows, H, columns, W, C]."""
    rows, height, columns, width, channels = grid.shape
    save_picture(path, grid.reshape(rows * height, columns * width, channels), "sheet", label, settings)


def captioned(picture: np.ndarray, text: str) -> np.ndarray:
    """A copy with `text` in its lower left corner."""
    image = Image.fromarray(picture.squeeze(2) if picture.shape[2] == 1 else picture).copy()
    font, pen = ImageFont.load_default(max(min(image.size) // 12, 9)), ImageDraw.Draw(image)
    pen.text((2, image.height - 1), text, "white", font, "ld", stroke_width=1, stroke_fill="black")
    return np.atleast_3d(np.asarray(image))
