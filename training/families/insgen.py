"""InsGen (Yang et al., NeurIPS 2021): StyleGAN2's networks, with contrastive heads on D."""

from typing import ClassVar

from dnnlib.flags import COUNT, Kwargs, option
from training.augment.catalogue import ADA_SCHEDULES, NOISE_ON_PIXELS, ada_arguments
from training.families.family import Architecture, Request
from training.families.stylegan2 import PAPER256, StyleGAN2, StyleGAN2Preset

QUEUE_DIVISOR = 20  # Each queue holds 5% of the training set.
DIFFUSION_VIEW_P = 0.2
PRESETS = {"insgen": PAPER256}


class InsGen(StyleGAN2):
    name = "insgen"
    loss = "training.loss.insgen.InsGenLoss"
    presets = PRESETS
    noise: ClassVar = {
        **StyleGAN2.noise,
        "diffusion": NOISE_ON_PIXELS | {"t_min": 10, "t_max": 500, "priority": False},
    }
    flags = (
        *StyleGAN2.flags,
        option("--rqs", COUNT, "InsGen: entries in the real queue [default: 5% of the data]"),
        option("--fqs", COUNT, "InsGen: entries in the fake queue [default: 5% of the data]"),
    )

    def architecture(self, request: Request[StyleGAN2Preset]) -> Architecture:
        G, D = super().architecture(request)
        return Architecture(G, D | {"mapping_kwargs": {"num_layers": 0}})

    def loss_arguments(self, request: Request[StyleGAN2Preset]) -> Kwargs:
        flag, augs = request.flag, request.augs
        views = ada_arguments(flag, next((ADA_SCHEDULES[n] for n in augs if n in ADA_SCHEDULES), "adaptive"))
        if "diffusion" in augs:
            views.update(schedule="fixed", p=DIFFUSION_VIEW_P)
        queue = max(request.data.size // QUEUE_DIVISOR, 1)
        queues = {"real_queue": flag("rqs", queue), "fake_queue": flag("fqs", queue)}
        return super().loss_arguments(request) | {"views": views} | queues

    def pipe_arguments(self, name: str, request: Request[StyleGAN2Preset]) -> Kwargs:
        return {}

    def follows_controller(self, loss_arguments: Kwargs) -> bool:
        return loss_arguments["views"]["schedule"] == "adaptive"
