"""Projected GAN (Sauer et al., NeurIPS 2021): FastGAN's generator, against a D on frozen features."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from dnnlib.flags import COUNT, Kwargs, option
from training.augment.catalogue import NOISE_METHODS, NOISE_ON_FEATURES
from training.families.family import FEATURES_WEIGHTS, Architecture, Family, Network, Preset, Request, Source

FEATURES = "tf_efficientnet_lite0"
FEATURES_RESOLUTION = 224
CHANNEL_BASE = 32768


@dataclass(frozen=True)
class ProjectedPreset(Preset):
    lite: bool = False


FASTGAN = ProjectedPreset(
    batch=64,
    batch_gpu=32,
    lr=0.0002,
    ema_kimg=None,
    always_ramps=True,
    aug=("diffaug",),
    cutout_ratio=0.2,
    target=0.45,
    ada_kimg=100,
)
PRESETS = {"fastgan": FASTGAN, "fastgan_lite": replace(FASTGAN, lite=True)}


class Projected(Family[ProjectedPreset]):
    name = "projected"
    G = Network("fastgan.Generator", "training.networks.fastgan.Generator")
    D = Network("projected.Discriminator", "training.networks.projected.Discriminator")
    loss = "training.loss.projected.ProjectedLoss"
    presets = PRESETS
    sizes = (32, 1024)
    noise: ClassVar = dict.fromkeys(NOISE_METHODS, NOISE_ON_FEATURES) | {
        "gauss": {"on_features": True, "sigma": 0.5}
    }
    flags = (
        option("--features", str, f"Projected GAN: a timm model [default: {FEATURES}]", "NAME"),
        FEATURES_WEIGHTS,
        option("--features-res", COUNT, "Projected GAN: enlarge smaller images to this side [default: 224]"),
        option(
            "--d-pos", ("first", "last"), "Projected GAN: noise before channel mixing, or after scale mixing"
        ),
    )
    why_unused: ClassVar = {
        "gamma": "Projected GAN's hinge loss has no R1 penalty",
        "freezed": "Projected GAN's feature network is frozen already",
        "d_pos": "it needs dani or diffusion on Projected GAN's feature maps",
    }
    why_no_fp16 = "Projected GAN's values are not bounded, and overflow fp16"
    smoke_flags = "--cbase=256 --cmax=8 --features=resnet18.a1_in1k --features-res=64"
    decided_by_file: ClassVar = {
        "cbase": "channel_base",
        "cmax": "channel_max",
        "features": "features",
        "features_res": "min_resolution",
    }

    def architecture(self, request: Request[ProjectedPreset]) -> Architecture:
        flag = request.flag
        flag("features_weights")  # It acts in `load_pretrained`.
        common = request.data.image_shape | {
            "channel_base": flag("cbase", CHANNEL_BASE),
            "channel_max": flag("cmax"),
        }
        D = {
            "features": flag("features", FEATURES),
            "min_resolution": flag("features_res", FEATURES_RESOLUTION),
            "noise_position": flag("d_pos", "first") if set(request.augs) & set(self.noise) else "first",
        }
        return Architecture(common | {"lite": request.preset.lite}, common | D)

    def presets_for(self, G_kwargs: Kwargs) -> list[str]:
        return [name for name, preset in self.presets.items() if preset.lite == G_kwargs["lite"]]

    def adopt(self, source: Source, own: Architecture, given: Mapping[str, Any]) -> Architecture:
        G, D = super().adopt(source, own, given)
        return Architecture(G, D | {"noise_position": own.D["noise_position"]})

    def fetch_pretrained(self, D_kwargs: Kwargs, given: Mapping[str, Any]) -> list[Path]:
        from training.networks.backbone import prefetch_features  # Imports timm.

        return [] if "features_weights" in given else [prefetch_features(D_kwargs["features"])]

    def load_pretrained(self, networks: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        networks["D"].load_features(given.get("features_weights"))
