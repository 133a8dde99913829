"""Spectrally normalised layers (Miyato et al., ICLR 2018), and the BatchNorm that follows them.

A weight is stored as [out, k, k, in]. That is channels-last for a convolution and a plain matrix for
the power iteration, so FastGAN's largest weights (38 million entries) are never rearranged.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_utils.ops.upsampled_conv import upsampled_conv2d

REFERENCE_CHANNEL_BASE = 32768
MIN_WIDTH = 8
TYPICAL_BATCH = 16


def scaled_width(reference: int, channel_base: int, channel_max: int | None) -> int:
    """A published layer width, scaled and capped."""
    width = max(reference * channel_base // REFERENCE_CHANNEL_BASE, MIN_WIDTH)
    return width if channel_max is None else min(width, channel_max)


def default_init(shape: tuple[int, ...], fan_in: int) -> Tensor:
    """PyTorch's initialisation of linear and convolutional layers."""
    return torch.empty(shape).uniform_(-(fan_in**-0.5), fan_in**-0.5)


class SpectralLayer(nn.Module):
    """A linear map without bias, divided by its largest singular value σ.

    Each call in training mode refines the singular vectors `u` and `v` by one power iteration.
    """

    u: Tensor
    v: Tensor

    def __init__(self, shape: tuple[int, ...], fan_in: int | None = None) -> None:
        super().__init__()
        columns = math.prod(shape[1:])
        self.weight = nn.Parameter(default_init(shape, fan_in or columns))
        self.register_buffer("u", F.normalize(torch.randn(shape[0]), dim=0))
        self.register_buffer("v", torch.empty(columns))
        with torch.no_grad():
            self.sigma()  # Unrelated u and v would give an untrained network a σ near 0 in evaluation.

    def sigma(self) -> Tensor:
        matrix = self.weight.flatten(1)
        if not self.training:
            return (matrix @ self.v * self.u).sum()
        # Autograd holds these new vectors, not the buffers, which a second call overwrites.
        v = F.normalize(self.u @ matrix.detach(), dim=0)
        image = matrix @ v
        u = F.normalize(image.detach(), dim=0)
        self.u.copy_(u)
        self.v.copy_(v)
        return (image * u).sum()

    def forward(self, x: Tensor) -> Tensor:
        gain = self.sigma().reciprocal()
        # The map is linear, so scale whichever is smaller. The real batch size must not decide: an
        # exported graph serves all.
        if TYPICAL_BATCH * math.prod(x.shape[1:]) < self.weight.numel():
            return self.product(x, self.weight.to(x.dtype)) * gain
        return self.product(x, (self.weight * gain).to(x.dtype))

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        raise NotImplementedError


class Linear(SpectralLayer):
    def __init__(self, in_features: int, out_features: int, bias: bool = False) -> None:
        super().__init__((out_features, in_features))
        self.bias = nn.Parameter(default_init((out_features,), in_features)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.linear(x, weight)


class Conv(SpectralLayer):
    def __init__(self, in_channels: int, out_channels: int, size: int, stride: int, padding: int) -> None:
        super().__init__((out_channels, size, size, in_channels))
        self.stride, self.padding = stride, padding

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.conv2d(x, weight.permute(0, 3, 1, 2), None, self.stride, self.padding)


class UpConv(SpectralLayer):
    """Nearest-neighbour doubling, then a 3×3 convolution."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__((out_channels, 3, 3, in_channels))

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return upsampled_conv2d(x, weight.permute(0, 3, 1, 2))


class BatchNorm(nn.Module):
    """`nn.BatchNorm2d` without its integer call counter, which would cost a kernel launch a call."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, affine: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels)) if affine else None
        self.bias = nn.Parameter(torch.zeros(channels)) if affine else None
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training)
