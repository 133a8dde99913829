"""A frozen depthwise convolution of stride 2, whose backward pass is fast in bfloat16 on a CPU.

There oneDNN's own takes three times as long as all the other layers of an EfficientNet together.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def halving_depthwise(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The kernel's side is odd, and the padding half of it."""
    if x.is_cpu and x.dtype == torch.bfloat16:
        return _Halving.apply(x, weight, bias)
    return _convolve(x, weight, bias, 2)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    return F.conv2d(x, weight, bias, stride, weight.shape[2] // 2, groups=len(weight))


class _Halving(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.shape = x.shape
        return _convolve(x, weight, bias, 2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        batch, channels, *sides = ctx.shape
        spread = gradient.new_zeros(batch, *sides, channels).permute(0, 3, 1, 2)
        spread[:, :, ::2, ::2] = gradient
        return _convolve(spread, ctx.saved_tensors[0].flip(2, 3), None, 1), None, None
