"""The one overfitting controller, which ADA, Diffusion-GAN, DANI and QADDRS all follow."""

import torch
from torch import Tensor, nn

from frugan_core.ranks import all_gather

INTERVAL = 4  # Iterations between moves of p.


def signs(logits: Tensor) -> Tensor:
    """±1, with sign(0) = +1."""
    return torch.where(logits >= 0, 1.0, -1.0)


class OverfittingController(nn.Module):
    """Raises p while D is too sure of the reals, and lowers it otherwise.

    η is the mean sign of D's logits on reals. `batch_size` is the total over all ranks, and p can
    cross from 0 to 1 in `kimg` thousand images. All state is on the device and equal on all ranks.
    """

    p: Tensor
    eta: Tensor
    sign_sum: Tensor
    observations: Tensor
    iterations: Tensor

    def __init__(self, batch_size: int, target: float = 0.6, kimg: float = 500) -> None:
        super().__init__()
        self.target = target
        self.step_size = INTERVAL * batch_size / (1000 * kimg)
        for name in ("p", "eta", "sign_sum", "observations"):
            self.register_buffer(name, torch.zeros(()))
        self.register_buffer("iterations", torch.zeros((), dtype=torch.int64))

    def update(self, real_logits: Tensor) -> None:
        """Call once per iteration with D's logits on every real, rejected or not."""
        self.observe(real_logits)
        self.step()

    def observe(self, real_logits: Tensor) -> None:
        """Call once per accumulation round."""
        self.sign_sum += all_gather(signs(real_logits).mean()[None]).mean()
        self.observations += 1

    def step(self) -> None:
        self.iterations += 1
        due = (self.iterations % INTERVAL == 0) & (self.observations > 0)  # D may not have begun yet.
        self.eta.copy_(torch.where(due, self.sign_sum / self.observations, self.eta))
        self.p.add_(due * torch.sign(self.eta - self.target), alpha=self.step_size).clamp_(0, 1)
        self.sign_sum *= ~due
        self.observations *= ~due
