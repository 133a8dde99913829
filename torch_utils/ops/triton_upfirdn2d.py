"""The resampling of `upfirdn2d` as one Triton kernel, for either memory format."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024  # Outputs of one program.
MOST_CHANNELS = 64


# Sizes vary from layer to layer, and specialising on them would compile the kernel again and again.
@triton.jit(
    do_not_specialize=["in_h", "in_w", "out_h", "out_w", "top", "left", "pixel_blocks", "channel_blocks"]
)
def resample_kernel(
    source: tl.tensor,
    taps: tl.tensor,
    target: tl.tensor,
    source_strides: tl.tuple,
    target_strides: tl.tuple,
    channels: int,
    in_h: int,
    in_w: int,
    out_h: int,
    out_w: int,
    top: int,
    left: int,
    pixel_blocks: int,
    channel_blocks: int,
    TAPS_Y: tl.constexpr,
    TAPS_X: tl.constexpr,
    UP_Y: tl.constexpr,
    UP_X: tl.constexpr,
    DOWN_Y: tl.constexpr,
    DOWN_X: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Each program sums a block of [PIXELS, CHANNELS] outputs in float32."""
    program = tl.program_id(0)
    channel = (program % channel_blocks * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    pixel = (program // channel_blocks % pixel_blocks * PIXELS + tl.arange(0, PIXELS))[:, None]
    image = (program // (channel_blocks * pixel_blocks)).to(tl.int64)
    y, x = pixel // out_w, pixel % out_w
    wanted = (y < out_h) & (channel < channels)

    # Tap k of output y lies at y · DOWN - top + k among the samples and inserted zeros. Only every
    # UP-th meets a sample. Triton's % keeps the sign, hence the second one.
    origin_y, origin_x = y * DOWN_Y - top, x * DOWN_X - left
    first_y, first_x = (-origin_y % UP_Y + UP_Y) % UP_Y, (-origin_x % UP_X + UP_X) % UP_X
    first_row, first_column = (origin_y + first_y) // UP_Y, (origin_x + first_x) // UP_X

    plane = source + image * source_strides[0] + channel * source_strides[1]
    total = tl.full((PIXELS, CHANNELS), 0, tl.float32)
    for i in tl.static_range((TAPS_Y + UP_Y - 1) // UP_Y):
        for j in tl.static_range((TAPS_X + UP_X - 1) // UP_X):
            tap_y, tap_x, row, column = (
                first_y + i * UP_Y,
                first_x + j * UP_X,
                first_row + i,
                first_column + j,
            )
            exists = (tap_y < TAPS_Y) & (tap_x < TAPS_X)
            inside = exists & (row >= 0) & (row < in_h) & (column >= 0) & (column < in_w)
            place = row * source_strides[2] + column * source_strides[3]
            values = tl.load(plane + place, inside & wanted, other=0.0).to(tl.float32)
            total += values * tl.load(taps + tap_y * TAPS_X + tap_x, exists, other=0.0)

    place = channel * target_strides[1] + y * target_strides[2] + x * target_strides[3]
    tl.store(target + image * target_strides[0] + place, total.to(target.dtype.element_ty), wanted)


def correlate(
    x: Tensor, taps: Tensor, rows: tuple[int, ...], columns: tuple[int, ...], size: list[int]
) -> Tensor:
    """`rows` and `columns` are (up, down, padding before). The output has `size`, and the format of x."""
    return _correlate(x, taps.float(), [*rows, *columns], size, x.stride(1) == 1 and x.shape[1] > 1)


# An operator of its own, so that a traced phase holds one call to it.
@torch.library.custom_op("frugan::resample", mutates_args=())
def _correlate(x: Tensor, taps: Tensor, axes: list[int], size: list[int], channels_last: bool) -> Tensor:
    y = _empty_output(x, taps, axes, size, channels_last)
    (up_y, down_y, top, up_x, down_x, left), (images, channels, *in_size) = axes, x.shape
    block_channels = min(triton.next_power_of_2(channels), MOST_CHANNELS) if channels_last else 1
    block_pixels = BLOCK // block_channels
    blocks = triton.cdiv(size[0] * size[1], block_pixels), triton.cdiv(channels, block_channels)
    with torch.cuda.device_of(x):
        resample_kernel[(images * blocks[0] * blocks[1],)](
            *(x, taps.contiguous(), y, x.stride(), y.stride(), channels, *in_size, *size, top, left, *blocks),
            *(*taps.shape, up_y, up_x, down_y, down_x, block_pixels, block_channels),
        )
    return y


def _empty_output(x: Tensor, taps: Tensor, axes: list[int], size: list[int], channels_last: bool) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty((*x.shape[:2], *size), dtype=x.dtype, device=x.device, memory_format=layout)


_correlate.register_fake(_empty_output)
