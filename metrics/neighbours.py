"""Distances between two sets of features, in blocks, so that no n × n matrix is ever held."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from metrics.ranks import in_blocks

ROW_BLOCK = 1024
COLUMN_BLOCK = 8192
ROUNDING = 1e-5  # A bound on float32's error in a distance², relative to the point's norm².


def squared_distances(rows: Tensor, points: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield each block of `points` as a slice, with the float32 distances² [rows, block] to it."""
    rows = rows.float()
    row_norms = rows.square().sum(1, keepdim=True)
    for start in range(0, len(points), COLUMN_BLOCK):
        columns = slice(start, start + COLUMN_BLOCK)
        block = points[columns].float()
        distances = row_norms + torch.linalg.vecdot(block, block)
        yield columns, distances.addmm_(rows, block.T, alpha=-2).clamp_(min=0)


def nearest(probes: Tensor, points: Tensor, count: int, verbose: bool = False) -> tuple[Tensor, Tensor]:
    """The distances² and indices [probes, count] of each probe's nearest points, in order, on the CPU."""
    search = partial(_nearest_in_block, probes, points, count)
    distances, indices = zip(*in_blocks(search, len(probes), ROW_BLOCK, "Neighbours", verbose), strict=True)
    return torch.cat(distances), torch.cat(indices)


def _nearest_in_block(probes: Tensor, points: Tensor, count: int, rows: range) -> tuple[Tensor, Tensor]:
    distances, indices = [], []
    for columns, block in squared_distances(probes[rows.start : rows.stop], points):
        best = block.topk(min(count, block.shape[1]), largest=False)
        distances.append(best.values)
        indices.append(best.indices + columns.start)
    best = torch.cat(distances, dim=1).topk(count, largest=False)
    return best.values.cpu(), torch.cat(indices, dim=1).gather(1, best.indices).cpu()


def squared_radii(points: Tensor, neighbours: int, verbose: bool) -> Tensor:
    radii = nearest(points, points, neighbours + 1, verbose)[0][:, -1]  # The first is the point itself.
    # A point with that many duplicates has radius 0, and rounding must not put a further copy outside.
    norms = torch.cat([block.float().square().sum(1) for block in points.split(ROW_BLOCK)])
    return radii.to(points.device).maximum(norms * ROUNDING)
