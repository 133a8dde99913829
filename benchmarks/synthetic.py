"""Trainers built from `train.py`'s flags, and random batches for them. Benchmarks and tests share these."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dnnlib.sizes import Resolution, Size
from training.families.family import DataFacts
from training.settings.config import Config
from training.settings.options import resolve_execution, resolve_experiment
from training.step.assembly import build_networks
from training.step.trainer import Trainer

SET_SIZE = 100


def config_for(
    resolution: Resolution, channels: int = 3, label_dim: int = 0, ranks: int = 1, **flags: Any
) -> Config:
    flags = {"data": "unused", "metrics": [], "cfg": "auto"} | {
        name: value for name, value in flags.items() if value is not None
    }
    execution = resolve_execution(flags, resolution, ranks)
    facts = DataFacts("synthetic", {}, "", SET_SIZE, Size.of(resolution), channels, label_dim)
    return Config(resolve_experiment(flags, facts, execution), execution, flags)


def build_trainer(config: Config, device: str) -> Trainer:
    """Feature networks stay random and nothing is fitted to the data, which changes no timing."""
    classes = config.experiment.G_kwargs["c_dim"]

    def draw_labels(count: int) -> Tensor:
        return torch.eye(classes)[torch.randint(classes, (count,))]

    trainer = Trainer(config, build_networks(config.experiment), torch.device(device), draw_labels)
    trainer.attach(_Noise(tuple(trainer.inputs.real.shape[1:]), classes))
    return trainer


@dataclass
class _Noise:
    """Stands in for a training set."""

    shape: tuple[int, ...]
    classes: int
    num_originals = SET_SIZE

    def __len__(self) -> int:
        return SET_SIZE

    def images(self, indices: np.ndarray) -> np.ndarray:
        return np.random.default_rng(0).integers(256, size=(len(indices), *self.shape), dtype=np.uint8)

    def labels(self, indices: np.ndarray) -> np.ndarray:
        return (indices[:, None] % max(self.classes, 1) == np.arange(self.classes)).astype(np.float32)


def random_batch(trainer: Trainer, seed: int = 0) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    images = torch.randint(256, trainer.inputs.real.shape, generator=generator, dtype=torch.uint8)
    labels = torch.rand(trainer.inputs.real_c.shape, generator=generator).round()
    return images.to(trainer.device), labels.to(trainer.device)
