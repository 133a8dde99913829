"""A cell is one row on one data set with one seed: its folder, its commands and its result."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from dnnlib import UserError, atomic_path
from dnnlib.addresses import without_secrets
from frugan.reproduction import smoke
from frugan.reproduction.tables import DataSet, Flags, Row, Table, spell_flags

SCALES = ("full", "smoke")
SCORING_SEED = 1_000_000  # Not training's, which chose the snapshot and would flatter it.

Values = dict[str, list[float]]  # Each quantity, once for each evaluation.
Named = TypeVar("Named", Row, DataSet)
Part = TypeVar("Part")


@dataclass(frozen=True)
class Cell:
    row: Row
    dataset: DataSet
    seed: int
    run_dir: Path

    def __str__(self) -> str:
        return f"{self.row.name} on {self.dataset.name}, seed {self.seed}"

    @property
    def kimg(self) -> float:
        """0 where the length is a time."""
        timed = self.row.train.get("--minutes") or self.row.preset.minutes
        return float(self.row.train.get("--kimg") or (0 if timed else self.row.preset.kimg))

    @property
    def score_dir(self) -> Path:
        return self.run_dir / f"scores-{_digest(self.row.score)}"

    def train_flags(self, data: Path, subset: bool = True) -> Flags:
        flags: Flags = {"--run-dir": str(self.run_dir), "--data": str(data), "--seed": str(self.seed)}
        if subset and self.dataset.subset:
            flags["--subset"] = str(self.dataset.subset)
        return self.row.as_published | flags

    def score_flags(self) -> Flags:
        place: Flags = {"--network": str(self.run_dir), "--outdir": str(self.score_dir)}
        return self.row.score | place | {"--seed": str(SCORING_SEED)}

    def result(self) -> Values | None:
        """None until the cell is finished."""
        return self._recorded(lambda r: {key: [float(x) for x in each] for key, each in r["values"].items()})

    def data_hash(self) -> str | None:
        return self._recorded(lambda record: str(record["data_hash"]))

    def _recorded(self, part: Callable[[Any], Part]) -> Part | None:
        path = self.score_dir / "result.json"
        try:
            return part(json.loads(path.read_bytes()))
        except FileNotFoundError:
            return None
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise UserError(
                f"cannot read {path} ({error!r}); delete it, and the cell is scored again"
            ) from error

    def finish(self, values: Values, machine: Flags, data_hash: str) -> None:
        record = {
            "train": spell_flags(
                {name: value and without_secrets(value) for name, value in self.row.train.items()}
            ),
            "score": spell_flags(self.row.score),
            "machine": spell_flags(machine),
            "data_hash": data_hash,
            "values": values,
        }
        self.score_dir.mkdir(exist_ok=True)
        with atomic_path(self.score_dir / "result.json") as partial:
            partial.write_text(json.dumps(record, indent=2) + "\n")


@dataclass(frozen=True)
class Selection:
    """The part of a table that a command is about."""

    table: Table  # Shrunk already, if the scale says so.
    scale: str
    outdir: Path
    rows: list[Row]
    datasets: list[DataSet]
    seeds: list[int] | None  # None for the table's own.

    @staticmethod
    def of(
        table: Table,
        scale: str,
        outdir: Path,
        rows: Sequence[str] | None = None,
        datasets: Sequence[str] | None = None,
        seeds: Sequence[int] | None = None,
    ) -> "Selection":
        table = smoke.shrink(table) if scale == "smoke" else table
        return Selection(
            table,
            scale,
            outdir.absolute(),
            _pick(table, "row", {row.id: row for row in table.rows}, rows),
            _pick(table, "data set", {each.name: each for each in table.datasets}, datasets),
            None if seeds is None else sorted(set(seeds)),
        )

    @property
    def planned_seeds(self) -> list[int]:
        return self.seeds or list(range(self.table.runs))

    def cells(self) -> list[Cell]:
        """Seed by seed, so that an unfinished table compares like with like."""
        return [
            self.cell(row, dataset, seed)
            for seed in self.planned_seeds
            for dataset in self.datasets
            for row in self.rows
        ]

    def cell(self, row: Row, dataset: DataSet, seed: int) -> Cell:
        collection = self.table.collection + ("-smoke" if self.scale == "smoke" else "")
        recipe = f"{row.recipe}-{_digest([row.train, dataset.subset, *row.own_sources])}"
        return Cell(row, dataset, seed, self.outdir / collection / dataset.name / recipe / f"seed{seed}")

    def results(self, row: Row, dataset: DataSet) -> dict[int, Values]:
        """By seed. Of the planned ones only, though another table may have trained more of this recipe."""
        found = {seed: self.cell(row, dataset, seed).result() for seed in self.planned_seeds}
        return {seed: values for seed, values in found.items() if values is not None}


def _digest(settings: object) -> str:
    """Part of a folder's name, so that a changed recipe never passes for finished."""
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]


def _pick(table: Table, kind: str, known: dict[str, Named], wanted: Sequence[str] | None) -> list[Named]:
    """Each of `wanted` is one name, whatever it holds, or else a list of names with commas."""
    if not wanted:
        return list(known.values())
    wanted = [
        name for text in wanted for name in ([text] if text in known else map(str.strip, text.split(",")))
    ]
    for name in wanted:
        if name not in known:
            raise UserError(f"{table.name} has no {kind} {name!r}; choose from {', '.join(known)}")
    return [each for name, each in known.items() if name in wanted]
