"""The matrices of Winograd's F(4×4, 3×3) (Lavin and Gray, CVPR 2016).

A 6×6 tile d correlated with a 3×3 kernel w is A [(G w Gᵀ) ⊙ (B d Bᵀ)] Aᵀ. This is Toom-Cook's
polynomial product (evaluate, multiply, interpolate), transposed.
"""

import numpy as np
import torch
from torch import Tensor

TILE = 4
SPAN = TILE + 2  # Of a tile's input, and of its products.
POINTS = (0, 1, -1, 0.5, -2)  # With infinity. They round less than the usual 0, ±1, ±2.


def _evaluation(coefficients: int) -> np.ndarray:
    return np.vstack([np.vander(POINTS, coefficients, increasing=True), np.eye(coefficients)[-1]])


A, B, G = _evaluation(TILE).T, np.linalg.inv(_evaluation(SPAN)).T, _evaluation(3)


def on_both_axes(matrix: np.ndarray) -> Tensor:
    """t → M t Mᵀ as one matrix for flattened tiles."""
    return torch.tensor(np.kron(matrix, matrix), dtype=torch.float32)
