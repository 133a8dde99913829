"""Bilinear sampling with derivatives of every order in the image, which torch 2.11 lacks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

BILINEAR = ZERO_PADDING = 0  # ATen's codes.


def grid_sample(image: Tensor, grid: Tensor) -> Tensor:
    """As `F.grid_sample` with its defaults. The grid gets no gradient."""
    return _Sample.apply(image, grid)


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, image: Tensor, grid: Tensor) -> Tensor:
        ctx.save_for_backward(grid)
        ctx.image_shape = image.shape
        return F.grid_sample(image, grid, align_corners=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Scatter.apply(grad, *ctx.saved_tensors, ctx.image_shape), None


class _Scatter(torch.autograd.Function):
    """The transpose of sampling."""

    @staticmethod
    def forward(ctx: Any, samples: Tensor, grid: Tensor, image_shape: torch.Size) -> Tensor:
        ctx.save_for_backward(grid)
        image = samples.new_zeros(image_shape)  # Only the grid's gradient would depend on its values.
        return torch.ops.aten.grid_sampler_2d_backward(
            samples, image, grid, BILINEAR, ZERO_PADDING, False, [True, False]
        )[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Sample.apply(grad, *ctx.saved_tensors), None, None
