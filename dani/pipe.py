"""DANI as one of Frugan's augment pipes."""

from typing import Any

import torch
from torch import Tensor

from dani.noise import NoiseInjection
from torch_utils.diffusion import ForwardDiffusion
from training.augment.pipe import Pipe


class DANIPipe(Pipe):
    p: Tensor

    def __init__(
        self,
        on_features: bool = False,
        fixed_p: float | None = None,
        fixed_steps: int | None = None,
        **process: Any,
    ) -> None:
        super().__init__()
        self.on_features = on_features
        self.inject = NoiseInjection(
            ForwardDiffusion(per_channel=on_features, **process), fixed_p, fixed_steps
        )
        self.register_buffer("p", torch.zeros(()))

    def adapt(self, overfit_p: Tensor, progress: Tensor) -> None:
        self.p.copy_(overfit_p)

    def status(self) -> dict[str, Tensor]:
        return {"Progress/dani_T": self.inject.steps(self.p)}

    def forward(self, x: Tensor) -> Tensor:
        return self.inject(x, self.p)
