"""The generator of `--cfg=quick`: a texture in coordinates that all pictures share, and a smooth warp.

Blending two faces doubles their eyes. Blending their aligned textures, and their warps apart from those,
does not. A code is [look, shape]: the texture sees the look, and the warp is linear in both.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnnlib import UserError
from dnnlib.sizes import size_of
from torch_utils.ops.upsampled_conv import upsampled_conv2d
from torch_utils.ops.warping import resized, resizer, warp
from training.networks.stylegan2 import first_grid

RESOLUTIONS = (32, 64, 128, 256, 512)
LOOK = SHAPE = 16
FLOW, KNOTS = 16, 8  # The side of a flow, and of the grid of its free parameters.
JITTER = 0.2
MAPPING_WIDTH = 256
NORMED = 3  # BatchNorm acts at 4 to 16 px,
DEEPENED = 3  # and a residual convolution at 8 to 32 px.
LEAK = 0.2
FLOW_RATE = 0.01  # Adam's steps are this much smaller for the warp.


def require_resolution(side: int) -> None:
    if side not in RESOLUTIONS:
        raise UserError(f"--cfg=quick needs a power of two from 32 to 512 pixels, not {side}")


def are_classes(labels: Tensor) -> bool:
    return labels.is_meta or bool(((labels == 0) | (labels == 1)).all())


class LabelScale(nn.Module):
    """Brings measurements, such as ages, to about the size of a one-hot class."""

    mean: Tensor
    gain: Tensor

    def __init__(self, c_dim: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(c_dim), persistent=c_dim > 0)
        self.register_buffer("gain", torch.ones(c_dim), persistent=c_dim > 0)

    def fit(self, labels: Tensor) -> None:
        if not are_classes(labels):
            deviations = labels.std(0) * labels.shape[1] ** 0.5
            self.mean.copy_(labels.mean(0))
            self.gain.copy_(torch.where(deviations > 0, 1 / deviations, 0))

    def forward(self, c: Tensor) -> Tensor:
        return (c - self.mean) * self.gain


class Mapping(nn.Module):
    """From a direction and a label to a code. It is fitted before training, and holds no photo's code."""

    def __init__(self, c_dim: int) -> None:
        super().__init__()
        self.scaled = LabelScale(c_dim)
        self.linear = nn.Linear(LOOK + c_dim, LOOK + SHAPE)
        self.deep = nn.Sequential(
            *(nn.Linear(LOOK + c_dim, MAPPING_WIDTH), nn.SiLU()),
            *(nn.Linear(MAPPING_WIDTH, MAPPING_WIDTH), nn.SiLU()),
            nn.Linear(MAPPING_WIDTH, LOOK + SHAPE),
        )

    def forward(self, direction: Tensor, c: Tensor | None) -> Tensor:
        x = (
            torch.cat([F.normalize(direction, dim=1), *([] if c is None else [self.scaled(c)])], 1)
            * LOOK**0.5
        )
        return self.linear(x) + self.deep(x)

    def centre(self, c: Tensor) -> Tensor:
        """Each label's mean code, over both directions of every axis."""
        axes = torch.cat([sign * torch.eye(LOOK, device=c.device) for sign in (1, -1)])
        codes = self(axes.repeat(c.shape[0], 1), c.repeat_interleave(len(axes), 0) if c.shape[1] else None)
        return codes.unflatten(0, (-1, len(axes))).mean(1)


class Trim(nn.Module):
    """The few weights that Adam trains."""

    def __init__(self, widths: list[int], c_dim: int, channels: int) -> None:
        super().__init__()
        self.gains = nn.Parameter(torch.randn(sum(widths), LOOK) * (2 * LOOK) ** -0.5)
        self.scales = nn.ParameterList(torch.ones(width) for width in widths[:NORMED])
        self.biases = nn.ParameterList(torch.zeros(width) for width in widths)
        self.colour = nn.Parameter(torch.randn(channels, 3, 3, widths[-1]) * 0.5 * (9 * widths[-1]) ** -0.5)
        self.colour_bias = nn.Parameter(torch.zeros(channels))
        self.flow_change = nn.Parameter(torch.zeros(LOOK + SHAPE, 2 * KNOTS**2))
        self.embedding = nn.Parameter(0.5 * torch.randn(c_dim, LOOK)) if c_dim else None


class Moments(nn.Module):
    """BatchNorm's. As parameters that nothing trains, they are averaged into the EMA with the weights."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.running_mean = nn.Parameter(torch.zeros(width), requires_grad=False)
        self.running_var = nn.Parameter(torch.ones(width), requires_grad=False)


class Generator(nn.Module):
    """z is a direction for the mapping, and then noise for the look. A kernel is [out, 3, 3, in]."""

    abilities = ("truncation",)
    z_dim = 2 * LOOK
    flow_basis: Tensor
    knots_to_flow: Tensor
    flow_to_rows: Tensor
    flow_to_columns: Tensor

    def __init__(
        self,
        c_dim: int,
        img_resolution: int,
        img_channels: int,
        channel_max: int = 256,
        channel_min: int = 16,
        img_size: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        require_resolution(img_resolution)
        self.init_kwargs = {
            "c_dim": c_dim,
            "img_resolution": img_resolution,
            "img_channels": img_channels,
            "channel_max": channel_max,
            "channel_min": channel_min,
        } | ({"img_size": img_size} if img_size else {})
        # The warp takes the picture from the texture, so their sizes need not be equal.
        self.img_size, self.grid = img_size, first_grid(img_resolution, img_size)
        self.c_dim, self.img_resolution, self.img_channels = c_dim, img_resolution, img_channels
        self.compute_dtype = torch.float32
        self.widths = [
            max(channel_max >> level, channel_min) for level in range(img_resolution.bit_length() - 2)
        ]
        self.mapping = Mapping(c_dim)
        # All start at unit size and none's size matters, so one rate suits them, and steps fade as they grow.
        self.kernels = nn.ParameterDict({"stem": torch.randn(math.prod(self.grid) * self.widths[0], LOOK)})
        for level, (before, width) in enumerate(pairwise(self.widths), 1):
            self.kernels[f"up{level}"] = torch.randn(width, 3, 3, before)
            if level <= DEEPENED:
                self.kernels[f"residual{level}"] = torch.randn(width, 3, 3, width)
        self.trim = Trim(self.widths, c_dim, img_channels)
        self.moments = nn.ModuleList(map(Moments, self.widths[:NORMED]))
        self.register_buffer("flow_basis", torch.zeros(SHAPE, 2 * FLOW**2))  # The set's principal warps.
        self.register_buffer("knots_to_flow", resizer(KNOTS, FLOW, "bicubic"), persistent=False)
        for name, side in zip(("columns", "rows"), size_of(self), strict=True):
            self.register_buffer(f"flow_to_{name}", resizer(FLOW, side), persistent=False)

    def forward(
        self, z: Tensor, c: Tensor | None, noise_mode: str = "const", truncation_psi: float = 1
    ) -> Tensor:
        if c is None and self.c_dim:
            raise ValueError(f"this generator needs labels of shape [batch, {self.c_dim}]")
        c = z[:, :0].float() if c is None or not self.c_dim else c.float()
        code = self.code(z.float(), c)
        if truncation_psi != 1:
            code = torch.lerp(self.mapping.centre(c), code, truncation_psi)
        return warp(self.texture(code, c), self.flow(code))

    def code(self, z: Tensor, c: Tensor) -> Tensor:
        return jittered(self.mapping(z[:, :LOOK], c), z[:, LOOK:])

    def flow(self, code: Tensor) -> Tensor:
        change = resized((code @ self.trim.flow_change).unflatten(1, (2, KNOTS, KNOTS)), self.knots_to_flow)
        flow = (code[:, LOOK:] @ self.flow_basis).unflatten(1, (2, FLOW, FLOW)) + FLOW_RATE * change
        return resized(flow, self.flow_to_rows, self.flow_to_columns)

    def texture(self, code: Tensor, c: Tensor) -> Tensor:
        trim, dtype = self.trim, self.compute_dtype
        look = code[:, :LOOK]
        if trim.embedding is not None:
            look = look + self.mapping.scaled(c) @ trim.embedding
        gains = (1 + 0.3 * F.linear(look, trim.gains)).to(dtype)[:, :, None, None].split(self.widths, 1)
        stem = F.linear(look * (2 * LOOK) ** -0.5, self.kernels["stem"])
        x = stem.to(dtype).unflatten(1, (*self.grid, -1)).permute(0, 3, 1, 2)
        for level, (gain, bias) in enumerate(zip(gains, trim.biases, strict=True)):
            if level:
                x = upsampled_conv2d(x, self._kernel(f"up{level}", 1.4))
            if level < NORMED:
                mean, variance = self.moments[level].parameters()
                x = F.batch_norm(x, mean, variance, trim.scales[level], bias, self.training)
            else:
                x = x + bias.to(dtype)[:, None, None]
            x = F.leaky_relu(x, LEAK) * gain
            if 0 < level <= DEEPENED:
                x = x + F.leaky_relu(F.conv2d(x, self._kernel(f"residual{level}", 1), padding=1), LEAK)
        colour = trim.colour.to(dtype).permute(0, 3, 1, 2)
        return F.conv2d(x, colour, trim.colour_bias.to(dtype), padding=1).float().contiguous()

    def _kernel(self, name: str, gain: float) -> Tensor:
        weight = self.kernels[name]
        return (
            (weight * (gain * len(weight) ** 0.5 / weight.norm())).to(self.compute_dtype).permute(0, 3, 1, 2)
        )


def jittered(code: Tensor, noise: Tensor) -> Tensor:
    return code + F.pad(JITTER * noise, (0, SHAPE))
