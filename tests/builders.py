"""Small trainers, built from flags as `train.py` builds them."""

import torch

from training.config import Config
from training.options import DataFacts, resolve_execution, resolve_experiment
from training.trainer import Trainer, build_networks


def config_for(resolution=16, channels=3, label_dim=0, ranks=1, **flags):
    flags = {
        "data": "unused",
        "metrics": [],
        "batch": 4,
        "cbase": 128,
        "cmax": 16,
        "precision": "fp32",
    } | flags
    flags = {name: value for name, value in flags.items() if value is not None}
    execution = resolve_execution(flags, resolution, ranks)
    facts = DataFacts("test", {}, "", 100, resolution, channels, label_dim)
    return Config(resolve_experiment(flags, facts, execution), execution, flags)


def trainer_for(device="cpu", **flags):
    config = config_for(**flags)
    classes = config.experiment.G_kwargs["c_dim"]

    def draw_labels(count):
        return torch.eye(classes)[torch.randint(classes, (count,))]

    return Trainer(config, build_networks(config.experiment), torch.device(device), draw_labels)


def random_batch(trainer, seed=0):
    generator = torch.Generator().manual_seed(seed)
    images = torch.randint(256, trainer.inputs.real.shape, generator=generator, dtype=torch.uint8)
    labels = torch.rand(trainer.inputs.real_c.shape, generator=generator).round()
    return images.to(trainer.device), labels.to(trainer.device)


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
