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

from torch_utils.ops.toom_cook import minimal_filtering

ROWS = 8  # The relative error is then 3e-6.
SPAN = ROWS + 2
A, B, G = minimal_filtering(ROWS)


def conv(x: Tensor, w: Tensor) -> Tensor:
    """As `F.conv2d(x, w, padding=1)`."""
    products = _convolve_rows(_transform(B, x, padding=1), _mix(G, w.permute(2, 0, 3, 1).unbind(), 0))
    rows = _mix(A, products.permute(0, 2, 3, 1).unflatten(3, (SPAN, -1)).unbind(3), 2)
    return rows.flatten(1, 2).permute(0, 3, 1, 2)


def weight_gradient(x: Tensor, y: Tensor) -> Tensor:
    """The derivative of ⟨y, conv(x, w)⟩ by w."""
    shape = (SPAN * y.shape[1], x.shape[1], 1, 3)
    gradient = torch.nn.grad.conv2d_weight(
        _transform(B, x, padding=1), shape, _transform(A.T, y, padding=0), padding=(0, 1), groups=SPAN
    )
    return _mix(G.T, gradient[:, :, 0].unflatten(0, (SPAN, -1)).unbind(), 2)


# An operator of its own: the compiler would give the kernel's axis of size 1 a stride of 0, for which
# PyTorch's grouped convolution returns wrong values.
@torch.library.custom_op("frugan::convolve_rows", mutates_args=())
def _convolve_rows(x: Tensor, weights: Tensor) -> Tensor:
    """`weights` is [SPAN, out, 3, in]."""
    kernel = weights.contiguous().view(-1, 1, 3, weights.shape[3]).permute(0, 3, 1, 2)
    return F.conv2d(x, kernel, padding=(0, 1), groups=SPAN).contiguous(memory_format=torch.channels_last)


@_convolve_rows.register_fake
def _(x: Tensor, weights: Tensor) -> Tensor:
    shape = (x.shape[0], SPAN * weights.shape[1], *x.shape[2:])
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)


def _transform(matrix: np.ndarray, x: Tensor, padding: int) -> Tensor:
    """From [N, C, H, W] to [N, SPAN·C, H / ROWS, W], channels-last."""
    padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 0, 0, padding, padding))
    rows = [padded[:, first::ROWS][:, : x.shape[2] // ROWS] for first in range(matrix.shape[1])]
    return _mix(matrix, rows, 3).flatten(3).permute(0, 3, 1, 2)


def _mix(matrix: np.ndarray, parts: Sequence[Tensor], dim: int) -> Tensor:
    """`matrix @ parts` along a new axis `dim`, spelled as a sum so that it fuses with its neighbours."""
    columns = torch.tensor(matrix.T.tolist()).view(*matrix.T.shape, *[1] * (parts[0].ndim - dim))
    first, *rest = (column * part.unsqueeze(dim) for column, part in zip(columns, parts, strict=True))
    return sum(rest, first).contiguous()
