"""The parts of Winograd's convolution F(4×4, 3×3) (Lavin and Gray, CVPR 2016), for float32 on a CPU.

A 4×4 tile of the output is Aᵀ[(G w Gᵀ) ⊙ (Bᵀ x B)]A for a 6×6 tile x of the input: 36 products per pair
of channels, not 144. Images are channels-last, and are taken in bands that stay in cache.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

TILE = 4
POINTS = (0, 1, -1, 2, -0.5)  # With infinity. They round less than the usual 0, ±1, ±2.
BAND_TILES = 256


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
