"""The noise injection itself, for any training loop."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from frugan_core.diffusion import ForwardDiffusion

MAX_CHANCE = 0.75


@dataclass(frozen=True)
class NoiseInjection:
    """Call on every input of D, real or fake, with the controller's p.

    The two adaptive strategies can be switched off for ablation: `fixed_p` replaces p in the gate
    and the multiplier, and `fixed_steps` replaces T.
    """

    process: ForwardDiffusion = field(default_factory=ForwardDiffusion)
    fixed_p: float | None = None
    fixed_steps: int | None = None

    def __post_init__(self) -> None:
        if self.fixed_steps is not None and not 1 <= self.fixed_steps <= self.process.t_max:
            raise ValueError(f"fixed_steps must be from 1 to {self.process.t_max}, not {self.fixed_steps}")

    def steps(self, p: Tensor) -> Tensor:
        return self.process.steps(p) if self.fixed_steps is None else torch.full_like(p, self.fixed_steps)

    def __call__(self, x: Tensor, p: Tensor) -> Tensor:
        steps = self.steps(p)
        # A copy, since the controller may move p in place before the backward pass reads it.
        p = p.clone() if self.fixed_p is None else torch.full_like(p, self.fixed_p)
        t = self.process.draw_t(x, steps, p.clamp(max=MAX_CHANCE))
        return x + p * self.process.diffuse(x, t, steps)  # Eq. 8
