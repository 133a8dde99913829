"""Convolution whose weight gradient is a matrix product, for wide float32 layers on AVX2 processors.

There oneDNN's channels-last weight gradient runs at between a fifth and a half of the rate of its
forward pass. Everywhere else this is PyTorch's own convolution.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.grad import conv2d_input

from torch_utils.ops.matmul_conv import _bands, _windows

MIN_CHANNELS = 64  # With fewer, copying patches costs more than it saves.
BAND_PIXELS = 2048  # Enough for an efficient product, and few enough for the patches to stay in cache.


def convolve(x: Tensor, weight: Tensor, stride: int, padding: int, transposed: bool = False) -> Tensor:
    """`F.conv2d` or `F.conv_transpose2d`, without bias. Differentiable once."""
    if (
        weight.requires_grad
        and x.is_cpu
        and x.dtype == torch.float32
        and min(weight.shape[:2]) >= MIN_CHANNELS
        and torch.backends.cpu.get_cpu_capability() == "AVX2"
        and not torch.compiler.is_exporting()
    ):
        return WideConvolution.apply(x, weight, stride, padding, transposed)
    return _pytorch(x, weight, stride, padding, transposed)


def _pytorch(x: Tensor, weight: Tensor, stride: int, padding: int, transposed: bool) -> Tensor:
    return (F.conv_transpose2d if transposed else F.conv2d)(x, weight, None, stride, padding)


class WideConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int, padding: int, transposed: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = stride, padding, transposed
        return _pytorch(x, weight, stride, padding, transposed)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (stride, padding, transposed) = ctx.saved_tensors, ctx.geometry
        x_grad = None
        if ctx.needs_input_grad[0] and transposed:
            x_grad = F.conv2d(grad, weight, None, stride, padding)
        elif ctx.needs_input_grad[0]:
            x_grad = conv2d_input(x.shape, weight, grad, stride, padding)
        fine, coarse = (grad, x) if transposed else (x, grad)
        return x_grad, weight_grad(fine, coarse, weight.shape[2], stride, padding), None, None, None


# An operator of its own, so that tracing does not unroll the loop.
@torch.library.custom_op("frugan::weight_grad", mutates_args=())
def weight_grad(x: Tensor, grad: Tensor, size: int, stride: int, padding: int) -> Tensor:
    """A convolution's gradient by its weight: each pixel of `grad` times its patch of x, summed."""
    result = _empty_weight(x, grad, size).zero_()
    total = result.permute(0, 2, 3, 1).view(len(result), -1)
    for patches, pixels in _bands(_windows(x, size, stride, padding), _windows(grad, 1, 1), BAND_PIXELS):
        total.addmm_(pixels.reshape(-1, len(total)).T, patches.reshape(-1, total.shape[1]))
    return result


@weight_grad.register_fake
def _empty_weight(x: Tensor, grad: Tensor, size: int, *_: int) -> Tensor:
    return x.new_empty(grad.shape[1], size, size, x.shape[1]).permute(0, 3, 1, 2)
