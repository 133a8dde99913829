"""Projected GAN's discriminator (Sauer et al., NeurIPS 2021).

A frozen backbone gives four feature maps. Frozen random projections mix them across channels (CCM)
and across scales (CSM), and a small trained network judges each result.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnnlib import UserError
from dnnlib.sizes import Size
from training.networks import spectral
from training.networks.backbone import Backbone

WIDTHS = (64, 128, 256, 512)  # After CCM, finest first; also those of the discriminators' layers.
NOISE_POSITIONS = ("first", "last")
SMALLEST_INPUT = 64  # Below this the last BatchNorm would see one value an image.
LARGEST_INPUT = 2048
LEAK = 0.2
EMBEDDING_DIM, CODE_DIM = 128, 64


class Mixer(nn.Module):
    """One scale's CCM and CSM: csm(upsample(ccm(tap) + coarser)), with random 1×1 convolutions.

    Both are affine and commute with the upsampling, so they are composed once and applied before it.
    """

    tap_weight: Tensor
    coarser_weight: Tensor
    bias: Tensor

    def __init__(self, ccm: nn.Linear, csm: nn.Linear, out_size: Sequence[int]) -> None:
        super().__init__()
        self.out_size = out_size
        with torch.no_grad():
            self.register_buffer("tap_weight", csm.weight @ ccm.weight)
            self.register_buffer("coarser_weight", csm.weight.clone())
            self.register_buffer("bias", csm(ccm.bias))

    def forward(self, tap: Tensor, coarser: Tensor | None) -> Tensor:
        x = F.linear(tap.permute(0, 2, 3, 1), self.tap_weight.to(tap.dtype), self.bias.to(tap.dtype))
        if coarser is not None:
            x = x + F.linear(coarser.permute(0, 2, 3, 1), self.coarser_weight.to(tap.dtype))
        if not x.is_cpu:  # A GPU makes the gradient of `interpolate` by atomic additions, which are slow.
            return stretched(x, self.out_size).permute(0, 3, 1, 2)
        return F.interpolate(x.permute(0, 3, 1, 2), self.out_size, mode="bilinear", align_corners=True)


def stretched(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Bilinear enlargement of [B, H, W, C] with aligned corners, as two matrix products."""

    def weights(old: int, new: int) -> Tensor:
        places = torch.linspace(0, old - 1, new, device=x.device)
        return (1 - (places[:, None] - torch.arange(old, device=x.device)).abs()).relu().to(x.dtype)

    rows, columns = map(weights, x.shape[1:3], shape)
    return columns @ (rows @ x.flatten(2)).unflatten(2, x.shape[2:])


class ScaleDiscriminator(nn.Module):
    """Halves a map once for each width after the first, then gives patch logits. `size` is its short side."""

    def __init__(self, widths: Sequence[int], size: int, c_dim: int) -> None:
        super().__init__()
        self.blocks = nn.Sequential()
        for in_channels, channels in pairwise(widths):
            conv = spectral.Conv(in_channels, channels, 4, stride=2, padding=1)  # BatchNorm cancels a bias.
            self.blocks.append(nn.Sequential(conv, spectral.BatchNorm(channels), nn.LeakyReLU(LEAK, True)))
            size //= 2
        # The published kernel of 4 spans half of a 7×7 or 8×8 map. Smaller maps keep that share.
        kernel_size = min(4, (size + 1) // 2)
        self.to_logits = spectral.Conv(widths[-1], CODE_DIM if c_dim else 1, kernel_size, stride=1, padding=0)
        self.embedding = nn.Parameter(torch.randn(c_dim, EMBEDDING_DIM)) if c_dim else None
        if c_dim:
            self.to_code = nn.Linear(EMBEDDING_DIM, CODE_DIM)

    def forward(self, x: Tensor, c: Tensor | None) -> Tensor:
        logits = self.to_logits(self.blocks(x)).float()
        if self.embedding is not None:
            if c is None:
                raise ValueError(f"this discriminator needs labels of shape [batch, {len(self.embedding)}]")
            code = F.leaky_relu(self.to_code(c.to(self.embedding.dtype) @ self.embedding), LEAK)
            logits = (logits * code[:, :, None, None]).sum(1) * CODE_DIM**-0.5
        return logits.flatten(1)


class Discriminator(nn.Module):
    """Gives [B, K] logits: K is 100 at 256 px and 64 at 224 px.

    `features` names a convolutional timm model, whose weights are random until `load_features` or
    `load_state_dict` is called. A shorter side than `min_resolution` is enlarged to it. All that is
    frozen is held in buffers, so `parameters()` yields only what is trained.
    """

    def __init__(
        self,
        c_dim: int,
        img_resolution: int,
        img_channels: int,
        features: str = "tf_efficientnet_lite0",
        min_resolution: int = 224,
        channel_base: int = spectral.REFERENCE_CHANNEL_BASE,
        channel_max: int | None = None,
        noise_position: str = "first",
        img_size: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        sides = img_size or (img_resolution, img_resolution)
        resolution = max(min(sides), min_resolution)
        if resolution < SMALLEST_INPUT:
            raise UserError(
                f"the projected discriminator needs at least {SMALLEST_INPUT} px, but {min(sides)} px "
                f"images with a minimum resolution of {min_resolution} give it {resolution}"
            )
        if resolution > LARGEST_INPUT:
            raise UserError(f"the projected discriminator takes at most {LARGEST_INPUT} px, not {resolution}")
        if img_channels not in (1, 3):
            raise UserError(f"pretrained features need grey or RGB images, not {img_channels} channels")
        if noise_position not in NOISE_POSITIONS:
            raise UserError(f"the noise position is {' or '.join(NOISE_POSITIONS)}, not {noise_position!r}")
        self.init_kwargs = {
            "c_dim": c_dim,
            "img_resolution": img_resolution,
            "img_channels": img_channels,
            "features": features,
            "min_resolution": min_resolution,
            "channel_base": channel_base,
            "channel_max": channel_max,
            "noise_position": noise_position,
        } | ({"img_size": img_size} if img_size else {})
        self.img_size = img_size
        self.c_dim, self.img_resolution, self.img_channels = c_dim, img_resolution, img_channels
        self.noise_position = noise_position
        self.compute_dtype = torch.float32

        self.backbone = Backbone(features, Size(*(side * resolution // min(sides) for side in sides)))
        self.mixers, self.scales = nn.ModuleList(), nn.ModuleList()
        widths = [spectral.scaled_width(width, channel_base, channel_max) for width in WIDTHS]
        # Each scale ends with the width and size at which the next finer one adds it.
        out_width, out_size = widths[0], [2 * side for side in self.backbone.shapes[0][1:]]
        for level, (channels, *size) in enumerate(self.backbone.shapes):
            ccm, csm = nn.Linear(channels, widths[level]), nn.Linear(widths[level], out_width)
            self.mixers.append(Mixer(ccm, csm, out_size))
            self.scales.append(ScaleDiscriminator([out_width, *widths[level:]], min(out_size), c_dim))
            out_width, out_size = widths[level], size

    def load_features(self, weights: str | Path | None = None) -> None:
        """Load the backbone's weights from a file, or else timm's pretrained ones."""
        self.backbone.load(weights)

    def project(self, img: Tensor, feature_pipe: Callable[[Tensor], Tensor] | None = None) -> list[Tensor]:
        """The four mixed feature maps, finest first."""
        if img.shape[2] < self.backbone.size.height:
            img = F.interpolate(img, self.backbone.size.shape, mode="bilinear", align_corners=False)
        taps = self.backbone(img, self.compute_dtype)
        if feature_pipe is not None and self.noise_position == "first":
            taps = [feature_pipe(tap) for tap in taps]
        maps: list[Tensor] = []
        for mixer, tap in zip(reversed(self.mixers), reversed(taps), strict=True):
            maps.insert(0, mixer(tap, maps[0] if maps else None))
        if feature_pipe is not None and self.noise_position == "last":
            maps = [feature_pipe(x) for x in maps]
        return maps

    def forward(
        self, img: Tensor, c: Tensor | None, feature_pipe: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        maps = self.project(img, feature_pipe)
        return torch.cat([scale(x, c) for scale, x in zip(self.scales, maps, strict=True)], 1)
