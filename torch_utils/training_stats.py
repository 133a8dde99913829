"""Count, mean and deviation of named values, summed on the device and read once per tick."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from torch_utils import distributed

Summary = dict[str, dict[str, float]]  # NVIDIA's shape: name → num, mean, std.


def moments(values: Iterable[Tensor]) -> Tensor:
    """[len(values), 3]: the count, sum and sum of squares of each tensor's finite entries."""
    rows = []
    for value in values:
        flat = value.detach().flatten().double()
        finite = flat.isfinite()
        flat = torch.where(finite, flat, 0)
        rows.append(torch.stack([finite.double(), flat, flat.square()]).sum(1))
    return torch.stack(rows)


def single(value: float) -> dict[str, float]:
    return {"num": 1, "mean": float(value), "std": 0.0}


class Collector:
    def __init__(self) -> None:
        self.totals: dict[str, list[float]] = {}  # On the host, over all ranks; part of the training state.
        self._pending: dict[tuple[str, ...], Tensor] = {}

    def add(self, names: Sequence[str], rows: Tensor) -> None:
        """Add `moments` in place, with no host read. A graph may replay this once it has run."""
        key = tuple(names)
        if key not in self._pending:
            self._pending[key] = torch.zeros_like(rows)
        self._pending[key] += rows

    def discard_pending(self) -> None:
        for rows in self._pending.values():
            rows.zero_()

    def synchronise(self) -> None:
        """Move every rank's sums into `totals`. All ranks call this together."""
        for names, rows in self._pending.items():
            for name, row in zip(names, distributed.sum_(rows).tolist(), strict=True):
                self.totals[name] = [
                    a + b for a, b in zip(self.totals.get(name, [0, 0, 0]), row, strict=True)
                ]
        self.discard_pending()

    def take(self) -> Summary:
        """Everything since the last call."""
        self.synchronise()
        summary = {}
        for name, (count, total, squares) in self.totals.items():
            if count:
                mean = total / count
                deviation = math.sqrt(max(squares / count - mean**2, 0))
                summary[name] = {"num": int(count), "mean": mean, "std": deviation}
        self.totals = {}
        return summary
