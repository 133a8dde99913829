"""3×3 convolution in float32 on a CPU by minimal filtering (Lavin and Gray, CVPR 2016), down the columns.

Ten input rows d give eight output rows as A [(G w) ∗ (B d)]: ten 1×3 convolutions in place of
twenty-four. PyTorch's direct kernels already run at the processor's peak, so doing less arithmetic
is the only way to be faster. Tiling both axes would save more, and lose it again to memory traffic.
It pays only when compiled, where the transforms fuse with their neighbours.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

ROWS = 8  # The relative error is then 3e-6.
SPAN = ROWS + 2
POINTS = (0, 1, -1, 0.4, -0.4, 2.5, -2.5, 0.75, -4 / 3)  # Besides infinity. These round little.


def _evaluation(terms: int) -> np.ndarray:
    return np.vstack([np.vander(POINTS, terms, increasing=True), np.eye(terms)[-1]])


# Toom-Cook's polynomial product (evaluate, multiply, interpolate), transposed.
A, B, G = _evaluation(ROWS).T, np.linalg.inv(_evaluation(SPAN)).T, _evaluation(3)


def conv(x: Tensor, w: Tensor) -> Tensor:
    """As `F.conv2d(x, w, padding=1)`."""
    products = _convolve_rows(_transform(B, x, halo=True), _mix(G, w.permute(2, 0, 3, 1).unbind(), 0))
    rows = _mix(A, products.unflatten(0, (x.shape[0], -1)).unbind(3), 2)
    return rows.flatten(1, 2).permute(0, 3, 1, 2)


def weight_gradient(x: Tensor, y: Tensor) -> Tensor:
    """The derivative of ⟨y, conv(x, w)⟩ by w."""
    gradient = _correlate_rows(_transform(B, x, halo=True), _transform(A.T, y, halo=False))
    return _mix(G.T, gradient.unbind(), 1).permute(0, 3, 1, 2)


# Operators of their own: the compiler would give the axis of size 1 a stride of 0, for which PyTorch's
# grouped convolution returns wrong values.
@torch.library.custom_op("frugan::convolve_rows", mutates_args=())
def _convolve_rows(x: Tensor, weights: Tensor) -> Tensor:
    """[bands, W, SPAN, in] and [SPAN, out, 3, in] give [bands, W, SPAN, out]."""
    y = F.conv2d(_as_images(x), _as_images(weights.flatten(0, 1)), padding=(0, 1), groups=SPAN)
    return y.permute(0, 2, 3, 1).reshape(*x.shape[:3], -1).contiguous()


@torch.library.custom_op("frugan::correlate_rows", mutates_args=())
def _correlate_rows(x: Tensor, y: Tensor) -> Tensor:
    """The derivative of ⟨y, _convolve_rows(x, weights)⟩ by the weights."""
    shape = (SPAN * y.shape[3], x.shape[3], 1, 3)
    gradient = conv2d_weight(_as_images(x), shape, _as_images(y), padding=(0, 1), groups=SPAN)
    return gradient.permute(0, 2, 3, 1).reshape(SPAN, -1, 3, x.shape[3]).contiguous()


_convolve_rows.register_fake(lambda x, weights: x.new_empty(*x.shape[:3], weights.shape[1]))
_correlate_rows.register_fake(lambda x, y: x.new_empty(SPAN, y.shape[3], 3, x.shape[3]))


def _as_images(rows: Tensor) -> Tensor:
    """[n, W, ...] as channels-last images one pixel high. A band to an image keeps its groups in cache."""
    return rows.contiguous().view(len(rows), 1, rows.shape[1], -1).permute(0, 3, 1, 2)


def _transform(matrix: np.ndarray, x: Tensor, halo: bool) -> Tensor:
    """From [N, C, H, W] to [N·H / ROWS, W, SPAN, C]."""
    rows = list(x.permute(0, 2, 3, 1).unflatten(1, (-1, ROWS)).unbind(2))
    if halo:  # The row above each band and the row below; only these two need a check of the border.
        above, below = (
            F.pad(rows[end], (0, 0, 0, 0, *shift)) for end, shift in ((-1, (1, -1)), (0, (-1, 1)))
        )
        rows = [above, *rows, below]
    return _mix(matrix, rows, 3).flatten(0, 1)


def _mix(matrix: np.ndarray, parts: Sequence[Tensor], dim: int) -> Tensor:
    """`matrix @ parts` along a new axis `dim`, spelled as a sum so that it fuses with its neighbours."""
    columns = torch.tensor(matrix.T.tolist()).view(*matrix.T.shape, *[1] * (parts[0].ndim - dim))
    first, *rest = (column * part.unsqueeze(dim) for column, part in zip(columns, parts, strict=True))
    return sum(rest, first).contiguous()
