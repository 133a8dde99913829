"""StyleGAN2 (Karras et al., CVPR 2020), with the conditioning and precision of StyleGAN2-ADA.

Attribute names, state-dict keys and the arguments of `Generator` and `Discriminator` are those
of stylegan2-ada-pytorch. An exported pickle embeds this file and runs it beside that project's
`torch_utils`, so it imports nothing but torch and what both projects have.
"""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnnlib import EasyDict
from torch_utils.ops.bias_act import activation_funcs, bias_act
from torch_utils.ops.conv2d_resample import conv2d_resample
from torch_utils.ops.upfirdn2d import downsample2d, setup_filter, upsample2d

ARCHITECTURES = ("orig", "skip", "resnet")
LOW_PASS = (1, 3, 3, 1)
EPSILON = 1e-8
HALF_VARIANCE = math.sqrt(0.5)  # The gain of each of two branches that are summed.


def unit_rms(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(1, keepdim=True) + EPSILON)


def channel_widths(img_resolution: int, channel_base: int, channel_max: int) -> dict[int, int]:
    """Channels at 4, 8, … pixels."""
    if img_resolution < 4 or img_resolution & (img_resolution - 1):
        raise ValueError(f"the resolution must be a power of two from 4, not {img_resolution}")
    sizes = [2**level for level in range(2, img_resolution.bit_length())]
    return {size: min(channel_base // size, channel_max) for size in sizes}


def first_grid(img_resolution: int, img_size: Sequence[int] | None) -> tuple[int, int]:
    """Rows and columns of the coarsest map, which a square has 4 of. `img_size` is a width and a height."""
    width, height = img_size or (img_resolution, img_resolution)
    return math.ceil(4 * height / img_resolution), math.ceil(4 * width / img_resolution)


def grid_at(resolution: int, grid: Sequence[int]) -> tuple[int, int]:
    return grid[0] * resolution // 4, grid[1] * resolution // 4


def cropped(canvas: Tensor, img_size: Sequence[int] | None) -> Tensor:
    """Doubling the first grid can overshoot the picture, by less than one of its cells."""
    for axis, side in zip((3, 2), img_size or ()):  # noqa: B905 - Python 3.7 has no `strict`.
        canvas = canvas.narrow(axis, (canvas.shape[axis] - side) // 2, side)
    return canvas.contiguous()


def padded(img: Tensor, shape: Sequence[int]) -> Tensor:
    rows, columns = shape[0] - img.shape[2], shape[1] - img.shape[3]
    margins = (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)
    return F.pad(img, margins) if any(margins) else img


def is_fp16_block(resolution: int, img_resolution: int, num_fp16_res: int) -> bool:
    return resolution >= 8 and resolution > img_resolution >> num_fp16_res


def activate(x: Tensor, bias: Tensor | None, activation: str, gain: float, clamp: float | None) -> Tensor:
    return bias_act(
        x,
        None if bias is None else bias.to(x.dtype),
        act=activation,
        gain=activation_funcs[activation].def_gain * gain,
        clamp=None if clamp is None else clamp * gain,
    )


class Rebuildable(nn.Module):
    """`type(network)(*network.init_args, **network.init_kwargs)` has the same layers."""

    init_args = ()
    _arguments: dict[str, Any]

    @property
    def init_kwargs(self) -> dict[str, Any]:
        arguments = copy.deepcopy(self._arguments).items()
        return EasyDict(
            (name, EasyDict(value) if isinstance(value, dict) else value)
            for name, value in arguments
            if name != "img_size" or value  # NVIDIA's classes do not take it.
        )


class FullyConnectedLayer(nn.Module):
    """Weights are stored at unit scale and scaled on use, which equalises Adam's step (He's constant)."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        activation: str = "linear",
        lr_multiplier: float = 1,
        bias_init: float = 0,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features, self.activation = in_features, out_features, activation
        self.weight_gain = lr_multiplier * in_features**-0.5
        self.bias_gain = lr_multiplier
        self.weight = nn.Parameter(torch.randn(out_features, in_features) / lr_multiplier)
        self.bias = nn.Parameter(torch.full((out_features,), float(bias_init)))

    def forward(self, x: Tensor) -> Tensor:
        # Scaling the few inputs is cheaper than scaling the matrix.
        x = F.linear(x * self.weight_gain, self.weight)
        return bias_act(x, self.bias * self.bias_gain, act=self.activation)


class Conv2dLayer(nn.Module):
    weight: Tensor
    bias: Tensor | None
    resample_filter: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        bias: bool = True,
        activation: str = "linear",
        up: int = 1,
        down: int = 1,
        resample_filter: Sequence[float] = LOW_PASS,
        conv_clamp: float | None = None,
        trainable: bool = True,
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels = in_channels, out_channels
        self.activation, self.conv_clamp = activation, conv_clamp
        self.act_gain = activation_funcs[activation].def_gain
        self.up, self.down, self.padding = up, down, kernel_size // 2
        self.weight_gain = (in_channels * kernel_size**2) ** -0.5
        self.register_buffer("resample_filter", setup_filter(resample_filter))
        initial = {
            "weight": torch.randn(out_channels, in_channels, kernel_size, kernel_size),
            "bias": torch.zeros(out_channels) if bias else None,
        }
        for name, value in initial.items():
            if trainable and value is not None:
                self.register_parameter(name, nn.Parameter(value))
            else:
                self.register_buffer(name, value)  # Frozen layers are hidden from the optimiser.

    def forward(self, x: Tensor, gain: float = 1) -> Tensor:
        weight = (self.weight * self.weight_gain).to(x.dtype)
        x = conv2d_resample(
            x, weight, self.resample_filter, self.up, self.down, self.padding, flip_weight=self.up == 1
        )
        return activate(x, self.bias, self.activation, gain, self.conv_clamp)


class MappingNetwork(nn.Module):
    """(z, c) → w. With `z_dim` 0 it is the discriminator's label embedding."""

    w_avg: Tensor

    def __init__(
        self,
        z_dim: int,
        c_dim: int,
        w_dim: int,
        num_ws: int | None,
        num_layers: int = 8,
        embed_features: int | None = None,
        layer_features: int | None = None,
        activation: str = "lrelu",
        lr_multiplier: float = 0.01,
        w_avg_beta: float | None = 0.995,
        normalize_together: bool = False,  # z and the label, as TensorFlow's StyleGAN2 does.
    ) -> None:
        super().__init__()
        self.z_dim, self.c_dim, self.w_dim = z_dim, c_dim, w_dim
        self.num_ws, self.num_layers, self.w_avg_beta = num_ws, num_layers, w_avg_beta
        self.normalize_together, width = normalize_together, z_dim
        if c_dim:
            self.embed = FullyConnectedLayer(c_dim, embed_features or w_dim)
            width += embed_features or w_dim
        for index in range(num_layers):
            out_width = w_dim if index == num_layers - 1 else layer_features or w_dim
            self.add_module(f"fc{index}", FullyConnectedLayer(width, out_width, activation, lr_multiplier))
            width = out_width
        if width != w_dim:
            raise ValueError(f"a mapping without layers cannot turn {width} values into {w_dim}")
        if num_ws is not None and w_avg_beta is not None:
            self.register_buffer("w_avg", torch.zeros(w_dim))

    def forward(
        self,
        z: Tensor | None,
        c: Tensor | None,
        truncation_psi: float = 1,
        truncation_cutoff: int | None = None,
        skip_w_avg_update: bool = False,
        update_emas: bool = False,  # stylegan3's callers pass it. Here the mode decides.
    ) -> Tensor:
        codes = [z.float()] if self.z_dim and z is not None else []
        if self.c_dim:
            if c is None:
                raise ValueError(f"this network is conditional and needs labels of {self.c_dim} values")
            codes.append(self.embed(c.float()))
        codes = [torch.cat(codes, dim=1)] if self.normalize_together else codes
        w = torch.cat([unit_rms(code) for code in codes], dim=1)
        for index in range(self.num_layers):
            w = getattr(self, f"fc{index}")(w)
        if self.num_ws is None:
            return w
        if self.training and self.w_avg_beta is not None and not skip_w_avg_update:
            self.w_avg.lerp_(w.detach().mean(0), 1 - self.w_avg_beta)
        ws = w[:, None].repeat(1, self.num_ws, 1)  # [B, num_ws, w_dim]
        if truncation_psi != 1:
            ws[:, :truncation_cutoff] = torch.lerp(self.w_avg, ws[:, :truncation_cutoff], truncation_psi)
        return ws


class SynthesisLayer(nn.Module):
    """Modulate, convolve, demodulate (Eq. 1-3), then noise, bias and activation."""

    noise_const: Tensor
    resample_filter: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        w_dim: int,
        resolution: int,
        kernel_size: int = 3,
        up: int = 1,
        use_noise: bool = True,
        activation: str = "lrelu",
        resample_filter: Sequence[float] = LOW_PASS,
        conv_clamp: float | None = None,
        grid: Sequence[int] = (4, 4),
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels, self.w_dim = in_channels, out_channels, w_dim
        self.act_gain = activation_funcs[activation].def_gain
        self.resolution, self.up, self.padding = resolution, up, kernel_size // 2
        self.use_noise, self.activation, self.conv_clamp = use_noise, activation, conv_clamp
        self.affine = FullyConnectedLayer(w_dim, in_channels, bias_init=1)
        self.weight = nn.Parameter(torch.randn(out_channels, in_channels, kernel_size, kernel_size))
        self.register_buffer("resample_filter", setup_filter(resample_filter))
        if use_noise:
            self.noise_strength = nn.Parameter(torch.zeros(()))
            self.register_buffer("noise_const", torch.randn(grid_at(resolution, grid)))
        self.bias = nn.Parameter(torch.zeros(out_channels))

    def forward(
        self, x: Tensor, w: Tensor, noise_mode: str = "random", fused_modconv: bool = True, gain: float = 1
    ) -> Tensor:
        styles, weight = self.affine(w), self.weight
        if x.dtype == torch.float16:
            # Demodulation cancels both scales, which keep the convolution within float16's range.
            styles = styles / styles.detach().abs().amax(1, keepdim=True)
            weight = weight / torch.linalg.vector_norm(weight.detach(), dim=(1, 2, 3), keepdim=True)
        # Σ_ik (s_i w_oik)² = Σ_i s_i² Σ_k w_oik², so no per-sample weight is ever built.
        demodulation = torch.rsqrt(F.linear(styles.square(), weight.square().sum((2, 3))) + EPSILON)
        x = x * styles.to(x.dtype)[:, :, None, None]
        x = conv2d_resample(
            x, weight.to(x.dtype), self.resample_filter, self.up, 1, self.padding, flip_weight=self.up == 1
        )
        x = x * demodulation.to(x.dtype)[:, :, None, None]
        if self.use_noise and noise_mode != "none":
            x = x + (self._noise(x, noise_mode) * self.noise_strength).to(x.dtype)
        return activate(x, self.bias, self.activation, gain, self.conv_clamp)

    def _noise(self, x: Tensor, noise_mode: str) -> Tensor:
        if noise_mode == "random":
            return torch.randn(x.shape[0], 1, *x.shape[2:], device=x.device)
        if noise_mode == "const":
            return self.noise_const
        raise ValueError(f"noise_mode must be random, const or none, not {noise_mode!r}")


class ToRGBLayer(nn.Module):
    """A modulated 1×1 convolution without demodulation."""

    def __init__(self, in_channels: int, out_channels: int, w_dim: int, conv_clamp: float | None) -> None:
        super().__init__()
        self.in_channels, self.out_channels, self.w_dim = in_channels, out_channels, w_dim
        self.conv_clamp, self.weight_gain = conv_clamp, in_channels**-0.5
        self.affine = FullyConnectedLayer(w_dim, in_channels, bias_init=1)
        self.weight = nn.Parameter(torch.randn(out_channels, in_channels, 1, 1))
        self.bias = nn.Parameter(torch.zeros(out_channels))

    def forward(self, x: Tensor, w: Tensor, fused_modconv: bool = True) -> Tensor:
        styles = self.affine(w) * self.weight_gain
        # The product below is channels-last, and its weight gradient is too few, long sums to fill a GPU.
        if not x.is_cpu or x.is_contiguous():
            rgb = conv2d_resample(x * styles.to(x.dtype)[:, :, None, None], self.weight.to(x.dtype)).float()
        else:  # With so few outputs, a matrix per sample is far smaller than a modulated copy of x.
            matrices = self.weight.flatten(1) * styles[:, None]  # [B, out, in]
            pixels = x.flatten(2).transpose(1, 2) @ matrices.to(x.dtype).transpose(1, 2)  # [B, H·W, out]
            rgb = pixels.transpose(1, 2).unflatten(2, x.shape[2:]).float()
        return activate(rgb, self.bias, "linear", 1, self.conv_clamp)


class Block(nn.Module):
    """One resolution of either network, with its choice of precision."""

    resample_filter: Tensor

    def __init__(
        self, resolution: int, architecture: str, resample_filter: Sequence[float], use_fp16: bool
    ) -> None:
        super().__init__()
        if architecture not in ARCHITECTURES:
            raise ValueError(f"architecture must be one of {ARCHITECTURES}, not {architecture!r}")
        self.resolution, self.architecture, self.use_fp16 = resolution, architecture, use_fp16
        self.compute_dtype: torch.dtype | None = None  # None: float16 on a GPU, float32 elsewhere.
        self.channels_last = True
        self.register_buffer("resample_filter", setup_filter(resample_filter))

    def cast(self, x: Tensor, force_fp32: bool) -> Tensor:
        dtype = self.compute_dtype or (torch.float16 if x.is_cuda else torch.float32)
        if force_fp32 or (dtype == torch.float16 and not self.use_fp16):
            dtype = torch.float32
        return (
            x.to(dtype, memory_format=torch.channels_last) if self.channels_last else x.to(dtype).contiguous()
        )


def use_plain_layout(network: nn.Module) -> None:
    """Slower, but scripts written for NVIDIA's networks `view` the maps of their layers."""
    for block in network.modules():
        if isinstance(block, Block):
            block.channels_last = False


class SynthesisBlock(Block):
    def __init__(
        self,
        in_channels: int,  # 0 in the first block, which starts from a learned constant.
        out_channels: int,
        w_dim: int,
        resolution: int,
        img_channels: int,
        is_last: bool,
        use_fp16: bool,
        architecture: str = "skip",
        resample_filter: Sequence[float] = LOW_PASS,
        conv_clamp: float | None = None,
        grid: Sequence[int] = (4, 4),
        **layer_kwargs: Any,
    ) -> None:
        super().__init__(resolution, architecture, resample_filter, use_fp16)
        self.in_channels, self.w_dim, self.img_channels = in_channels, w_dim, img_channels
        self.is_last = is_last
        self.num_conv = 2 if in_channels else 1
        self.num_torgb = int(is_last or architecture == "skip")
        layer_kwargs.update(
            w_dim=w_dim,
            resolution=resolution,
            resample_filter=resample_filter,
            conv_clamp=conv_clamp,
            grid=grid,
        )
        if in_channels:
            self.conv0 = SynthesisLayer(in_channels, out_channels, up=2, **layer_kwargs)
        else:
            self.const = nn.Parameter(torch.randn(out_channels, *grid))
        self.conv1 = SynthesisLayer(out_channels, out_channels, **layer_kwargs)
        if self.num_torgb:
            self.torgb = ToRGBLayer(out_channels, img_channels, w_dim, conv_clamp)
        if in_channels and architecture == "resnet":
            self.skip = Conv2dLayer(
                in_channels, out_channels, 1, False, up=2, resample_filter=resample_filter
            )

    def forward(
        self,
        x: Tensor | None,
        img: Tensor | None,
        ws: Tensor,
        force_fp32: bool = False,
        fused_modconv: bool | None = None,  # A speed hint that callers pass; there is one path here.
        update_emas: bool = False,
        noise_mode: str = "random",
    ) -> tuple[Tensor, Tensor | None]:
        styles = ws.unbind(1)
        if x is None:
            x = self.cast(self.const.expand(ws.shape[0], -1, -1, -1), force_fp32)
            out = self.conv1(x, styles[0], noise_mode)
        else:
            x = self.cast(x, force_fp32)
            gain = HALF_VARIANCE if self.architecture == "resnet" else 1
            out = self.conv1(self.conv0(x, styles[0], noise_mode), styles[1], noise_mode, gain=gain)
            if self.architecture == "resnet":
                out = out + self.skip(x, gain)
        if self.num_torgb:
            rgb = self.torgb(out, styles[self.num_conv])
            img = rgb if img is None else upsample2d(img, self.resample_filter) + rgb
        return out, img


class SynthesisNetwork(nn.Module):
    def __init__(
        self,
        w_dim: int,
        img_resolution: int,
        img_channels: int,
        channel_base: int = 32768,
        channel_max: int = 512,
        num_fp16_res: int = 0,
        img_size: Sequence[int] | None = None,
        **block_kwargs: Any,
    ) -> None:
        super().__init__()
        self.img_size, block_kwargs["grid"] = img_size, first_grid(img_resolution, img_size)
        widths = channel_widths(img_resolution, channel_base, channel_max)
        self.w_dim, self.img_resolution, self.img_channels = w_dim, img_resolution, img_channels
        self.img_resolution_log2 = img_resolution.bit_length() - 1
        self.block_resolutions = list(widths)
        self.num_ws = 2 * len(widths)  # A block's RGB layer shares its w with the next block's first.
        block_kwargs.pop("fp16_channels_last", None)  # Always on.
        for size, width in widths.items():
            use_fp16 = is_fp16_block(size, img_resolution, num_fp16_res)
            shape = (widths.get(size // 2, 0), width, w_dim, size, img_channels)
            self.add_module(
                f"b{size}", SynthesisBlock(*shape, size == img_resolution, use_fp16, **block_kwargs)
            )

    def forward(self, ws: Tensor, **block_kwargs: Any) -> Tensor:
        if ws.shape[1:] != (self.num_ws, self.w_dim):
            raise ValueError(f"ws must be [batch, {self.num_ws}, {self.w_dim}], not {list(ws.shape)}")
        x: Any = None
        img: Any = None
        first = 0
        for size in self.block_resolutions:
            block = getattr(self, f"b{size}")
            x, img = block(x, img, ws[:, first : first + block.num_conv + 1].float(), **block_kwargs)
            first += block.num_conv
        return cropped(img, self.img_size)


class Generator(Rebuildable):
    def __init__(
        self,
        z_dim: int,
        c_dim: int,
        w_dim: int,
        img_resolution: int,
        img_channels: int,
        mapping_kwargs: Mapping[str, Any] | None = None,
        synthesis_kwargs: Mapping[str, Any] | None = None,
        img_size: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.z_dim, self.c_dim, self.w_dim = z_dim, c_dim, w_dim
        self.img_resolution, self.img_channels, self.img_size = img_resolution, img_channels, img_size
        mapping, synthesis = dict(mapping_kwargs or {}), dict(synthesis_kwargs or {})
        sizes = ("z_dim", "c_dim", "w_dim", "img_resolution", "img_channels", "img_size")
        self._arguments = {name: getattr(self, name) for name in sizes}
        self._arguments.update(mapping_kwargs=mapping, synthesis_kwargs=synthesis)
        self.synthesis = SynthesisNetwork(w_dim, img_resolution, img_channels, img_size=img_size, **synthesis)
        self.num_ws = self.synthesis.num_ws
        self.mapping = MappingNetwork(z_dim, c_dim, w_dim, self.num_ws, **mapping)

    @property
    def abilities(self) -> set[str]:
        buffers = {name.rpartition(".")[2] for name, _ in self.named_buffers()}
        optional = {"w_avg": "truncation", "noise_const": "noise"}
        return {"w_space", "nvidia_layout"} | {optional[name] for name in buffers & optional.keys()}

    def forward(
        self,
        z: Tensor,
        c: Tensor | None,
        truncation_psi: float = 1,
        truncation_cutoff: int | None = None,
        **synthesis_kwargs: Any,
    ) -> Tensor:
        return self.synthesis(self.mapping(z, c, truncation_psi, truncation_cutoff), **synthesis_kwargs)


class DiscriminatorBlock(Block):
    def __init__(
        self,
        channels: int,
        out_channels: int,
        resolution: int,
        img_channels: int,
        first_layer_idx: int,
        architecture: str,
        conv_clamp: float | None,
        use_fp16: bool,
        activation: str = "lrelu",
        resample_filter: Sequence[float] = LOW_PASS,
        freeze_layers: int = 0,  # Freeze-D: layers are counted from the image, across blocks.
    ) -> None:
        super().__init__(resolution, architecture, resample_filter, use_fp16)
        self.in_channels, self.img_channels = channels if first_layer_idx else 0, img_channels
        self.first_layer_idx, self.num_layers = first_layer_idx, 0

        def layer(inputs: int, outputs: int, size: int, **kwargs: Any) -> Conv2dLayer:
            self.num_layers += 1
            trainable = first_layer_idx + self.num_layers > freeze_layers
            kwargs.update(resample_filter=resample_filter, trainable=trainable)
            return Conv2dLayer(inputs, outputs, size, **kwargs)

        nonlinear = {"activation": activation, "conv_clamp": conv_clamp}
        if first_layer_idx == 0 or architecture == "skip":
            self.fromrgb = layer(img_channels, channels, 1, **nonlinear)
        self.conv0 = layer(channels, channels, 3, **nonlinear)
        self.conv1 = layer(channels, out_channels, 3, down=2, **nonlinear)
        if architecture == "resnet":
            self.skip = layer(channels, out_channels, 1, bias=False, down=2)

    def forward(self, x: Any, img: Tensor | None, force_fp32: bool = False) -> tuple[Tensor, Tensor | None]:
        x = None if x is None else self.cast(x, force_fp32)
        if img is not None:
            img = self.cast(img, force_fp32)
            x = self.fromrgb(img) if x is None else x + self.fromrgb(img)
            img = downsample2d(img, self.resample_filter) if self.architecture == "skip" else None
        if self.architecture == "resnet":
            return self.conv1(self.conv0(x), HALF_VARIANCE) + self.skip(x, HALF_VARIANCE), img
        return self.conv1(self.conv0(x)), img


class MinibatchStdLayer(nn.Module):
    """Appends each group's deviation as a channel. With n groups, sample i is in group i mod n."""

    def __init__(self, group_size: int | None, num_channels: int = 1) -> None:
        super().__init__()
        self.group_size, self.num_channels = group_size, num_channels

    def forward(self, x: Tensor) -> Tensor:
        batch = x.shape[0]
        members = max(n for n in range(1, min(self.group_size or batch, batch) + 1) if batch % n == 0)
        groups = x.reshape(members, batch // members, self.num_channels, -1)
        variance = (groups - groups.mean(0)).square().mean(0)
        deviation = torch.sqrt(variance + EPSILON).mean(2).repeat(members, 1)  # [B, num_channels]
        return torch.cat([x, deviation[:, :, None, None].expand(-1, -1, *x.shape[2:])], dim=1)


class DiscriminatorEpilogue(nn.Module):
    """The 4×4 block, always in float32."""

    def __init__(
        self,
        in_channels: int,
        cmap_dim: int,
        img_channels: int,
        architecture: str,
        conv_clamp: float | None,
        grid: Sequence[int],
        mbstd_group_size: int | None = 4,
        mbstd_num_channels: int = 1,
        activation: str = "lrelu",
    ) -> None:
        super().__init__()
        self.in_channels, self.cmap_dim, self.img_channels = in_channels, cmap_dim, img_channels
        self.resolution, self.architecture = 4, architecture
        if architecture == "skip":
            self.fromrgb = Conv2dLayer(img_channels, in_channels, 1, activation=activation)
        self.mbstd = MinibatchStdLayer(mbstd_group_size, mbstd_num_channels) if mbstd_num_channels else None
        conv_channels = in_channels + mbstd_num_channels
        self.conv = Conv2dLayer(conv_channels, in_channels, 3, activation=activation, conv_clamp=conv_clamp)
        self.fc = FullyConnectedLayer(in_channels * grid[0] * grid[1], in_channels, activation)
        self.out = FullyConnectedLayer(in_channels, cmap_dim or 1)

    def forward(self, x: Tensor, img: Tensor | None, cmap: Tensor | None) -> Tensor:
        x = x.float()
        if img is not None:
            x = x + self.fromrgb(img.float())
        if self.mbstd is not None:
            x = self.mbstd(x)
        x = self.out(self.fc(self.conv(x).flatten(1)))
        return x if cmap is None else (x * cmap).sum(1, keepdim=True) * self.cmap_dim**-0.5


class Discriminator(Rebuildable):
    def __init__(
        self,
        c_dim: int,
        img_resolution: int,
        img_channels: int,
        architecture: str = "resnet",
        channel_base: int = 32768,
        channel_max: int = 512,
        num_fp16_res: int = 0,
        conv_clamp: float | None = None,
        cmap_dim: int | None = None,
        block_kwargs: Mapping[str, Any] | None = None,
        mapping_kwargs: Mapping[str, Any] | None = None,
        epilogue_kwargs: Mapping[str, Any] | None = None,
        img_size: Sequence[int] | None = None,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__()
        block, mapping, epilogue = (
            dict(part or {}) for part in (block_kwargs, mapping_kwargs, epilogue_kwargs)
        )
        block.pop("fp16_channels_last", None)  # Always on.
        self._arguments = {
            **arguments,
            "block_kwargs": block,
            "mapping_kwargs": mapping,
            "epilogue_kwargs": epilogue,
        }
        widths = channel_widths(img_resolution, channel_base, channel_max)
        self.c_dim, self.img_resolution, self.img_channels = c_dim, img_resolution, img_channels
        self.img_resolution_log2 = img_resolution.bit_length() - 1
        self.img_size, self.grid = img_size, first_grid(img_resolution, img_size)
        self.block_resolutions = [size for size in reversed(widths) if size > 4]
        self.num_conv_layers = 0  # Those that Freeze-D can reach.
        for size in self.block_resolutions:
            shape = (widths[size], widths[size // 2], size, img_channels, self.num_conv_layers)
            use_fp16 = is_fp16_block(size, img_resolution, num_fp16_res)
            layers = DiscriminatorBlock(*shape, architecture, conv_clamp, use_fp16, **block)
            self.add_module(f"b{size}", layers)
            self.num_conv_layers += layers.num_layers
        cmap_dim = (cmap_dim or widths[4]) if c_dim else 0
        if c_dim:
            self.mapping = MappingNetwork(0, c_dim, cmap_dim, num_ws=None, w_avg_beta=None, **mapping)
        self.b4 = DiscriminatorEpilogue(
            widths[4], cmap_dim, img_channels, architecture, conv_clamp, self.grid, **epilogue
        )

    def trunk(self, img: Tensor, **block_kwargs: Any) -> tuple[Tensor, Tensor | None]:
        """The 4×4 features, and the 4×4 image in the skip architecture. Samples do not interact here."""
        state: Any = (None, padded(img, grid_at(self.img_resolution, self.grid)))
        for size in self.block_resolutions:
            state = getattr(self, f"b{size}")(*state, **block_kwargs)
        return state

    def head(self, x: Tensor, img: Tensor | None, c: Tensor | None) -> Tensor:
        return self.b4(x, img, self.mapping(None, c) if self.c_dim else None)

    def forward(
        self, img: Tensor, c: Tensor | None, update_emas: bool = False, **block_kwargs: Any
    ) -> Tensor:
        """Logits, [B, 1]."""
        return self.head(*self.trunk(img, **block_kwargs), c)
