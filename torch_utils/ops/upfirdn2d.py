"""Upsample by inserting zeros, pad, apply an FIR filter and downsample, on each channel alone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_utils.ops.kernels import Kernel

Factor = int | Sequence[int]  # One number, or (x, y).
Padding = int | Sequence[int]  # One number, (x, y), or (left, right, top, bottom). Negative crops.

SEPARABLE_FROM_TAPS = 8


class Axis(NamedTuple):
    """What happens along one axis."""

    up: int = 1
    down: int = 1
    before: int = 0
    after: int = 0

    def output_size(self, size: int, taps: int) -> int:
        return (size * self.up + self.before + self.after - taps) // self.down + 1

    def adjoint(self, size: int, taps: int) -> "Axis":
        """The resampling that, with the filter reversed, is this one's transpose for an input of `size`."""
        before = taps - 1 - self.before
        after = (size - 1) * self.up + taps - self.output_size(size, taps) * self.down - before
        return Axis(self.down, self.up, before, after)


def setup_filter(
    f: Sequence[float] | Tensor,
    normalize: bool = True,
    flip_filter: bool = False,
    gain: float = 1,
    separable: bool | None = None,
) -> Tensor:
    """Taps as `upfirdn2d` takes them: a vector applied along both axes, or a matrix."""
    taps = torch.atleast_1d(torch.as_tensor(f, dtype=torch.float32))
    if taps.ndim == 1 and not (len(taps) >= SEPARABLE_FROM_TAPS if separable is None else separable):
        taps = torch.outer(taps, taps)
    if normalize:
        taps = taps / taps.sum()
    if flip_filter:
        taps = taps.flip(tuple(range(taps.ndim)))
    return taps * gain ** (taps.ndim / 2)


def parse_padding(padding: Padding) -> tuple[int, int, int, int]:
    sides = [padding] * 2 if isinstance(padding, int) else list(padding)
    left, right, top, bottom = sides if len(sides) == 4 else (sides[0], sides[0], sides[1], sides[1])
    return left, right, top, bottom


def centred_padding(f: Tensor, up: Factor, down: Factor, extra: Padding = 0) -> tuple[int, int, int, int]:
    """The padding that scales the size by exactly up / down and keeps the picture centred, plus `extra`."""
    sides: list[int] = []
    for taps, u, d in zip((f.shape[-1], f.shape[0]), _pair(up), _pair(down), strict=True):
        before = (taps + u - d) // 2
        sides += [before, taps - d - before]
    return parse_padding([side + more for side, more in zip(sides, parse_padding(extra), strict=True)])


def upfirdn2d(
    x: Tensor,
    f: Tensor | None,
    up: Factor = 1,
    down: Factor = 1,
    padding: Padding = 0,
    flip_filter: bool = False,
    gain: float = 1,
) -> Tensor:
    """Convolve [B, C, H, W] with `f`, or correlate if `flip_filter`. The filter gets no gradient."""
    (up_x, up_y), (down_x, down_y) = _pair(up), _pair(down)
    left, right, top, bottom = parse_padding(padding)
    rows, columns = Axis(up_y, down_y, top, bottom), Axis(up_x, down_x, left, right)
    f = x.new_ones(1, 1) if f is None else f
    kernel = f if flip_filter else f.flip(tuple(range(f.ndim)))
    if kernel.ndim == 2:
        return _Resample.apply(x, kernel * gain, rows, columns)
    x = _Resample.apply(x, kernel[None, :] * gain, Axis(), columns)
    return _Resample.apply(x, kernel[:, None], rows, Axis())


def upsample2d(
    x: Tensor, f: Tensor, up: Factor = 2, padding: Padding = 0, flip_filter: bool = False, gain: float = 1
) -> Tensor:
    up_x, up_y = _pair(up)
    return upfirdn2d(x, f, up, 1, centred_padding(f, up, 1, padding), flip_filter, gain * up_x * up_y)


def downsample2d(
    x: Tensor, f: Tensor, down: Factor = 2, padding: Padding = 0, flip_filter: bool = False, gain: float = 1
) -> Tensor:
    return upfirdn2d(x, f, 1, down, centred_padding(f, 1, down, padding), flip_filter, gain)


def _pair(factor: Factor) -> Sequence[int]:
    return (factor, factor) if isinstance(factor, int) else factor


class _Resample(torch.autograd.Function):
    """A linear map whose gradient is another of its kind. Autograd's own second derivative is very slow."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor, rows: Axis, columns: Axis) -> Tensor:
        ctx.save_for_backward(kernel)
        ctx.adjoint = rows.adjoint(x.shape[2], kernel.shape[0]), columns.adjoint(x.shape[3], kernel.shape[1])
        if fast := KERNEL.serving(x):
            size = [
                rows.output_size(x.shape[2], len(kernel)),
                columns.output_size(x.shape[3], kernel.shape[1]),
            ]
            return fast.correlate(x, kernel, rows[:3], columns[:3], size)
        return _correlate(x, kernel.to(x.dtype), rows, columns)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (kernel,) = ctx.saved_tensors
        return _Resample.apply(grad, kernel.flip(0, 1), *ctx.adjoint), None, None, None


def _correlate(x: Tensor, kernel: Tensor, rows: Axis, columns: Axis) -> Tensor:
    channels, axes = x.shape[1], (rows, columns)
    weight = kernel.expand(channels, 1, -1, -1)
    stride = (rows.down, columns.down)
    if rows.up == columns.up == 1:
        # The convolution pads both sides alike for free; only the rest costs a copy.
        shared = [max(min(axis.before, axis.after), 0) for axis in axes]
        x = _pad(x, [(a.before - pad, a.after - pad) for a, pad in zip(axes, shared, strict=True)])
        return F.conv2d(x, weight, None, stride, shared, groups=channels)
    # A transposed convolution never multiplies the inserted zeros. It yields every position
    # where the kernel touches a sample, which is a padding of (taps - 1, taps - up).
    missing = [(a.before - n + 1, a.after - n + a.up) for a, n in zip(axes, kernel.shape, strict=True)]
    shared = [max(-max(sides), 0) for sides in missing]
    x = F.conv_transpose2d(x, weight.flip(2, 3), None, (rows.up, columns.up), shared, groups=channels)
    x = _pad(
        x, [(before + crop, after + crop) for (before, after), crop in zip(missing, shared, strict=True)]
    )
    return x if stride == (1, 1) else x[:, :, :: rows.down, :: columns.down].clone()


def _pad(x: Tensor, sides: list[tuple[int, int]]) -> Tensor:
    amounts = (*sides[1], *sides[0])
    return F.pad(x, amounts) if any(amounts) else x


KERNEL = Kernel("upfirdn2d", lambda x: upsample2d(x, setup_filter([1, 3, 2, 1]).to(x.device)))
