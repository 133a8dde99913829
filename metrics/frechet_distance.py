"""The Fréchet distance between Gaussians fitted to two sets of features (Heusel et al., NeurIPS 2017).

A fit is one float64 matrix: the mean, then the rows of a factor F of the covariance, Σ = FᵀF, with
divisor n. F has min(n, d) rows or more, so a small set is never blown up to d × d.
"""

import torch
from torch import Tensor

BLOCK = 8192  # The most rows that wait to be folded into the covariance.


class GaussianFit:
    """Accumulates features batch by batch, in memory that does not grow with their number."""

    def __init__(self) -> None:
        self.count = 0
        self.waiting: list[Tensor] = []
        # Sums are taken about the first row, so that a large mean costs no precision.
        self.origin = self.total = self.scatter = torch.zeros((), dtype=torch.float64)

    def add(self, rows: Tensor) -> None:
        if not self.count:
            self.origin = rows[0].double()
        for block in rows.split(BLOCK):
            shifted = block.double() - self.origin
            self.total = self.total + shifted.sum(0)
            self.count += len(block)
            self.waiting.append(shifted)
            if sum(map(len, self.waiting)) >= BLOCK:
                self._fold()

    def result(self) -> Tensor:
        shift = self.total / self.count
        if self.count < BLOCK:
            factor = (torch.cat(self.waiting) - shift) / self.count**0.5
        else:
            self._fold()
            variances, axes = torch.linalg.eigh(self.scatter / self.count - shift.outer(shift))
            factor = (axes * _roots(variances)).T
        return torch.cat([(self.origin + shift)[None], factor])

    def _fold(self) -> None:
        if self.waiting:
            rows = torch.cat(self.waiting)
            self.scatter, self.waiting = self.scatter + rows.T @ rows, []


def fit_gaussian(features: Tensor) -> Tensor:
    fit = GaussianFit()
    fit.add(features)
    return fit.result()


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """‖μ₁ − μ₂‖² + tr Σ₁ + tr Σ₂ − 2 tr (Σ₁Σ₂)^½, for two fits."""
    small, large = sorted((first[1:], second[1:]), key=len)
    if len(small) > small.shape[1]:
        small = torch.linalg.qr(small, mode="r").R  # The same Σ from d rows.
    # Σ₁Σ₂ has the non-zero eigenvalues of the symmetric (F₁F₂ᵀ)(F₁F₂ᵀ)ᵀ.
    cross = small @ large.T
    root_trace = _roots(torch.linalg.eigvalsh(cross @ cross.T)).sum()
    distance = (first[0] - second[0]).square().sum() + small.square().sum() + large.square().sum()
    return max(float(distance - 2 * root_trace), 0.0)


def _roots(eigenvalues: Tensor) -> Tensor:
    """Square roots, with rounding noise set to 0: the root of 10⁻¹⁶ would add 10⁻⁸ for each dimension."""
    noise = eigenvalues.max().abs() * torch.finfo(eigenvalues.dtype).eps * 10
    return eigenvalues.where(eigenvalues > noise, 0).sqrt()
