"""The forward diffusion process that DANI and Diffusion-GAN share."""

from dataclasses import dataclass

import torch
from torch import Tensor

BETA_START = 1e-4


@dataclass(frozen=True)
class ForwardDiffusion:
    """A_t(x) = √ᾱ_t · x + σ √(1 - ᾱ_t) · ε (DANI's Eq. 4), over a number of steps T that varies.

    T is a tensor, and every table has `t_max` entries, so that shapes never change.
    """

    sigma: float = 0.05
    t_min: int = 5
    t_max: int = 1000
    beta_end: float = 0.02
    priority: bool = True  # Draw t with weight t - 1, rather than uniformly.
    per_channel: bool = False  # One t per image and channel, rather than per image.

    def steps(self, p: Tensor) -> Tensor:
        """T (DANI's Eq. 7)."""
        return self.t_min + torch.round(p * (self.t_max - self.t_min))

    def draw_t(self, x: Tensor, steps: Tensor, chance: Tensor | float) -> Tensor:
        """[B, 1] or [B, C] timesteps: from 1 … T with probability `chance`, and otherwise 0."""
        gate, quantile = torch.rand(2, x.shape[0], x.shape[1] if self.per_channel else 1, device=x.device)
        # With priority, P(t ≤ k) = k (k - 1) / (T (T - 1)), solved here for k.
        below = 0.5 + torch.sqrt(0.25 + quantile * steps * (steps - 1)) if self.priority else quantile * steps
        return (torch.minimum(below.floor() + 1, steps) * (gate < chance)).long()

    def log_alpha_bars(self, steps: Tensor) -> Tensor:
        """ln ᾱ_t for t = 0 … t_max, with β linear over the first T steps. Entries past T are not used."""
        t = torch.arange(self.t_max + 1, device=steps.device)
        betas = BETA_START + (self.beta_end - BETA_START) * (t - 1) / (steps - 1).clamp(min=1)
        return torch.log1p(-betas * ((t >= 1) & (t <= steps))).cumsum(0)

    def diffuse(self, x: Tensor, t: Tensor, steps: Tensor) -> Tensor:
        log_alpha_bar = self.log_alpha_bars(steps)[t].view(*t.shape, *[1] * (x.ndim - 2))
        signal = torch.exp(log_alpha_bar / 2)
        noise = self.sigma * torch.sqrt(-torch.expm1(log_alpha_bar))
        return (signal * x + noise * normal_like(x)).to(x.dtype)


def normal_like(x: Tensor) -> Tensor:
    """Drawn contiguously, which is several times faster on a CPU, and then viewed in x's memory order."""
    order = sorted(range(x.ndim), key=lambda dim: -x.stride()[dim])
    noise = torch.randn([x.shape[dim] for dim in order], device=x.device)
    return noise.permute([order.index(dim) for dim in range(x.ndim)])
