"""Convolution kernels made of matrix products, for channels-last float32 on a CPU.

Each works through the images in bands that stay in cache, and is an operator of its own so that
tracing does not unroll that loop.

The 3×3 kernels are Winograd's F(4×4, 3×3) (Lavin and Gray, CVPR 2016). A 4×4 tile of the output is
Aᵀ[(G w Gᵀ) ⊙ (Bᵀ x B)]A for a 6×6 tile x of the input: 36 products per pair of channels, not 144.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

TILE = 4
POINTS = (0, 1, -1, 2, -0.5)  # With infinity. They round less than the usual 0, ±1, ±2.
BAND_PATCHES, BAND_TILES = 2048, 256


@cache
def _transforms() -> tuple[Tensor, ...]:
    """Bᵀ [36, 36], G [36, 9] and A [36, 16], each acting on both axes of a flattened tile."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(POINTS, terms, increasing=True), np.eye(terms)[-1]])

    matrices = np.linalg.inv(evaluation(TILE + 2)).T, evaluation(3), evaluation(TILE)
    return tuple(torch.from_numpy(np.kron(matrix, matrix)).float() for matrix in matrices)


def _windows(x: Tensor, size: int, stride: int, padding: int = 0) -> Tensor:
    """[B, C, H, W] as [B, rows, columns, size, size, C]. Without padding it is a view."""
    x = x.permute(0, 2, 3, 1)
    if padding:
        x = F.pad(x, (0, 0, padding, padding, padding, padding))
    return x.unfold(1, size, stride).unfold(2, size, stride).permute(0, 1, 2, 4, 5, 3)


def _bands(first: Tensor, second: Tensor, count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching views of about `count` windows: several small images, or some rows of a large one."""
    batch, height, width = first.shape[:3]
    images, rows = max(count // (height * width), 1), max(count // width, 1)
    for image in range(0, batch, images):
        for row in range(0, height, rows):
            band = slice(image, image + images), slice(row, row + rows)
            yield first[band], second[band]


def _transformed(matrix: Tensor, tiles: Tensor) -> Tensor:
    """[36, tiles, C]"""
    flat = tiles.permute(3, 4, 0, 1, 2, 5).reshape(matrix.shape[1], -1)
    return (matrix @ flat).view(len(matrix), -1, tiles.shape[5])


@torch.library.custom_op("frugan::winograd", mutates_args=())
def winograd(x: Tensor, weight: Tensor) -> Tensor:
    """`F.conv2d(x, weight, padding=1)` for a 3×3 weight and sides that are multiples of `TILE`."""
    from_input, from_weight, from_output = _transforms()
    kernel = (from_weight @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(-1, x.shape[1], len(weight))
    y = _empty_output(x, weight)
    for source, target in _bands(_windows(x, TILE + 2, TILE, 1), _windows(y, TILE, TILE), BAND_TILES):
        tiles = from_output.T @ (_transformed(from_input, source) @ kernel).flatten(1)
        target.copy_(tiles.view(TILE, TILE, *target.shape[:3], -1).permute(2, 3, 4, 0, 1, 5))
    return y


@torch.library.custom_op("frugan::winograd_weight_grad", mutates_args=())
def winograd_weight_grad(x: Tensor, grad: Tensor) -> Tensor:
    """The gradient of `winograd` by its weight, given that by its output."""
    from_input, from_weight, from_output = _transforms()
    total = x.new_zeros(len(from_weight), grad.shape[1], x.shape[1])
    for source, target in _bands(_windows(x, TILE + 2, TILE, 1), _windows(grad, TILE, TILE), BAND_TILES):
        total.baddbmm_(_transformed(from_output, target).mT, _transformed(from_input, source))
    taps = (from_weight.T @ total.flatten(1)).view(3, 3, *total.shape[1:])
    return _empty_weight(x, grad).copy_(taps.permute(2, 3, 0, 1))


@torch.library.custom_op("frugan::weight_grad", mutates_args=())
def weight_grad(x: Tensor, grad: Tensor, size: int, stride: int, padding: int) -> Tensor:
    """The gradient of any convolution by its weight: each pixel of `grad` times its patch of x, summed."""
    result = _empty_weight(x, grad, size).zero_()
    total = result.permute(0, 2, 3, 1).view(len(result), -1)
    for patches, pixels in _bands(_windows(x, size, stride, padding), _windows(grad, 1, 1), BAND_PATCHES):
        total.addmm_(pixels.reshape(-1, len(total)).T, patches.reshape(-1, total.shape[1]))
    return result


def _empty_output(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], *x.shape[2:], weight.shape[0]).permute(0, 3, 1, 2)


def _empty_weight(x: Tensor, grad: Tensor, size: int = 3, *_: int) -> Tensor:
    return x.new_empty(grad.shape[1], size, size, x.shape[1]).permute(0, 3, 1, 2)


winograd.register_fake(_empty_output)
winograd_weight_grad.register_fake(_empty_weight)
weight_grad.register_fake(_empty_weight)
