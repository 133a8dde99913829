"""An affine warp without aliasing: upsample by 2, sample bilinearly, downsample by 2."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_utils.ops.grid_sample import grid_sample
from torch_utils.ops.upfirdn2d import downsample2d, upsample2d

# The low-pass filter of the Symlet 6 wavelet. It is orthogonal, so going up and down is the identity.
SYM6 = (
    *(0.0154041093270, 0.0034907120842, -0.1179901111482, -0.0483117425856),
    *(0.4910559419267, 0.7876411410302, 0.3379294217276, -0.0726375227865),
    *(-0.0210602925123, 0.0447249017707, 0.0017677118642, -0.0078007083250),
)
REACH = len(SYM6) // 4  # Of the filter, in original pixels.


def warp(images: Tensor, x_row: Tensor, y_row: Tensor, taps: Tensor) -> Tensor:
    """Output pixel (x, y) shows the input at (x_row · (x, y, 1), y_row · (x, y, 1)); rows are [B, 3].

    Coordinates are in pixels from the centre. The input is mirrored once on each side, and black
    beyond. A mirrored image is periodic, so one period at a fixed size serves every transform.
    """
    height, width = images.shape[2:]
    margins = [width // 2 + REACH] * 2 + [height // 2 + REACH] * 2
    period = upsample2d(F.pad(images, margins, mode="reflect"), taps, padding=-2 * REACH)  # [B, C, 4H, 4W]

    x = _fine_positions(width, images)[None, None, :]
    y = _fine_positions(height, images)[None, :, None]
    grid = []
    for row, size in ((x_row, width), (y_row, height)):
        per_x, per_y, offset = row[:, :, None, None].unbind(1)
        grid.append(_wrap(per_x * x + per_y * y + offset, size))
    fine = grid_sample(period, torch.stack(grid, dim=3))
    return downsample2d(fine, taps, padding=-2 * REACH, flip_filter=True)


def _fine_positions(size: int, like: Tensor) -> Tensor:
    """Where the output's half-pixel samples lie, with a margin for the filter."""
    half = size + 2 * REACH
    return torch.arange(1 - half, half + 1, dtype=like.dtype, device=like.device) / 2


def _wrap(position: Tensor, size: int) -> Tensor:
    """A position in pixels from the centre, as `grid_sample`'s coordinate in the upsampled period."""
    index = 2 * position + (2 * size - 1)  # The picture itself fills indices size … 3·size - 1.
    length = 4 * (size - 1)
    wrapped = index - length * torch.floor(index / length)
    mirrored_once = (2 * position - 0.5).abs() < 3 * size - 2
    return torch.where(mirrored_once, (wrapped + 0.5) / (2 * size) - 1, 2.0)
