"""Convolutions whose weight gradient is a matrix product with image patches, where that is faster.

On AVX2 processors oneDNN computes the channels-last weight gradient of wide layers at between a fifth
and a half of the rate of its forward pass. Elsewhere these functions are PyTorch's own.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

MIN_CHANNELS = 64  # With fewer, copying the patches costs more than it saves.
BAND_PIXELS = 2048  # Enough for an efficient product, and few enough for the patches to stay in cache.


def convolve(x: Tensor, weight: Tensor, stride: int, padding: int, transposed: bool = False) -> Tensor:
    """`F.conv2d` or `F.conv_transpose2d`, without bias. Differentiable once."""
    slow = x.is_cpu and x.dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() == "AVX2"
    if slow and weight.requires_grad and min(weight.shape[:2]) >= MIN_CHANNELS:
        return PatchConvolution.apply(x, weight, stride, padding, transposed)
    return _convolve(x, weight, stride, padding, transposed)


def _convolve(x: Tensor, weight: Tensor, stride: int, padding: int, transposed: bool) -> Tensor:
    return (F.conv_transpose2d if transposed else F.conv2d)(x, weight, None, stride, padding)


class PatchConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int, padding: int, transposed: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = stride, padding, transposed
        return _convolve(x, weight, stride, padding, transposed)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (stride, padding, transposed) = ctx.saved_tensors, ctx.geometry
        x_grad = None
        if ctx.needs_input_grad[0] and transposed:
            x_grad = F.conv2d(grad, weight, None, stride, padding)
        elif ctx.needs_input_grad[0]:
            x_grad = torch.nn.grad.conv2d_input(x.shape, weight, grad, stride, padding)
        fine, coarse = (grad, x) if transposed else (x, grad)
        weight_grad = correlate(fine, coarse, weight.shape[2], stride, padding)
        return x_grad, weight_grad.permute(0, 3, 1, 2), None, None, None


# An operator of its own, so that tracing does not unroll the loop.
@torch.library.custom_op("frugan::correlate", mutates_args=())
def correlate(fine: Tensor, coarse: Tensor, size: int, stride: int, padding: int) -> Tensor:
    """The sum of each pixel of `coarse` times its patch of `fine`: [coarse C, size, size, fine C]."""
    fine, coarse = fine.permute(0, 2, 3, 1), coarse.permute(0, 2, 3, 1)
    if padding:
        fine = F.pad(fine, (0, 0, padding, padding, padding, padding))
    patches = fine.unfold(1, size, stride).unfold(2, size, stride).permute(0, 1, 2, 4, 5, 3)
    _, height, width, channels = coarse.shape
    images, rows = max(BAND_PIXELS // (height * width), 1), max(BAND_PIXELS // width, 1)
    total = fine.new_zeros(channels, size * size * fine.shape[3])
    for group, group_patches in zip(coarse.split(images), patches.split(images), strict=True):
        for band, band_patches in zip(group.split(rows, 1), group_patches.split(rows, 1), strict=True):
            total.addmm_(band.reshape(-1, channels).T, band_patches.reshape(-1, total.shape[1]))
    return total.view(channels, size, size, -1)


@correlate.register_fake
def _(fine: Tensor, coarse: Tensor, size: int, stride: int, padding: int) -> Tensor:
    return fine.new_empty(coarse.shape[1], size, size, fine.shape[1])
