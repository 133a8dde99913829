"""DANI as one of Frugan's augment pipes."""

from typing import Any

from torch import Tensor

from dani.noise import NoiseInjection
from frugan_core.diffusion import ForwardDiffusion
from frugan_core.pipe import Pipe


class DANIPipe(Pipe):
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

    def status(self) -> dict[str, Tensor]:
        return {"Progress/dani_T": self.inject.steps(self.p)}

    def forward(self, x: Tensor) -> Tensor:
        return self.inject(x, self.p)
