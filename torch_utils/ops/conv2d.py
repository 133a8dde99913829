"""Convolution whose derivatives of every order are ordinary convolution kernels.

PyTorch's own second derivative swaps batch and channels and uses a whole feature map as the
kernel, which is slow on every device. But ⟨y, conv(x, w)⟩ is linear in each of x, w and y, so
its three partial derivatives are closed under differentiation, and one function serves for all.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

INPUT, WEIGHT, OUTPUT = range(3)
_unwanted: set[int] = set()  # Not local to a thread, since a GPU's backward pass has its own.


class Geometry(NamedTuple):
    input_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]
    stride: int
    padding: tuple[int, int]


def conv2d(x: Tensor, w: Tensor, stride: int = 1, padding: tuple[int, int] = (0, 0)) -> Tensor:
    return _Partial.apply(OUTPUT, Geometry(x.shape, w.shape, stride, padding), x, w)


def conv_transpose2d(y: Tensor, w: Tensor, stride: int) -> Tensor:
    """`w` is [in, out, k, k], as in PyTorch."""
    size = [(n - 1) * stride + k for n, k in zip(y.shape[2:], w.shape[2:], strict=True)]
    return _Partial.apply(INPUT, Geometry((y.shape[0], w.shape[1], *size), w.shape, stride, (0, 0)), w, y)


@contextmanager
def skipping_weights() -> Iterator[None]:
    """Around a gradient by the input alone. Autograd does not tell a function which gradients it will use."""
    _unwanted.add(WEIGHT)
    try:
        yield
    finally:
        _unwanted.clear()


def _partial(wanted: int, geometry: Geometry, first: Tensor, second: Tensor) -> Tensor:
    input_shape, weight_shape, stride, padding = geometry
    if wanted == OUTPUT:
        return F.conv2d(first, second, None, stride, padding)
    if wanted == INPUT:
        sizes = zip(input_shape[2:], weight_shape[2:], padding, strict=True)
        unread = [(n + 2 * pad - k) % stride for n, k, pad in sizes]
        return F.conv_transpose2d(second, first, None, stride, padding, unread)
    return conv2d_weight(first, weight_shape, second, stride, padding)


class _Partial(torch.autograd.Function):
    """The derivative of ⟨y, conv(x, w)⟩ by the `wanted` one of x, w, y, given the other two in order."""

    @staticmethod
    def forward(ctx: Any, wanted: int, geometry: Geometry, first: Tensor, second: Tensor) -> Tensor:
        ctx.wanted, ctx.geometry = wanted, geometry
        first_needs, second_needs = ctx.needs_input_grad[2:]
        ctx.save_for_backward(first if second_needs else None, second if first_needs else None)
        return _partial(wanted, geometry, first, second)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operands = list(ctx.saved_tensors)
        operands.insert(ctx.wanted, grad)
        given = [role for role in (INPUT, WEIGHT, OUTPUT) if role != ctx.wanted]
        grads = [
            _Partial.apply(role, ctx.geometry, *operands[:role], *operands[role + 1 :])
            if needed and role not in _unwanted
            else None
            for role, needed in zip(given, ctx.needs_input_grad[2:], strict=True)
        ]
        return None, None, *grads
