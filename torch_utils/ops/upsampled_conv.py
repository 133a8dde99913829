"""Nearest-neighbour doubling followed by a 3×3 convolution, without forming the doubled image.

Done directly, each input pixel costs 36 products per pair of channels. Both ways here cost 9.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

# From this many input channels on, rearranging the weights costs more than storing nine small maps.
WIDE = 512


def upsampled_conv2d(x: Tensor, weight: Tensor) -> Tensor:
    """[B, in, H, W] and [out, in, 3, 3] give [B, out, 2H, 2W]. Fastest when both are channels-last."""
    return (mix_then_spread if x.shape[1] >= WIDE else spread_then_blur)(x, weight)


def spread_then_blur(x: Tensor, weight: Tensor) -> Tensor:
    """Doubling inserts zeros and sums 2×2 windows. Convolutions commute, so the sum can come last."""
    kernel = (4 * weight).flip(2, 3).transpose(0, 1).contiguous(memory_format=torch.channels_last)
    return F.avg_pool2d(F.conv_transpose2d(x, kernel, stride=2), 2, stride=1)


def mix_then_spread(x: Tensor, weight: Tensor) -> Tensor:
    """Each tap mixes channels at the low resolution, in one matrix product; the results are then summed."""
    taps = F.linear(x.permute(0, 2, 3, 1), weight.permute(0, 2, 3, 1).flatten(0, 2))
    y = taps.unflatten(3, (-1, 3, 3)).transpose(3, 5).contiguous()  # [B, H, W, tap column, tap row, out]
    for axis in (2, 1):
        before, centre, after = y.unbind(3)
        size, border = y.shape[axis], torch.zeros_like(centre.narrow(axis, 0, 1))
        even = torch.cat([border, before.narrow(axis, 0, size - 1)], axis) + centre + after
        odd = before + centre + torch.cat([after.narrow(axis, 1, size - 1), border], axis)
        y = torch.stack([even, odd], axis + 1).flatten(axis, axis + 1)
    return y.permute(0, 3, 1, 2)
