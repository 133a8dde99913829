"""Faster routes for wide float32 convolutions on a CPU, chosen while a phase is traced.

Eager code keeps PyTorch's own kernels, and every run checks the one against the other.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_utils.ops import winograd

MIN_CHANNELS = 64  # Below these two, rearranging the data costs more than it saves.
MIN_PIXELS = 1024
BAND_PIXELS = 2048  # Enough for an efficient product, and few enough for the patches to stay in cache.


# An operator of its own, so that tracing does not unroll the loop.
@torch.library.custom_op("frugan::patch_weight_gradient", mutates_args=())
def patch_weight_gradient(x: Tensor, y: Tensor, size: int, stride: int, padding: int) -> Tensor:
    """The derivative of ⟨y, conv(x, w)⟩ by w, as each pixel of y times its patch of x, summed.

    With AVX2, oneDNN's own runs at between a fifth and a half of the rate of a matrix product.
    """
    result = _empty_weight(x, y, size).zero_()
    total = result.permute(0, 2, 3, 1).view(len(result), -1)
    x = F.pad(x, (padding,) * 4) if padding else x
    patches = x.unfold(2, size, stride).unfold(3, size, stride).permute(0, 2, 3, 4, 5, 1)
    rows = max(BAND_PIXELS // y.shape[3], 1)
    images = max(rows // y.shape[2], 1)
    for pair in zip(y.permute(0, 2, 3, 1).split(images), patches.split(images), strict=True):
        for pixels, band in zip(*(part.split(rows, 1) for part in pair), strict=True):
            total.addmm_(pixels.reshape(-1, len(total)).T, band.reshape(-1, total.shape[1]))
    return result


def _empty_weight(x: Tensor, y: Tensor, size: int, *_: int) -> Tensor:
    return x.new_empty(y.shape[1], size, size, x.shape[1]).permute(0, 3, 1, 2)


patch_weight_gradient.register_fake(_empty_weight)


def _is_wide(w: Tensor, dilation: list[int], groups: int) -> bool:
    plain = (w.device.type, w.dtype, w.ndim, {*dilation, groups}) == ("cpu", torch.float32, 4, {1})
    return plain and min(w.shape[:2]) >= MIN_CHANNELS


def _suits_winograd(x: Tensor, w: Tensor, stride: list[int], padding: list[int]) -> bool:
    return (
        (w.shape[2:], {*stride, *padding}) == ((3, 3), {1})
        and x.shape[2] % winograd.ROWS == 0
        and x.numel() // x.shape[1] >= MIN_PIXELS
    )


def _adjoint(w: Tensor) -> Tensor:
    return w.transpose(0, 1).flip(2, 3)


def _convolution(x: Tensor, w: Tensor, bias: Tensor | None, *layout: Any) -> Any:
    stride, padding, dilation, transposed, _, groups = layout
    if not (_is_wide(w, dilation, groups) and _suits_winograd(x, w, stride, padding)):
        return NotImplemented
    y = winograd.conv(x, _adjoint(w) if transposed else w)
    return y if bias is None else y + bias[:, None, None]


def _convolution_backward(y: Tensor, x: Tensor, w: Tensor, bias_shape: Any, *layout: Any) -> Any:
    stride, padding, dilation, transposed, _, groups, (for_x, for_w, for_bias) = layout
    if for_bias or not _is_wide(w, dilation, groups):
        return NotImplemented
    fine, coarse = (y, x) if transposed else (x, y)
    if _suits_winograd(x, w, stride, padding):
        x_gradient = winograd.conv(y, w if transposed else _adjoint(w)) if for_x else None
        return x_gradient, winograd.weight_gradient(fine, coarse) if for_w else None, None
    square = w.shape[2] == w.shape[3] and len(set(stride)) == len(set(padding)) == 1
    if not (for_w and square and torch.backends.cpu.get_cpu_capability() == "AVX2"):
        return NotImplemented
    backward = torch.ops.aten.convolution_backward
    x_gradient = backward(y, x, w, bias_shape, *layout[:-1], [True, False, False])[0] if for_x else None
    return x_gradient, patch_weight_gradient(fine, coarse, w.shape[2], stride[0], padding[0]), None


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.convolution.default: _convolution,
    torch.ops.aten.convolution_backward.default: _convolution_backward,
}
