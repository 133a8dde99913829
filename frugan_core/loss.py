"""The adversarial game that every family plays, and how a loss describes itself to the step."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from frugan_core.overfitting import OverfittingController, signs
from frugan_core.pipe import Compose, Pipe

Report = dict[str, Tensor]  # Per-sample values for `stats.jsonl`, by name.
Objective = tuple[Tensor, Report]


class Batch(NamedTuple):
    """One rank's samples for one accumulation round."""

    real: Tensor  # [b, C, H, W] in [-1, 1]
    real_c: Tensor  # [b, c_dim]
    z: Tensor  # [b, z_dim], fresh for each phase
    fake_c: Tensor  # [b, c_dim]
    round_index: Tensor  # Scalar


@dataclass(frozen=True)
class Learner:
    """A submodule of the loss that has an optimiser of its own."""

    name: str
    network: str  # "G" or "D": whose loss, learning rate and optimiser it takes.
    lazy_interval: int | None = None  # Adam is scaled as if one extra step came this often.
    optimiser: str | None = None  # Another of the family's than the network's own.


@dataclass(frozen=True)
class Phase:
    """One optimiser step. `objective` has static shapes, reads nothing on the host, and returns a mean.

    A phase that trains both networks returns a mean for each, under "G" and "D".
    """

    name: str
    objective: Callable[[Batch], tuple[Tensor | Mapping[str, Tensor], Report]]
    learners: tuple[Learner, ...]
    interval: int = 1  # It runs on every such iteration, with its loss multiplied by this.
    start: int = 0  # The first iteration in which it may run,
    stop: int = sys.maxsize  # and the first in which it no longer does.

    def runs(self, first: int, end: int) -> int:
        """How often it does in iterations `first` to `end` - 1."""
        first = max(first, self.start)
        return len(range(first + -first % self.interval, min(end, self.stop), self.interval))


class TrainingSet(Protocol):
    @property
    def num_originals(self) -> int: ...  # Any images after these are their mirror images.
    def __len__(self) -> int: ...
    def images(self, indices: Any) -> Any: ...  # NumPy uint8 [n, C, H, W]
    def labels(self, indices: Any) -> Any: ...  # NumPy float32 [n, c_dim]


class GANLoss(nn.Module):
    """Holds the networks and all the state that the objectives use, so that one state dict has it all.

    A run's loss inherits from QADDRS's, from the user's and from the family's, in that order. So a subclass
    overrides only what it changes, and `super()` gives the family's own. Its constructor takes its own
    arguments and calls `super().__init__()` with none. The rules of `Pipe` hold here too.
    """

    def __init__(self, **game: Any) -> None:
        """The family's loss passes on `G`, `D`, `pipes` and `controller`."""
        super().__init__()
        self.G: Any = game["G"]
        self.D: Any = game["D"]
        self.controller: OverfittingController = game["controller"]
        pipes: Sequence[Pipe] = game["pipes"]
        self.pixel_pipe = Compose(pipe for pipe in pipes if not pipe.on_features)
        self.feature_pipe = Compose(pipe for pipe in pipes if pipe.on_features)

    def phases(self) -> list[Phase]:
        raise NotImplementedError

    def study(self, data: TrainingSet) -> None:
        """Once, before a new run's first step, on rank 0. What it writes into the state reaches all ranks."""

    def attach(self, data: TrainingSet) -> None:
        """At every start, on every rank, once the state is whole: for what follows from it and the data."""

    def generate(self, z: Tensor, c: Tensor) -> Tensor:
        return self.G(z, c)

    def discriminate(self, images: Tensor, c: Tensor) -> Tensor:
        """Logits [b, K] of the augmented images."""
        raise NotImplementedError

    def discriminate_both(self, batch: Batch, fake: Tensor) -> tuple[Tensor, Tensor]:
        """The logits of the reals and of the fakes."""
        fake_logits = self.discriminate(fake, batch.fake_c)
        return self.discriminate(batch.real, batch.real_c), fake_logits

    def g_penalty(self, fake_logits: Tensor) -> Tensor:
        raise NotImplementedError

    def d_penalty(self, margins: Tensor) -> Tensor:
        """What D pays for each logit, signed so that positive is right."""
        raise NotImplementedError

    def reduce_d_loss(self, losses: Tensor, logits: Tensor, real: bool, batch: Batch) -> Tensor:
        """From the losses and logits [b, K] of the reals or of the fakes to one term of D's loss."""
        return losses.mean()

    def g_main(self, batch: Batch) -> Objective:
        return self.g_objective(batch, self.generate(batch.z, batch.fake_c))

    def g_objective(self, batch: Batch, fake: Tensor) -> Objective:
        logits = self.discriminate(fake, batch.fake_c)
        losses = self.g_penalty(logits)
        return losses.mean(), _scores("fake", logits) | {"Loss/G/loss": losses}

    def d_main(self, batch: Batch) -> Objective:
        with torch.no_grad():
            fake = self.generate(batch.z, batch.fake_c)
        return self.d_objective(batch, fake)

    def d_objective(self, batch: Batch, fake: Tensor) -> Objective:
        real_logits, fake_logits = self.discriminate_both(batch, fake)
        self.controller.observe(real_logits)  # Every real counts, whatever the reduction drops.
        real_losses, fake_losses = self.d_penalty(real_logits), self.d_penalty(-fake_logits)
        loss = self.reduce_d_loss(real_losses, real_logits, True, batch)
        loss = loss + self.reduce_d_loss(fake_losses, fake_logits, False, batch)
        report = _scores("real", real_logits) | _scores("fake", fake_logits)
        return loss, report | {"Loss/D/loss": real_losses + fake_losses}

    def after_step(self, progress: Tensor) -> None:
        """Once per iteration, after all phases. `progress` is the share of the run that is done."""
        self.controller.step()
        for pipe in self._followers:
            pipe.p.copy_(self.controller.p)
        self.pixel_pipe.adapt(self.controller.p, progress)
        self.feature_pipe.adapt(self.controller.p, progress)

    @cached_property
    def _followers(self) -> list[Pipe]:
        """Wherever they are: a pipe or a loss may hold pipes of its own."""
        return [module for module in self.modules() if isinstance(module, Pipe) and module.follows_p]

    def status(self) -> dict[str, Tensor]:
        """Scalars for the log and the report, by name. Each class returns only its own."""
        own = {"Progress/overfit_p": self.controller.p, "Progress/eta": self.controller.eta}
        return own | self.pixel_pipe.status() | self.feature_pipe.status()

    def all_status(self) -> dict[str, Tensor]:
        methods = [vars(base)["status"] for base in reversed(type(self).__mro__) if "status" in vars(base)]
        return {name: value for method in methods for name, value in method(self).items()}


def combine(parts: Sequence[tuple[type[GANLoss], Mapping[str, Any]]]) -> GANLoss:
    """One loss that inherits from each class, the first foremost. Each constructor gets its own arguments."""

    owners: dict[str, tuple[type, Any]] = {}  # Who set each attribute, and to what.

    def bound(base: Any, arguments: Mapping[str, Any]) -> type:
        class Bound(base):
            def __init__(self) -> None:
                super().__init__(**arguments)
                for name, value in (vars(self) | self._buffers | self._parameters | self._modules).items():
                    owner, before = owners.setdefault(name, (base, value))
                    if value is not before and owner is not parts[-1][0]:  # The family's are there to change.
                        raise ValueError(
                            f"{owner.__name__} and {base.__name__} both set self.{name}; rename one"
                        )

        return Bound

    return type(parts[0][0].__name__, tuple(bound(*part) for part in parts), {})()


def _scores(kind: str, logits: Tensor) -> Report:
    return {f"Loss/scores/{kind}": logits, f"Loss/signs/{kind}": signs(logits)}
