"""A pipe of your own: `--aug=diffaug,examples.dim:Dim(strength=0.3)`."""

import torch
from torch import Tensor

import frugan


class Dim(frugan.Pipe):
    """Fades each of D's inputs towards grey by a random amount, which grows as D overfits."""

    def __init__(self, strength: float = 0.5) -> None:
        super().__init__()
        self.strength = strength

    def forward(self, x: Tensor) -> Tensor:
        amount = self.strength * self.p * torch.rand(len(x), 1, 1, 1, device=x.device)
        return x * (1 - amount)

    def status(self) -> dict[str, Tensor]:
        return {"Dim/most": self.strength * self.p}
