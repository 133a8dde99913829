"""The discriminator of `--cfg=quick`: a small head on each of three frozen feature maps."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnnlib.sizes import Size, size_of
from torch_utils.ops.warping import resized, resizer
from training.networks import spectral
from training.networks.quick_features import Features
from training.networks.quick_generator import LEAK, LabelScale, require_resolution

TAPS, REDUCTIONS = (1, 2, 4), (4, 8, 16)
SMALLEST_INPUT = 128
CELLS = 8  # Along the side of a square. Every map divides into the same cells.
WHOLE_WEIGHT = 8  # The logit of the whole picture counts as this many of the 16 of its parts.


class Head(nn.Module):
    """`mean` and `gain` standardise its map over the training set."""

    mean: Tensor
    gain: Tensor

    def __init__(self, channels: int, size: Size, width: int, c_dim: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("gain", torch.ones(channels, 1, 1))
        self.shape = (channels, *size.shape)
        strides = [2] * (min(size).bit_length() - 3) + [1]  # Down to 4×4, for a square.
        self.layers = nn.ModuleList(
            spectral.Conv(width if index else channels, width, 3, stride, 1)
            for index, stride in enumerate(strides)
        )
        self.scales = nn.Parameter(torch.ones(len(strides), width))
        self.biases = nn.Parameter(torch.zeros(len(strides), width))
        self.position = nn.Parameter(torch.zeros(*((side + 1) // 2 for side in size.shape), width))
        self.local, self.whole = spectral.Conv(width, 1, 1, 1, 0), spectral.Conv(width, 1 + c_dim, 4, 1, 0)

    def standardised(self, x: Tensor) -> Tensor:
        return torch.addcmul((-self.mean * self.gain).to(x.dtype), x, self.gain.to(x.dtype))

    def trunk(self, x: Tensor) -> Tensor:
        for index, (layer, scale, bias) in enumerate(zip(self.layers, self.scales, self.biases, strict=True)):
            x = layer(x) if index else layer(x) + self.position.to(x.dtype).permute(2, 0, 1)
            x = F.leaky_relu(F.batch_norm(x, None, None, scale, bias, training=True), LEAK)
        return x

    def of_the_whole(self, x: Tensor) -> Tensor:
        """From the trunk's map: a logit, and then the evidence for each value of the label."""
        return self.whole(x).float().mean((2, 3))

    def forward(self, x: Tensor, c: Tensor | None) -> Tensor:
        whole = self.of_the_whole(x := self.trunk(x))
        if c is not None:  # Projection (Miyato and Koyama, ICLR 2018).
            whole = whole[:, :1] + (whole[:, 1:] * c).sum(1, keepdim=True)
        return torch.cat([self.local(x).flatten(1).float(), whole.expand(-1, WHOLE_WEIGHT)], 1)


class Discriminator(nn.Module):
    """Gives 72 logits for a square. It normalises by the batch that it is given, also in evaluation mode."""

    to_rows: Tensor
    to_columns: Tensor

    def __init__(
        self,
        c_dim: int,
        img_resolution: int,
        img_channels: int,
        features: str,
        channel_max: int = 256,
        img_size: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        require_resolution(img_resolution)
        self.init_kwargs = {
            "c_dim": c_dim,
            "img_resolution": img_resolution,
            "img_channels": img_channels,
            "features": features,
            "channel_max": channel_max,
        } | ({"img_size": img_size} if img_size else {})
        self.c_dim, self.img_resolution, self.img_channels = c_dim, img_resolution, img_channels
        self.compute_dtype = torch.float32
        self.img_size = img_size
        cells = Size(*(round(CELLS * side / img_resolution) for side in size_of(self)))
        seen = Size(*(count * max(img_resolution, SMALLEST_INPUT) // CELLS for count in cells))
        self.cells, self._resizes = cells.shape, seen != size_of(self)
        for name, old, new in zip(("columns", "rows"), size_of(self), seen, strict=True):
            self.register_buffer(f"to_{name}", resizer(old, new), persistent=False)
        self.features, self.scaled = Features(features), LabelScale(c_dim)
        self.heads: Any = nn.ModuleList(
            Head(
                self.features.widths[tap],
                Size(*(side // reduction for side in seen)),
                min(channel_max, 64),
                c_dim,
            )
            for tap, reduction in zip(TAPS, REDUCTIONS, strict=True)
        )

    def raw_maps(self, img: Tensor) -> list[Tensor]:
        img = resized(img, self.to_rows, self.to_columns) if self._resizes else img
        return self.features(img, TAPS, self.compute_dtype)

    def maps(self, img: Tensor) -> list[Tensor]:
        return [head.standardised(x) for head, x in zip(self.heads, self.raw_maps(img), strict=True)]

    def judge(
        self, maps: Sequence[Tensor], c: Tensor | None, feature_pipe: Callable[[Tensor], Tensor] | None
    ) -> Tensor:
        maps = maps if feature_pipe is None else [feature_pipe(x) for x in maps]
        c = self.scaled(c) if self.c_dim else None
        return torch.cat([head(x, c) for head, x in zip(self.heads, maps, strict=True)], 1)

    def preference(self, maps: Sequence[Tensor], c: Tensor, other: Tensor) -> Tensor:
        """[n]: by how much each picture suits its label `c` better than the `other` one."""
        parts = [head.of_the_whole(head.trunk(x))[:, 1:] for head, x in zip(self.heads, maps, strict=True)]
        return (torch.stack(parts).mean(0) * (self.scaled(c) - self.scaled(other))).sum(1)

    def forward(
        self, img: Tensor, c: Tensor | None, feature_pipe: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        return self.judge(self.maps(img), c, feature_pipe)
