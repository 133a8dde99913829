"""Bias, a piecewise linear activation, gain and clamp in one pass over memory, in any dense layout.

The output shows which piece each value lies on. So the gradient needs only the output, and is linear
in the incoming gradient, which makes it its own derivative.
"""

import math
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024


@triton.jit
def activate_kernel(
    source: tl.tensor,
    bias: tl.tensor,
    target: tl.tensor,
    count: int,
    bias_stride: int,
    bias_count: int,
    above: float,
    below: float,
    limit: float,
    HAS_BIAS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + index, index < count).to(tl.float32)
    if HAS_BIAS:
        x += tl.load(bias + index // bias_stride % bias_count).to(tl.float32)
    y = x * tl.where(x > 0, above, below)
    y = tl.where(y > limit, limit, tl.where(y < -limit, -limit, y))  # tl.clamp would hide a NaN.
    tl.store(target + index, y.to(target.dtype.element_ty), index < count)


@triton.jit
def slope_kernel(
    source: tl.tensor,
    output: tl.tensor,
    target: tl.tensor,
    count: int,
    above: float,
    below: float,
    limit: float,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    y = tl.load(output + index, index < count).to(tl.float32)
    scaled = tl.load(source + index, index < count).to(tl.float32) * tl.where(y > 0, above, below)
    tl.store(
        target + index, tl.where(tl.abs(y) >= limit, 0.0, scaled).to(target.dtype.element_ty), index < count
    )


def bias_act(
    x: Tensor, b: Tensor | None, dim: int, above: float, below: float, clamp: float | None
) -> Tensor:
    """`above` > 0 and `below` ≥ 0 are the slopes on either side of zero, gain included."""
    return _Activate.apply(x, b, dim, (float(above), float(below), _limit(clamp, x.dtype)))


@lru_cache
def _limit(clamp: float | None, dtype: torch.dtype) -> float:
    """As the output holds it, so that a clamped value equals it."""
    return math.inf if clamp is None else torch.tensor(clamp, dtype=dtype, device="cpu").item()


def _laid_out_as(x: Tensor, model: Tensor) -> Tensor:
    return x if x.stride() == model.stride() else torch.empty_like(model).copy_(x)


def _launch(kernel: Any, source: Tensor, second: Tensor, target: Tensor, *arguments: Any) -> Tensor:
    with torch.cuda.device_of(target):
        grid = (triton.cdiv(target.numel(), BLOCK),)
        kernel[grid](_laid_out_as(source, target), second, target, target.numel(), *arguments, BLOCK)
    return target


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, b: Tensor | None, dim: int, shape: tuple[float, ...]) -> Tensor:
        y = torch.empty_like(x)
        along = (1, 1) if b is None else (max(y.stride(dim), 1), len(b))
        _launch(activate_kernel, x, x if b is None else b.contiguous(), y, *along, *shape, b is not None)
        ctx.save_for_backward(y)
        ctx.dim, ctx.shape = dim, shape
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        for_x = _Slope.apply(grad, ctx.saved_tensors[0].detach(), ctx.shape)
        others = [axis for axis in range(grad.ndim) if axis != ctx.dim]
        return for_x, for_x.sum(others) if ctx.needs_input_grad[1] else None, None, None


class _Slope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grad: Tensor, y: Tensor, shape: tuple[float, ...]) -> Tensor:
        ctx.save_for_backward(y)
        ctx.shape = shape
        return _launch(slope_kernel, grad, y, torch.empty_like(y), *shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Slope.apply(grad, *ctx.saved_tensors, ctx.shape), None, None
