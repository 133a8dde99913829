"""Diffusion-GAN (Wang et al., ICLR 2023)."""

from typing import Any

import torch
from torch import Tensor

from frugan_core.diffusion import ForwardDiffusion
from frugan_core.pipe import Pipe

POOL = 64  # The reference samples t from a pool of this size; we draw with the same probabilities.
POOL_NOISY_ON_PIXELS = 32
POOL_MOST_NOISY_ON_FEATURES = 48


class DiffusionPipe(Pipe):
    """Diffuses D's input. On pixels D is told t; on feature maps it is not."""

    def __init__(self, on_features: bool = False, **process: Any) -> None:
        super().__init__()
        self.on_features = on_features
        self.process = ForwardDiffusion(per_channel=on_features, **process)

    def status(self) -> dict[str, Tensor]:
        return {"Progress/diffusion_T": self.process.steps(self.p)}

    def forward(self, x: Tensor) -> Tensor:
        return self.with_timestep(x)[0]

    def with_timestep(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        noisy: Tensor | float = POOL_NOISY_ON_PIXELS
        if self.on_features:
            noisy = torch.round(POOL * self.p).clamp(max=POOL_MOST_NOISY_ON_FEATURES)
        steps = self.process.steps(self.p)
        t = self.process.draw_t(x, steps, noisy / POOL)
        return self.process.diffuse(x, t, steps), None if self.on_features else t
