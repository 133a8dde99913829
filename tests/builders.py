"""Small trainers, and ways to look inside them."""

import torch

from benchmarks.synthetic import build_trainer, config_for, random_batch

SMALL = {"resolution": 16, "batch": 4, "cbase": 128, "cmax": 16, "precision": "fp32"}
PROJECTED = {
    "cfg": "fastgan_lite",
    "resolution": 32,
    "features": "test_efficientnet",
    "features_res": 64,
    "cbase": 1024,
}


QUICK = {"cfg": "quick", "resolution": 32, "cbase": None}


def trainer_for(device="cpu", **flags):
    return build_trainer(config_for(**SMALL | flags), device)


def set_p(trainer, p):
    """Put the controller and every pipe that follows it at p."""
    trainer.loss.controller.p.fill_(p)
    trainer.loss.after_step(torch.zeros((), device=trainer.device))


def phase_named(trainer, name):
    return next(phase for phase in trainer.phases if phase.name == name)


def gradient_of(trainer, name):
    trainer.begin(*random_batch(trainer))
    with trainer.rehearsal():
        return phase_named(trainer, name).mean_gradient()
