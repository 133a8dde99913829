"""StyleGAN2 (Karras et al., CVPR 2020), with the presets of StyleGAN2-ADA and of DiffAugment."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import click

from dnnlib import UserError
from dnnlib.flags import NON_NEGATIVE, WHOLE, Kwargs, option
from training.families.family import (
    Architecture,
    Family,
    Network,
    Preset,
    Request,
    Source,
    ema_kimg_for,
    largest_divisor,
)

DIFFUSION_MAX_ADA_P = 0.25


@dataclass(frozen=True)
class StyleGAN2Preset(Preset):
    cbase: int = 32768
    cmax: int = 512
    latent_dim: int = 512
    mapping_layers: int = 8
    deviation_group: int = 4
    d_architecture: str = "resnet"
    gamma: float = 10
    pl_weight: float = 2
    style_mixing_prob: float = 0.9


PAPER256 = StyleGAN2Preset(
    batch=64, batch_gpu=8, deviation_group=8, cbase=16384, lr=0.0025, gamma=1, ema_kimg=20
)
PRESETS = {
    "auto": StyleGAN2Preset(mapping_layers=2, always_ramps=True),  # Completed by `preset`.
    "stylegan2": StyleGAN2Preset(batch_gpu=4),
    "paper256": PAPER256,
    "paper512": replace(PAPER256, cbase=32768, gamma=0.5),
    "paper1024": StyleGAN2Preset(batch_gpu=4, gamma=2),
    "cifar": StyleGAN2Preset(
        kimg=100000,
        batch=64,
        batch_gpu=32,
        deviation_group=32,
        lr=0.0025,
        gamma=0.01,
        ema_kimg=500,
        always_ramps=True,
        mapping_layers=2,
        pl_weight=0,
        style_mixing_prob=0,
        d_architecture="orig",
    ),
    "low_shot": StyleGAN2Preset(kimg=300, batch=8, mapping_layers=2, aug=("diffaug",)),
    "demo": StyleGAN2Preset(
        kimg=16,
        tick=1,
        snap=4,
        batch=8,
        cbase=256,
        cmax=32,
        latent_dim=32,
        mapping_layers=2,
        lr=0.008,
        gamma=0.5,
        pl_weight=0,
        style_mixing_prob=0,
        ema_kimg=0.5,
        always_ramps=True,
        aug=(),
        target=0.3,
        ada_kimg=20,
    ),
}


class StyleGAN2(Family[StyleGAN2Preset]):
    name = "stylegan2"
    G = Network("stylegan2.Generator", "training.networks.stylegan2.Generator")
    D = Network("stylegan2.Discriminator", "training.networks.stylegan2.Discriminator")
    loss = "training.loss.stylegan2.StyleGAN2Loss"
    presets = PRESETS
    flags: ClassVar[tuple[click.Option, ...]] = (
        option("--gamma", NON_NEGATIVE, "StyleGAN2: weight of the R1 penalty"),
        option("--freezed", WHOLE, "StyleGAN2: freeze this many of D's first layers [default: 0]"),
    )
    keeps_pass_size = False  # As in NVIDIA's tool.
    smoke_flags = "--cbase=256 --cmax=8"
    decided_by_file: ClassVar = {"cbase": "channel_base", "cmax": "channel_max"}

    def preset(self, name: str, resolution: int, ranks: int) -> StyleGAN2Preset:
        if name != "auto":
            return self.presets[name]
        per_rank = max(min(4096 // resolution, 32, 64 // ranks), 1)
        batch = per_rank * ranks
        return replace(
            self.presets[name],
            batch=batch,
            deviation_group=min(per_rank, 4),
            cbase=32768 if resolution >= 512 else 16384,
            lr=0.002 if resolution >= 1024 else 0.0025,
            gamma=0.0002 * resolution**2 / batch,
            ema_kimg=ema_kimg_for(batch),
        )

    def architecture(self, request: Request[StyleGAN2Preset]) -> Architecture:
        flag, preset, data = request.flag, request.preset, request.data
        common = {
            "channel_base": flag("cbase", preset.cbase),
            "channel_max": flag("cmax", preset.cmax),
            "num_fp16_res": 0 if flag("fp32") else 4,
            "conv_clamp": None if flag("fp32") else 256,
        }
        if common["channel_base"] < data.picture.level:
            raise UserError(f"--cbase={common['channel_base']} leaves no channel at {data.picture.level} px")
        G = data.image_shape | {
            "z_dim": preset.latent_dim,
            "w_dim": preset.latent_dim,
            "mapping_kwargs": {"num_layers": preset.mapping_layers},
            "synthesis_kwargs": common,
        }
        D = data.image_shape | common
        D.update(
            c_dim=data.label_dim + ("diffusion" in request.augs),  # The timestep follows the label.
            architecture=preset.d_architecture,
            block_kwargs={"freeze_layers": flag("freezed", 0)},
            mapping_kwargs={},
            epilogue_kwargs={"mbstd_group_size": self.coupled(preset, request.batch_gpu)},
        )
        return Architecture(G, D)

    def loss_arguments(self, request: Request[StyleGAN2Preset]) -> Kwargs:
        return {
            "r1_gamma": request.flag("gamma", request.preset.gamma),
            "pl_weight": request.preset.pl_weight,
            "style_mixing_prob": request.preset.style_mixing_prob,
        }

    def pipe_arguments(self, name: str, request: Request[StyleGAN2Preset]) -> Kwargs:
        return {"max_p": DIFFUSION_MAX_ADA_P} if name == "ada" and "diffusion" in request.augs else {}

    def coupled(self, preset: StyleGAN2Preset, pass_size: int) -> int:
        return largest_divisor(pass_size, preset.deviation_group)

    def adopt(self, source: Source, own: Architecture, given: Mapping[str, Any]) -> Architecture:
        G, D = super().adopt(source, own, given)
        if given.get("fp32") or given.get("precision") == "fp16":
            # Only when asked: clamping can change what the source draws.
            numerics = {key: own.D[key] for key in ("num_fp16_res", "conv_clamp")}
            G["synthesis_kwargs"] = G["synthesis_kwargs"] | numerics
            D |= numerics
        for part in ("block_kwargs", "epilogue_kwargs"):  # Freeze-D and the deviation group.
            D[part] = D[part] | own.D[part]
        return Architecture(G, D)

    def check(self, networks: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        if given.get("freezed", 0) > (layers := networks["D"].num_conv_layers):
            raise UserError(f"--freezed={given['freezed']}, but D has {layers} layers that can be frozen")
