"""A table's finished cells as means and deviations, beside the published values."""

import statistics
from dataclasses import dataclass

from dnnlib import UserError
from frugan.reproduction.cells import Selection
from frugan.reproduction.tables import DataSet, Row


@dataclass(frozen=True)
class Entry:
    row: Row
    dataset: DataSet
    quantity: str
    runs: int
    samples: list[float]  # One for each run; with a single run, one for each evaluation.

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.samples) if self.samples else None

    @property
    def deviation(self) -> float | None:
        if len(self.samples) < 2:
            return None
        mean = statistics.fmean(self.samples)  # statistics.stdev fails on a score that is not finite.
        return (sum((x - mean) ** 2 for x in self.samples) / (len(self.samples) - 1)) ** 0.5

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
            known = selection.results(own[0].row, own[0].dataset)[0]
            raise UserError(f"{own[0].row.name} has no result {key!r}; it has {', '.join(known)}")
    return table


def _entries(selection: Selection, row: Row, dataset: DataSet) -> list[Entry]:
    runs, found = selection.results(row, dataset), []
    for quantity, key in selection.table.quantities.items():
        having = [values[key] for values in runs if key in values]
        samples = having[0] if len(having) == 1 else [statistics.fmean(each) for each in having]
        found.append(Entry(row, dataset, quantity, len(runs), samples))
    return found
