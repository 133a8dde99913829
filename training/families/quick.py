"""Frugan's own recipe, for good pictures from few photos in minutes."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from dnnlib import UserError
from dnnlib.flags import CommaList, Kwargs, option
from training.augment.catalogue import NOISE_ON_FEATURES
from training.families.family import (
    FEATURES_WEIGHTS,
    Architecture,
    Family,
    Machine,
    Network,
    Optimiser,
    Preset,
    Request,
)

FEATURES = "efficientnet_lite0.ra_in1k"
PARTS = ("alignment", "mixing", "warmup", "anchor", "patches", "repulsion", "adversary", "labels", "muon")
WIDTH = 256
MOST_ANCHORS = 512
FEWEST_IMAGES = 5  # One more than a latent lies among.
MANY_CORES = 8
ADAM = {"betas": (0.8, 0.99)}
PRESETS = {
    "quick": Preset(
        minutes=5,
        metrics=(),
        tick=2,
        snap=50,
        batch=8,
        lr=0.004,
        d_lr=0.001,
        ema_kimg=20,
        always_ramps=True,
        aug=("gauss",),
        ada_kimg=20,
        learns_in_bf16=True,
    )
}


class Quick(Family[Preset]):
    name = "quick"
    G = Network("quick.Generator", "training.networks.quick_generator.Generator")
    D = Network("quick.Discriminator", "training.networks.quick_discriminator.Discriminator")
    loss = "training.loss.quick.game.QuickLoss"
    presets = PRESETS
    optimisers: ClassVar = {
        "G": Optimiser(arguments=ADAM),
        "kernels": Optimiser("torch_utils.muon.Muon", {}, factor=25),
        "plain kernels": Optimiser(arguments=ADAM, factor=10),
        "D": Optimiser(),
    }
    sizes = (32, 512)
    noise: ClassVar = {
        "dani": NOISE_ON_FEATURES,
        "diffusion": NOISE_ON_FEATURES,
        "gauss": {"on_features": True, "sigma": 0.7},
    }
    flags = (
        FEATURES_WEIGHTS,
        option("--without", CommaList(), f"Ablation of quick: any of {', '.join(PARTS)}"),
    )
    finetuning_keeps_samples = False  # The codes and the warps are made anew.
    why_no_fp16 = "the values of --cfg=quick are not bounded, and can overflow fp16"
    cpu_compiles_from = 250e6
    smoke_flags = "--cmax=16"
    decided_by_file: ClassVar = {"cmax": "channel_max"}

    def default_resolution(self, machine: Callable[[], Machine]) -> int:
        return 256 if machine().has_gpu else 128 if machine().cores >= MANY_CORES else 64

    def architecture(self, request: Request[Preset]) -> Architecture:
        request.flag("features_weights")  # It acts in `load_pretrained`.
        width = request.flag("cmax", WIDTH)
        least = 16 if request.data.picture.level <= 64 else 32
        common = request.data.image_shape | {"channel_max": width}
        return Architecture(common | {"channel_min": min(width, least)}, common | {"features": FEATURES})

    def loss_arguments(self, request: Request[Preset]) -> Kwargs:
        if request.data.size < FEWEST_IMAGES:
            raise UserError(
                f"--cfg=quick blends its photos, and needs at least {FEWEST_IMAGES}, not {request.data.size}"
            )
        if unknown := set(without := request.flag("without", [])) - set(PARTS):
            raise UserError(f"--without has no {min(unknown)!r}; choose from {', '.join(PARTS)}")
        return {"anchors": min(request.data.size, MOST_ANCHORS), "without": list(without)}

    def fetch_pretrained(self, D_kwargs: Kwargs, given: Mapping[str, Any]) -> list[Path]:
        from training.networks.backbone import prefetch_features  # Imports timm.

        return [] if "features_weights" in given else [prefetch_features(FEATURES)]

    def load_pretrained(self, networks: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        networks["D"].features.load(given.get("features_weights"))
