"""Precision and recall (Kynkäänniemi et al., NeurIPS 2019): how much of each set lies in the other's."""

import torch
from torch import Tensor

from metrics.neighbours import ROW_BLOCK, nearest, squared_distances
from metrics.ranks import in_blocks

NEIGHBOURS = 3
ROUNDING = 1e-5  # A bound on float32's error in a distance², relative to the point's norm².


def precision_recall(fakes: Tensor, reals: Tensor, verbose: bool = False) -> dict[str, float]:
    fake_radii, real_radii = _squared_radii(fakes, verbose), _squared_radii(reals, verbose)

    def compare(indices: range) -> tuple[int, Tensor]:
        """How many of these fakes lie in a real's ball, and which reals lie in one of theirs."""
        rows = slice(indices.start, indices.stop)
        precise = fakes.new_zeros(len(indices), dtype=torch.bool)
        recalled = reals.new_zeros(len(reals), dtype=torch.bool)
        for columns, distances in squared_distances(fakes[rows], reals):
            precise |= (distances <= real_radii[columns]).any(1)
            recalled[columns] = (distances <= fake_radii[rows, None]).any(0)
        return int(precise.sum()), recalled.cpu()

    precise, recalled = 0, torch.zeros(len(reals), dtype=torch.bool)
    for count, mask in in_blocks(compare, len(fakes), ROW_BLOCK, "Precision and recall", verbose):
        precise += count
        recalled |= mask
    return {"precision": precise / len(fakes), "recall": int(recalled.sum()) / len(reals)}


def _squared_radii(points: Tensor, verbose: bool) -> Tensor:
    radii = nearest(points, points, NEIGHBOURS + 1, verbose)[0][:, -1]  # The first is the point itself.
    # A point with three duplicates has radius 0, and rounding must not put a further copy outside it.
    norms = torch.cat([block.float().square().sum(1) for block in points.split(ROW_BLOCK)])
    return radii.to(points.device).maximum(norms * ROUNDING)
