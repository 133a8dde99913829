"""Convolution that hands wide float32 layers to `matmul_conv` on AVX2 processors.

There oneDNN has no Winograd kernels, and its channels-last weight gradient runs at between a fifth and
a half of the rate of its forward pass. Everywhere else this is PyTorch's own convolution.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from torch_utils.ops import matmul_conv

MIN_CHANNELS = 64  # With fewer, copying patches costs more than it saves.
MIN_WINOGRAD_SIDE = 32  # Below this, transforming the weights does.


def convolve(x: Tensor, weight: Tensor, stride: int, padding: int, transposed: bool = False) -> Tensor:
    """`F.conv2d` or `F.conv_transpose2d`, without bias. Differentiable once."""
    if (
        x.is_cpu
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
        ctx.tiled = (*weight.shape[2:], *ctx.geometry) == (3, 3, 1, 1, False) and all(
            side >= MIN_WINOGRAD_SIDE and side % matmul_conv.TILE == 0 for side in x.shape[2:]
        )
        return matmul_conv.winograd(x, weight) if ctx.tiled else _pytorch(x, weight, *ctx.geometry)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (stride, padding, transposed) = ctx.saved_tensors, ctx.geometry
        x_grad = weight_grad = None
        if ctx.needs_input_grad[0]:
            if ctx.tiled:
                x_grad = matmul_conv.winograd(grad, weight.flip(2, 3).transpose(0, 1))
            elif transposed:
                x_grad = F.conv2d(grad, weight, None, stride, padding)
            else:
                x_grad = torch.nn.grad.conv2d_input(x.shape, weight, grad, stride, padding)
        if ctx.needs_input_grad[1]:
            if ctx.tiled:
                weight_grad = matmul_conv.winograd_weight_grad(x, grad)
            else:
                fine, coarse = (grad, x) if transposed else (x, grad)
                weight_grad = matmul_conv.weight_grad(fine, coarse, weight.shape[2], stride, padding)
        return x_grad, weight_grad, None, None, None
