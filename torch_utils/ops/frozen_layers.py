"""Two layers of a frozen network, with cheaper backward passes than PyTorch's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def halving_depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """A depthwise convolution of stride 2.

    In bfloat16 on a CPU, oneDNN's gradient takes three times as long as all an EfficientNet's other layers.
    """
    if x.is_cpu and x.dtype == torch.bfloat16:
        return _Halving.apply(x, weight, bias, padding)
    return F.conv2d(x, weight, bias, 2, padding, groups=len(weight))


def relu6_(x: Tensor) -> Tensor:
    """In place. PyTorch's would keep a copy of its input."""
    return _Clamp.apply(x)


class _Halving(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.shape, ctx.padding = x.shape, padding
        return F.conv2d(x, weight, bias, 2, padding, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        """That of a convolution of stride 1, of whose outputs only every second one was used."""
        (weight,), (batch, channels, *sides) = ctx.saved_tensors, ctx.shape
        reach = weight.shape[2] - 1
        spread = gradient.new_zeros(batch, *(side + 2 * ctx.padding - reach for side in sides), channels)
        spread = spread.permute(0, 3, 1, 2)
        spread[:, :, ::2, ::2] = gradient
        return (
            F.conv2d(spread, weight.flip(2, 3), None, 1, reach - ctx.padding, groups=channels),
            None,
            None,
            None,
        )


class _Clamp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.mark_dirty(x.clamp_(0, 6))
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.hardtanh_backward(gradient, ctx.saved_tensors[0], 0, 6)
