"""Convolution joined with filtered resampling, ordered so that the convolution does the least work."""

from torch import Tensor

from torch_utils.ops.conv2d import conv2d, conv_transpose2d
from torch_utils.ops.upfirdn2d import Padding, centred_padding, parse_padding, upfirdn2d


def conv2d_resample(
    x: Tensor,
    w: Tensor,
    f: Tensor | None = None,
    up: int = 1,
    down: int = 1,
    padding: Padding = 0,
    flip_weight: bool = True,
) -> Tensor:
    """Upsample, apply `w` [out, in, k, k], downsample. `f` is the low-pass filter of the resampling.

    `padding` counts pixels at the higher resolution. `flip_weight` means correlation, as in `F.conv2d`.
    """
    if up > 1 and down > 1:
        raise ValueError("resample up or down, not both")
    height, width = w.shape[2:]
    resamples = up > 1 or down > 1
    left, right, top, bottom = sides = (
        centred_padding(f, up, down, padding) if resamples and f is not None else parse_padding(padding)
    )
    if up > 1 and (height, width) != (1, 1):
        # The filter commutes with the convolution, so the convolution can skip the inserted zeros.
        x = conv_transpose2d(x, (w.flip(2, 3) if flip_weight else w).transpose(0, 1), up)
        rest = (left - width + 1, right - width + up, top - height + 1, bottom - height + up)
        return upfirdn2d(x, f, padding=rest, gain=up**2)
    w = w if flip_weight else w.flip(2, 3)
    if up > 1:
        return upfirdn2d(conv2d(x, w), f, up=up, padding=sides, gain=up**2)
    if down > 1 and (height, width) == (1, 1):
        return conv2d(upfirdn2d(x, f, down=down, padding=sides), w)
    if down > 1:
        return conv2d(upfirdn2d(x, f, padding=sides), w, stride=down)
    if left == right >= 0 and top == bottom >= 0:
        return conv2d(x, w, padding=(top, left))
    return conv2d(upfirdn2d(x, None, padding=sides), w)
