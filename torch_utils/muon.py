"""Muon (Jordan et al., 2024): each step is the momentum with its singular values set to about 1.

PyTorch's always iterates in bfloat16, which many CPUs only emulate.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torch_utils.precision import has_bf16

QUINTIC = (3.4445, -4.775, 2.0315)  # Its paper's, which lifts small singular values fastest.
ITERATIONS = 4
TINY = 1e-12


def orthogonalised(matrix: Tensor) -> Tensor:
    """By Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    x = (matrix / (matrix.norm() + TINY)).to(torch.bfloat16 if has_bf16(matrix.device) else torch.float32)
    for iteration in range(ITERATIONS):
        gram = x @ x.T
        if iteration == 0:  # A tighter bound on the largest singular value saves an iteration.
            bound = gram.float().norm() + TINY
            gram, x = gram / bound, x * bound.rsqrt()
        x = torch.addmm(
            x, torch.addmm(gram, gram, gram, beta=QUINTIC[1], alpha=QUINTIC[2]), x, beta=QUINTIC[0]
        )
    return x


class Muon(torch.optim.Optimizer):
    """A weight is a matrix of its first axis by the rest. `lr` is the root mean square of a step."""

    def __init__(self, params: Iterable[Tensor], lr: float, momentum: float = 0.85) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if not (state := self.state[weight]):
                    state["momentum_buffer"] = torch.zeros_like(weight)
                velocity = state["momentum_buffer"].lerp_(weight.grad, 1 - group["momentum"])
                direction = orthogonalised(weight.grad.lerp(velocity, group["momentum"]).flatten(1))
                weight.flatten(1).sub_(direction, alpha=group["lr"] * max(direction.shape) ** 0.5)
