"""A table's finished cells as means and deviations, beside the published values and each row's baseline."""

import statistics
from dataclasses import dataclass

from dnnlib import UserError
from frugan.reproduction import intervals
from frugan.reproduction.cells import Selection, Values
from frugan.reproduction.tables import DataSet, Row


@dataclass(frozen=True)
class Entry:
    row: Row
    dataset: DataSet
    quantity: str
    runs: int
    samples: list[float]  # One for each run; with a single run, one for each evaluation.
    by_seed: dict[int, float]
    baseline: Row | None
    changes: dict[int, float]  # From the baseline, for the seeds that both have.

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.samples) if self.samples else None

    @property
    def deviation(self) -> float | None:
        return intervals.deviation(self.samples) if len(self.samples) > 1 else None

    @property
    def change(self) -> float | None:
        return statistics.fmean(self.changes.values()) if self.changes else None

    @property
    def margin(self) -> float | None:
        """Half the width of the 95% interval around `change`."""
        return intervals.half_width(list(self.changes.values()))

    @property
    def published(self) -> float | None:
        return self.row.published.get((self.quantity, self.dataset.name))

    @property
    def difference(self) -> float | None:
        return None if self.mean is None or self.published is None else self.mean - self.published


def entries(selection: Selection) -> list[list[Entry]]:
    """For each row, each data set's quantities in turn."""
    table = [
        [entry for dataset in selection.datasets for entry in _entries(selection, row, dataset)]
        for row in selection.rows
    ]
    for quantity, key in selection.table.quantities.items():
        # A row may lack another's own statistic. One that all lack is misspelt.
        own = [entry for row in table for entry in row if entry.quantity == quantity]
        if (
            all(entry.runs for entry in own)
            and not any(entry.samples for entry in own)
            and selection.rows == selection.table.rows
        ):
            known = next(iter(selection.results(own[0].row, own[0].dataset).values()))
            raise UserError(f"{own[0].row.name} has no result {key!r}; it has {', '.join(known)}")
    return table


def _entries(selection: Selection, row: Row, dataset: DataSet) -> list[Entry]:
    baseline = next((each for each in selection.table.rows if each.id == row.baseline), None)
    runs, others = selection.results(row, dataset), selection.results(baseline, dataset) if baseline else {}
    found = []
    for quantity, key in selection.table.quantities.items():
        own, theirs = _means(runs, key), _means(others, key)
        samples = runs[next(iter(own))][key] if len(own) == 1 else list(own.values())
        changes = {seed: value - theirs[seed] for seed, value in own.items() if seed in theirs}
        found.append(Entry(row, dataset, quantity, len(runs), samples, own, baseline, changes))
    return found


def _means(runs: dict[int, Values], key: str) -> dict[int, float]:
    return {seed: statistics.fmean(values[key]) for seed, values in runs.items() if key in values}
