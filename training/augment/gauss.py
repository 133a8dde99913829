"""Noise of a fixed strength on D's inputs (Sønderby et al., ICLR 2017)."""

import torch
from torch import Tensor

from frugan_core.diffusion import normal_like
from frugan_core.pipe import Pipe


class GaussianNoise(Pipe):
    follows_p = False
    sigma: Tensor

    def __init__(self, sigma: float, on_features: bool) -> None:
        super().__init__()
        self.on_features = on_features
        # A buffer, so that the start-up check can see whether it acts.
        self.register_buffer("sigma", torch.tensor(sigma), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return x.addcmul(normal_like(x).to(x.dtype), self.sigma)
