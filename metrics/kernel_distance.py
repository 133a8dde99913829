"""Kernel Inception distance (Bińkowski et al., ICLR 2018): the unbiased MMD² under a cubic kernel."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

SUBSETS = 100
SUBSET_SIZE = 1000
LARGEST_KERNEL = 25_000_000  # Entries; 200 MB.
BLOCK = 2048


def kernel_distance(fakes: Tensor, reals: Tensor, seed: int, device: torch.device) -> float:
    size = min(SUBSET_SIZE, len(fakes), len(reals))
    random = np.random.RandomState(seed % 2**32)
    draws = [[random.choice(len(x), size, replace=False) for x in (fakes, reals)] for _ in range(SUBSETS)]
    fake_subsets, real_subsets = torch.from_numpy(np.array(draws)).unbind(1)  # [SUBSETS, size]

    kernel = partial(_cubic_kernel, device=device)

    def mean_kernel(x: Tensor, x_subsets: Tensor, y: Tensor, y_subsets: Tensor, within: bool) -> float:
        """The mean over each subset's pairs, leaving out a point's pair with itself."""
        pairs = zip(x_subsets, y_subsets, strict=True)
        if len(x) * len(y) <= LARGEST_KERNEL:  # The subsets of a small set overlap, so compute it once.
            whole = kernel(x, y)
            blocks = (whole[rows][:, columns] for rows, columns in pairs)
        else:
            blocks = (kernel(x[rows], y[columns]) for rows, columns in pairs)
        total = sum(block.sum() - block.trace() if within else block.sum() for block in blocks)
        return float(total) / (SUBSETS * size * (size - 1 if within else size))

    return (
        mean_kernel(fakes, fake_subsets, fakes, fake_subsets, within=True)
        + mean_kernel(reals, real_subsets, reals, real_subsets, within=True)
        - 2 * mean_kernel(fakes, fake_subsets, reals, real_subsets, within=False)
    )


def whole_kernel_distance(fakes: Tensor, reals: Tensor, device: torch.device) -> float:
    """Over all pairs. Subsets as small as a few dozen reals would only add noise."""

    def total(x: Tensor, y: Tensor) -> float:
        return sum(float(_cubic_kernel(a, b, device).sum()) for a in x.split(BLOCK) for b in y.split(BLOCK))

    def within(x: Tensor) -> float:
        own = float(((x.double().square().mean(1) + 1) ** 3).sum())
        return (total(x, x) - own) / (len(x) * (len(x) - 1))

    return within(fakes) + within(reals) - 2 * total(fakes, reals) / (len(fakes) * len(reals))


def _cubic_kernel(x: Tensor, y: Tensor, device: torch.device) -> Tensor:
    return (x.to(device).double() @ y.to(device).double().T / x.shape[1] + 1) ** 3
