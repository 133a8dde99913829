"""StyleGAN2's synthesis network, prepared for drawing many pictures in float32 on a CPU.

Weights that never change can be moved into Winograd's domain once, and without autograd a layer can
finish each band of its output in place, while that band is still in cache.
"""

import copy
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from typing import Any, TypeGuard

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_utils.ops.bias_act import activation_funcs
from torch_utils.ops.conv2d_resample import conv2d_resample
from torch_utils.ops.toom_cook import minimal_filtering
from training.networks.stylegan2 import EPSILON, SynthesisLayer, SynthesisNetwork

TILE = 4
SPAN = TILE + 2  # Of a tile's input, and of its products.
# Each acts on both axes of a flattened tile.
TO_OUTPUT, FROM_INPUT, FROM_WEIGHT = (torch.tensor(np.kron(m, m)).float() for m in minimal_filtering(TILE))
LEAKY_RELU = activation_funcs["lrelu"]
MAX_KERNEL_ENTRIES = 2**19  # in × out × up²; Winograd's domain holds 36 floats for each.
BAND_TILES = 256
MAX_WORKERS = 8  # Beyond this they would queue for Python's lock.
BLOCK_VALUES = 2**21  # A batch is split when a block's output would be larger.


class PreparedSynthesis:
    """Computes `synthesis(ws, noise_mode=...)`, to float32's rounding. The original is left as it was."""

    def __init__(self, synthesis: SynthesisNetwork) -> None:
        self.blocks: list[Any] = []
        for original in synthesis.children():
            block = copy.copy(original)
            block._modules = {
                name: PreparedLayer(layer) if _suits(layer) else layer
                for name, layer in original.named_children()
            }
            self.blocks.append(block)

    def __call__(self, ws: Tensor, noise_mode: str) -> Tensor:
        """Threads take whole pictures: the operations on one band are too short to share well."""
        threads = torch.get_num_threads()
        parts = ws.tensor_split(min(threads, len(ws), MAX_WORKERS))
        draw = partial(self._from_block, 0, None, None, noise_mode=noise_mode)
        try:
            with ThreadPoolExecutor(
                len(parts), "draw", torch.set_num_threads, (threads // len(parts),)
            ) as pool:
                return torch.cat(list(pool.map(draw, parts))).contiguous()
        finally:
            torch.set_num_threads(threads)

    @torch.no_grad()
    def _from_block(self, index: int, x: Any, img: Any, ws: Tensor, noise_mode: str) -> Tensor:
        """Coarse blocks take many pictures at once, for their weights' sake; fine ones few, for the cache."""
        if index == len(self.blocks):
            return img
        block = self.blocks[index]
        size = max(BLOCK_VALUES // (len(block.conv1.bias) * block.resolution**2), 1)
        results = []
        for start in range(0, len(ws), size):
            part = slice(start, start + size)
            features, rgb = block(*(t if t is None else t[part] for t in (x, img, ws)), noise_mode=noise_mode)
            results.append(self._from_block(index + 1, features, rgb, ws[part, block.num_conv :], noise_mode))
        return torch.cat(results)


def _suits(layer: nn.Module) -> TypeGuard[SynthesisLayer]:
    return (
        isinstance(layer, SynthesisLayer)
        and layer.activation == "lrelu"
        and layer.weight.shape[2:] == (3, 3)
        and layer.resample_filter.shape == (4, 4)
        and layer.weight[:, :, 0, 0].numel() * layer.up**2 <= MAX_KERNEL_ENTRIES
    )


class PreparedLayer(nn.Module):
    """A `SynthesisLayer`. Doubling, convolution and filter together are one 3×3 convolution at the low
    resolution, with an output channel for each of the 2×2 pixels that an input pixel becomes."""

    def __init__(self, layer: SynthesisLayer) -> None:
        super().__init__()
        self.layer, self.bias = layer, layer.bias
        up, weight = layer.up, layer.weight.detach()
        self.squared_weight = weight.square().sum((2, 3))
        # What each tap makes of one pixel, read backwards, is its share of that convolution.
        pixel, taps = F.pad(torch.ones(1, 1, 1, 1), (1, 1, 1, 1)), torch.eye(9).view(9, 1, 3, 3)
        response = conv2d_resample(pixel, taps, layer.resample_filter, up, 1, 1, flip_weight=up == 1)
        shares = response.reshape(9, 3, up, 3, up).flip(1, 3).permute(2, 4, 1, 3, 0).reshape(up**2, 9, 9)
        by_tap = weight.permute(2, 3, 1, 0).reshape(9, -1)
        kernel = ((FROM_WEIGHT @ shares).flatten(0, 1) @ by_tap).view(up**2, SPAN**2, weight.shape[1], -1)
        self.kernel = kernel.permute(1, 2, 0, 3).flatten(2)  # [36, in, up²·out]

    def forward(self, x: Tensor, w: Tensor, noise_mode: str, gain: float = 1) -> Tensor:
        layer, up = self.layer, self.layer.up
        batch, channels, side, _ = x.shape
        styles = layer.affine(w)
        padded = x.new_empty(batch, side + 2, side + 2, channels).permute(0, 3, 1, 2)
        padded[:, :, :: side + 1] = padded[:, :, :, :: side + 1] = 0
        torch.mul(x, styles[:, :, None, None], out=padded[:, :, 1:-1, 1:-1])
        y = x.new_empty(batch, side * up, side * up, len(layer.bias)).permute(0, 3, 1, 2)

        # The leaky ReLU commutes with its gain, which therefore costs no pass of its own.
        scale = LEAKY_RELU.def_gain * gain
        demodulation = torch.rsqrt(F.linear(styles.square(), self.squared_weight) + EPSILON) * scale
        bias = layer.bias * scale
        noisy = layer.use_noise and noise_mode != "none"
        noise = layer._noise(x, noise_mode) * (layer.noise_strength * scale) if noisy else x.new_zeros(())
        sources = padded.unfold(2, SPAN, TILE).unfold(3, SPAN, TILE).permute(4, 5, 0, 2, 3, 1)
        tiled = [_tiles(t.expand(y.shape), up) for t in (y, demodulation[:, :, None, None], noise)]
        for images, rows in _bands(batch, side // TILE):
            target, factor, grain = (t[images, rows] for t in tiled)
            inputs = FROM_INPUT @ sources[:, :, images, rows].reshape(SPAN**2, -1)
            outputs = TO_OUTPUT @ (inputs.view(SPAN**2, -1, channels) @ self.kernel).flatten(1)
            outputs = outputs.view(TILE, TILE, len(target), -1, side // TILE, up, up, len(bias))
            torch.addcmul(bias, outputs.permute(2, 3, 0, 5, 4, 1, 6, 7), factor, out=target)
            if noisy:
                target += grain
            F.leaky_relu_(target, LEAKY_RELU.def_alpha)
            if layer.conv_clamp is not None:
                target.clamp_(-layer.conv_clamp * gain, layer.conv_clamp * gain)
        return y


def _tiles(maps: Tensor, up: int) -> Tensor:
    """[B, C, H, W] viewed as [B, tile rows, TILE, up, tile columns, TILE, up, C]."""
    return maps.permute(0, 2, 3, 1).unflatten(2, (-1, TILE, up)).unflatten(1, (-1, TILE, up))


def _bands(batch: int, tiles_per_side: int) -> Iterator[tuple[slice, slice]]:
    """About `BAND_TILES` tiles at a time: several small images, or some tile rows of a large one."""
    rows = max(BAND_TILES // tiles_per_side, 1)
    images = max(rows // tiles_per_side, 1)
    for image, row in product(range(0, batch, images), range(0, tiles_per_side, rows)):
        yield slice(image, image + images), slice(row, row + rows)
