"""Density and coverage (Naeem et al., ICML 2020). Only reals have balls, so no stray sample inflates one."""

import torch
from torch import Tensor

from metrics.neighbours import ROW_BLOCK, squared_distances, squared_radii
from metrics.ranks import in_blocks

NEIGHBOURS = 5


def density_coverage(fakes: Tensor, reals: Tensor, verbose: bool = False) -> dict[str, float]:
    radii = squared_radii(reals, NEIGHBOURS, verbose)

    def count(indices: range) -> Tensor:
        """How many of these fakes lie in each real's ball."""
        blocks = squared_distances(fakes[indices.start : indices.stop], reals)
        return torch.cat([(distances < radii[columns]).sum(0) for columns, distances in blocks]).cpu()

    inside = torch.stack(list(in_blocks(count, len(fakes), ROW_BLOCK, "Density and coverage", verbose))).sum(
        0
    )
    return {
        "density": int(inside.sum()) / (NEIGHBOURS * len(fakes)),
        "coverage": int(inside.count_nonzero()) / len(reals),
    }
