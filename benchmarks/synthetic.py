"""Trainers built from `train.py`'s flags, and random batches for them. Benchmarks and tests share these."""

from typing import Any

import torch
from torch import Tensor

from training.families.family import DataFacts
from training.settings.config import Config
from training.settings.options import resolve_execution, resolve_experiment
from training.step.assembly import build_networks
from training.step.trainer import Trainer


def config_for(
    resolution: int, channels: int = 3, label_dim: int = 0, ranks: int = 1, **flags: Any
) -> Config:
    flags = {"data": "unused", "metrics": []} | {
        name: value for name, value in flags.items() if value is not None
    }
    execution = resolve_execution(flags, resolution, ranks)
    facts = DataFacts("synthetic", {}, "", 100, resolution, channels, label_dim)
    return Config(resolve_experiment(flags, facts, execution), execution, flags)


def build_trainer(config: Config, device: str) -> Trainer:
    """Projected GAN's features stay random, which changes no timing."""
    classes = config.experiment.G_kwargs["c_dim"]

    def draw_labels(count: int) -> Tensor:
        return torch.eye(classes)[torch.randint(classes, (count,))]

    return Trainer(config, build_networks(config.experiment), torch.device(device), draw_labels)


def random_batch(trainer: Trainer, seed: int = 0) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    images = torch.randint(256, trainer.inputs.real.shape, generator=generator, dtype=torch.uint8)
    labels = torch.rand(trainer.inputs.real_c.shape, generator=generator).round()
    return images.to(trainer.device), labels.to(trainer.device)
