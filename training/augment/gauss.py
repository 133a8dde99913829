"""Noise of a fixed strength on D's inputs (Sønderby et al., ICLR 2017)."""

from torch import Tensor

from frugan_core.diffusion import normal_like
from frugan_core.pipe import Pipe


class GaussianNoise(Pipe):
    follows_p = False

    def __init__(self, sigma: float, on_features: bool) -> None:
        super().__init__()
        self.sigma, self.on_features = sigma, on_features

    def forward(self, x: Tensor) -> Tensor:
        return x.add(normal_like(x).to(x.dtype), alpha=self.sigma)
