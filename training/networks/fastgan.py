"""FastGAN's generator (Liu et al., ICLR 2021), as Projected GAN (Sauer et al., NeurIPS 2021) sizes it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnnlib import UserError
from training.networks import spectral
from training.networks.stylegan2 import cropped, first_grid, grid_at, unit_rms

WIDTHS = {4: 2048, 8: 1024, 16: 512, 32: 256, 64: 256, 128: 128, 256: 64, 512: 32, 1024: 16}
RESOLUTIONS = (32, 64, 128, 256, 512, 1024)
GATE_SOURCES = {64: 4, 128: 8, 256: 16, 512: 32}  # The resolution that excites each gated one.
NOISE_MODES = ("random", "const", "none")


def glu(x: Tensor) -> Tensor:
    # On the last axis, PyTorch's gradient stays channels-last too.
    return F.glu(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Stem(spectral.SpectralLayer):
    """A transposed convolution of a single pixel, which is a matrix product."""

    def __init__(self, z_dim: int, channels: int, grid: Sequence[int] = (4, 4)) -> None:
        # PyTorch counts a transposed convolution's fan-in on its output side.
        super().__init__((channels, *grid, z_dim), fan_in=channels * grid[0] * grid[1])

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        y = F.linear(x, weight.flatten(0, 2)).unflatten(1, weight.shape[:3])
        return y.contiguous(memory_format=torch.channels_last)


class Stage(nn.Module):
    """Convolution, noise, BatchNorm and GLU. With a `code_dim`, the class sets BatchNorm's gain and bias."""

    noise_const: Tensor

    def __init__(
        self, conv: spectral.SpectralLayer, code_dim: int = 0, noise_shape: Sequence[int] = ()
    ) -> None:
        super().__init__()
        channels = len(conv.weight)
        self.conv = conv
        self.norm = spectral.BatchNorm(channels, affine=not code_dim)
        if code_dim:
            self.class_gain = spectral.Linear(code_dim, channels, bias=True)
            self.class_bias = spectral.Linear(code_dim, channels, bias=True)
        if noise_shape:
            self.register_buffer("noise_const", torch.randn(noise_shape))

    def forward(
        self, x: Tensor, code: Tensor | None = None, strength: Tensor | None = None, noise_mode: str = "none"
    ) -> Tensor:
        x = self.conv(x)
        if strength is not None and noise_mode != "none":
            shape = (x.shape[0], 1, *x.shape[2:])
            noise = self.noise_const if noise_mode == "const" else torch.randn(shape, device=x.device)
            x = x + (noise * strength).to(x.dtype)
        x = self.norm(x)
        if code is not None:
            gain, bias = (layer(code)[:, :, None, None] for layer in (self.class_gain, self.class_bias))
            x = torch.addcmul(bias.to(x.dtype), x, (1 + gain).to(x.dtype))
        return glu(x)


class Block(nn.Module):
    """Doubles the resolution: one stage without noise if `lite`, else two with it."""

    def __init__(
        self, in_channels: int, channels: int, shape: Sequence[int], code_dim: int, lite: bool
    ) -> None:
        super().__init__()
        convs: list[spectral.SpectralLayer] = [spectral.UpConv(in_channels, 2 * channels)]
        if not lite:
            convs.append(spectral.Conv(channels, 2 * channels, 3, stride=1, padding=1))
        self.stages = nn.ModuleList(Stage(conv, code_dim, () if lite else shape) for conv in convs)
        # The published conditional generator has one strength for both stages.
        self.noise_strength = None if lite else nn.Parameter(torch.zeros(1 if code_dim else 2))

    def forward(self, x: Tensor, code: Tensor | None, noise_mode: str) -> Tensor:
        for index, stage in enumerate(self.stages):
            strength = None if self.noise_strength is None else self.noise_strength.expand(2)[index]
            x = stage(x, code, strength, noise_mode)
        return x


class Gate(nn.Module):
    """Skip-layer excitation: a coarse feature map yields one factor for each channel of a fine one."""

    def __init__(self, source_channels: int, channels: int, grid: Sequence[int] = (4, 4)) -> None:
        super().__init__()
        self.rows = grid[0]
        self.squeeze = spectral.Linear(grid[0] * grid[1] * source_channels, channels)
        self.excite = spectral.Linear(channels, channels)

    def forward(self, source: Tensor) -> Tensor:
        pooled = F.avg_pool2d(source, source.shape[2] // self.rows).permute(0, 2, 3, 1).flatten(1)
        return self.excite(F.silu(self.squeeze(pooled))).sigmoid()[:, :, None, None]


class Generator(nn.Module):
    """`channel_base` scales every width, and `channel_max` caps it.

    In training mode BatchNorm couples the pictures of a batch. In evaluation mode each depends on its
    own z and c alone, unless `noise_mode` is "random".
    """

    def __init__(
        self,
        c_dim: int,
        img_resolution: int,
        img_channels: int,
        z_dim: int = 256,
        lite: bool = False,
        channel_base: int = spectral.REFERENCE_CHANNEL_BASE,
        channel_max: int | None = None,
        img_size: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        if img_resolution not in RESOLUTIONS:
            raise UserError(f"FastGAN needs a power of two from 32 to 1024 pixels, not {img_resolution}")
        self.init_kwargs = {
            "c_dim": c_dim,
            "img_resolution": img_resolution,
            "img_channels": img_channels,
            "z_dim": z_dim,
            "lite": lite,
            "channel_base": channel_base,
            "channel_max": channel_max,
        } | ({"img_size": img_size} if img_size else {})
        self.img_size, grid = img_size, first_grid(img_resolution, img_size)
        self.z_dim, self.c_dim = z_dim, c_dim
        self.img_resolution, self.img_channels = img_resolution, img_channels
        self.compute_dtype = torch.float32
        self.abilities = {"truncation"} if lite else {"truncation", "noise"}

        widths = {size: spectral.scaled_width(n, channel_base, channel_max) for size, n in WIDTHS.items()}
        self.embedding = nn.Parameter(torch.randn(c_dim, z_dim)) if c_dim else None
        self.stem = Stage(Stem(z_dim, 2 * widths[4], grid))
        self.blocks, self.gates = nn.ModuleDict(), nn.ModuleDict()
        for size in (size for size in WIDTHS if 4 < size <= img_resolution):
            shape = grid_at(size, grid)
            self.blocks[str(size)] = Block(
                widths[size // 2], widths[size], shape, z_dim if c_dim else 0, lite
            )
            if size in GATE_SOURCES:
                self.gates[str(size)] = Gate(widths[GATE_SOURCES[size]], widths[size], grid)
        self.to_image = spectral.Conv(widths[img_resolution], img_channels, 3, stride=1, padding=1)
        self.image_bias = nn.Parameter(spectral.default_init((img_channels,), 9 * widths[img_resolution]))

    def forward(
        self, z: Tensor, c: Tensor | None, noise_mode: str = "random", truncation_psi: float = 1
    ) -> Tensor:
        if noise_mode not in NOISE_MODES:
            raise ValueError(f"noise_mode must be one of {NOISE_MODES}, not {noise_mode!r}")
        code = None
        if self.embedding is not None:
            if c is None:
                raise ValueError(f"this generator needs labels of shape [batch, {self.c_dim}]")
            code = c.to(self.embedding.dtype) @ self.embedding
        # z counts only by its direction, so truncation moves it from the sphere towards the centre.
        x = self.stem((truncation_psi * unit_rms(z.float())).to(self.compute_dtype))
        sources = {4: x}
        for name, block in self.blocks.items():
            x = block(x, code, noise_mode)
            if name in self.gates:
                x = x * self.gates[name](sources[GATE_SOURCES[int(name)]])
            if int(name) in GATE_SOURCES.values():
                sources[int(name)] = x
        return cropped(self.to_image(x).float() + self.image_bias[:, None, None], self.img_size)
