"""One phase of an iteration: gradients over all rounds, one all-reduce, and the optimisers."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

import torch
from torch import Tensor, nn

from frugan_core.loss import Batch, GANLoss, Learner, Phase
from frugan_core.ranks import world_size
from torch_utils import distributed, training_stats

GRADIENT_LIMIT = 1e5  # What an infinite gradient becomes; NaN becomes 0.


class PhaseGradient(nn.Module):
    """One round of a phase as a function of tensors: a `Batch` in, a flat gradient and statistics out."""

    def __init__(self, loss: GANLoss, phase: Phase) -> None:
        super().__init__()
        self.loss, self.phase = loss, phase
        self.reported: list[str] = []

    def trained(self) -> list[Tensor]:
        return self._parameters_of(self.phase.learners)

    def _parameters_of(self, learners: Iterable[Learner]) -> list[Tensor]:
        modules = [self.loss.get_submodule(learner.name) for learner in learners]
        return [parameter for module in modules for parameter in module.parameters()]

    def forward(self, *batch: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad(), _differentiable(self.trained()) as parameters:
            value, report = self.phase.objective(Batch(*batch))
            if isinstance(value, Tensor):
                gradients = [
                    *torch.autograd.grad(value * self.phase.interval, parameters, materialize_grads=True)
                ]
            else:
                gradients = []
                for network, learners in groupby(self.phase.learners, lambda learner: learner.network):
                    own, scaled = self._parameters_of(learners), value[network] * self.phase.interval
                    gradients += torch.autograd.grad(scaled, own, retain_graph=True, materialize_grads=True)
        self.reported = list(report)
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        return flat, training_stats.moments(report.values()) if report else flat.new_zeros(0, 3)


@contextmanager
def _differentiable(parameters: list[Tensor]) -> Iterator[list[Tensor]]:
    """Only the phase's own parameters record gradients, so no work goes into the other network's."""
    for parameter in parameters:
        parameter.requires_grad_(True)
    try:
        yield parameters
    finally:
        for parameter in parameters:
            parameter.requires_grad_(False)


class PhaseStep:
    """A phase over this rank's share. It reads and writes lasting tensors only, so it can be replayed."""

    def __init__(
        self,
        gradient: PhaseGradient,
        rounds: Sequence[Batch],
        optimizers: Sequence[torch.optim.Optimizer],
        stats: training_stats.Collector,
    ) -> None:
        self.name, self.interval, self.runs = (
            gradient.phase.name,
            gradient.phase.interval,
            gradient.phase.runs,
        )
        self.eager, self.rounds, self.optimizers, self.stats = gradient, rounds, optimizers, stats
        self.gradient: Callable[..., Sequence[Tensor]] = gradient  # Compilation replaces this,
        self.run: Callable[[], None] = self.update  # and graph capture this.
        self._parameters = gradient.trained()
        self._sizes = [parameter.numel() for parameter in self._parameters]
        cuda = rounds[0].real.is_cuda
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)] if cuda else None
        self._host_seconds: float | None = None

    def split(self, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each trained parameter, and its part of a flat gradient."""
        return zip(self._parameters, flat.split(self._sizes), strict=True)

    def mean_gradient(self) -> Tensor:
        """Over all rounds and ranks."""
        total = None
        for batch in self.rounds:
            flat, moments = self.gradient(*batch)
            self.stats.add(self.eager.reported, moments)
            total = flat if total is None else total.add_(flat)
        assert total is not None
        shares = len(self.rounds) * world_size()
        return distributed.sum_(total).div_(shares) if shares > 1 else total

    @torch.no_grad()
    def update(self) -> None:
        flat = self.mean_gradient()
        self.stats.add(["Progress/nonfinite_steps"], training_stats.moments([~flat.sum().isfinite()]))
        flat.nan_to_num_(0, GRADIENT_LIMIT, -GRADIENT_LIMIT)
        for parameter, gradient in self.split(flat):
            parameter.grad = gradient.view_as(parameter)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def timed_run(self) -> None:
        start = time.perf_counter()
        if self._events:
            self._events[0].record()
        self.run()
        if self._events:
            self._events[1].record()
        self._host_seconds = time.perf_counter() - start

    def last_milliseconds(self) -> float | None:
        if self._host_seconds is None or not self._events:
            return self._host_seconds and 1000 * self._host_seconds
        self._events[1].synchronize()
        return self._events[0].elapsed_time(self._events[1])
