"""Images as 8-bit pictures, and PNG files of one or of a grid."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, PngImagePlugin
from torch import Tensor

from dnnlib import outputs

PNG_EFFORT = 1  # zlib's default of 6 takes several times as long on photographs, for a tenth fewer bytes.


def quantise(images: Tensor) -> Tensor:
    """From [-1, 1] to uint8."""
    return (images * 127.5 + 128).clamp(0, 255).to(torch.uint8)


def save_picture(path: Path, picture: np.ndarray, kind: outputs.Kind = "sheet", label: str = "") -> None:
    """uint8 [H, W, C] as a PNG, which is grey if C is 1."""
    image, chunks = (
        Image.fromarray(picture[:, :, 0] if picture.shape[2] == 1 else picture),
        PngImagePlugin.PngInfo(),
    )
    chunks.add_text("Software", str(outputs.Mark(kind, label)))
    with outputs.replacing(path, kind, label) as partial:
        image.save(partial, "PNG", compress_level=PNG_EFFORT, pnginfo=chunks)


def save_grid(path: Path, grid: np.ndarray, label: str = "") -> None:
    """uint8 [rows, H, columns, W, C]."""
    rows, height, columns, width, channels = grid.shape
    save_picture(path, grid.reshape(rows * height, columns * width, channels), "sheet", label)
