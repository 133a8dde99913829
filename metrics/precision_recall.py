"""Precision and recall (Kynkäänniemi et al., NeurIPS 2019): how much of each set lies in the other's."""

import torch
from torch import Tensor

from metrics.neighbours import ROW_BLOCK, squared_distances, squared_radii
from metrics.ranks import in_blocks

NEIGHBOURS = 3


def precision_recall(fakes: Tensor, reals: Tensor, verbose: bool = False) -> dict[str, float]:
    fake_radii, real_radii = (squared_radii(each, NEIGHBOURS, verbose) for each in (fakes, reals))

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
