"""Train and score cells, through the same commands that a user would type."""

import gc
import io
import shlex
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass

import click

from dnnlib import UserError
from dnnlib.util import format_time, set_torch_defaults, try_lock
from reproduction.cells import Cell, Selection, Values
from reproduction.data import DataRoot
from reproduction.tables import Flags, spell_flags
from training import history

SCORING_SHARES = ("--gpus", "--device")  # The machine's flags that calc_metrics.py takes too.
NAMING_WEIGHTS = ("--cfg", "--features", "--features-weights", "--resume", "--metrics", "--dinov2")


@dataclass(frozen=True)
class Runner:
    selection: Selection
    data: DataRoot
    machine: Flags  # How to run, which is no part of a recipe.
    train: click.Command
    calc_metrics: click.Command

    def pending(self) -> list[Cell]:
        return [cell for cell in self.selection.cells() if cell.result() is None]

    def data_complaint(self, cells: Sequence[Cell]) -> str | None:
        return self.data.complaint((cell.dataset for cell in cells), exact=self.selection.scale == "full")

    def train_flags(self, cell: Cell) -> Flags:
        return (
            cell.train_flags(self.data.path(cell.dataset), subset=self.data.folder is not None) | self.machine
        )

    def score_flags(self, cell: Cell) -> Flags:
        return cell.score_flags() | {
            name: self.machine[name] for name in SCORING_SHARES if name in self.machine
        }

    def describe(self, cells: Sequence[Cell]) -> Iterator[str]:
        """A shell script's lines."""
        for cell in cells:
            yield f"# {' '.join(str(cell).split())}"
            yield shlex.join(["python", "train.py", *spell_flags(self.train_flags(cell))])
            if cell.row.score:
                yield shlex.join(["python", "calc_metrics.py", *spell_flags(self.score_flags(cell))])
        lengths = {cell.run_dir: cell.kimg for cell in cells}
        total = f"{sum(lengths.values()):,.3f}".rstrip("0").rstrip(".")
        share = f"{len(cells)} of {len(self.selection.cells())}"
        yield f"# {share} cells to do: {len(lengths)} runs, {total} kimg in total"

    def prepare(self, cells: Sequence[Cell]) -> None:
        """Whatever would stop a cell days from now, or on a node without a network, stops the table here."""
        set_torch_defaults()
        if complaint := self.data_complaint(cells):
            raise UserError(complaint)
        fetched = set()
        with redirect_stdout(io.StringIO()):
            for cell in {cell.row.id: cell for cell in cells}.values():
                flags = self.train_flags(cell)
                detectors = {name: value for name, value in cell.row.score.items() if name in NAMING_WEIGHTS}
                try:
                    _call(self.train, flags | {"--dry-run": None})
                    _parse(self.calc_metrics, self.score_flags(cell))
                    for command, asked in ((self.train, flags), (self.calc_metrics, detectors)):
                        weights = (command, *(asked.get(name) for name in NAMING_WEIGHTS))
                        if asked and weights not in fetched:
                            _call(command, asked | {"--prefetch": None})
                            fetched.add(weights)
                except UserError as error:
                    raise UserError(f"{cell}: {error}") from error

    def run(self, cells: Sequence[Cell]) -> None:
        """A cell that fails does not hold up the others."""
        from training.stopping import StopRequest  # Imports torch.

        failed = []
        with StopRequest().listening():
            for number, cell in enumerate(cells, 1):
                heading, start = f"[{number}/{len(cells)}] {cell}", time.monotonic()
                # Several jobs can share a table: each takes the runs that no other holds.
                lock = try_lock(cell.run_dir.parent, f".{cell.run_dir.name}.lock")
                with lock or nullcontext():
                    if lock is None or cell.result() is not None:
                        print(f"{heading}: {'done by' if lock else 'left to'} another job", flush=True)
                        continue
                    print(heading, flush=True)
                    try:
                        self._run_cell(cell)
                        print(f"  done in {format_time(time.monotonic() - start)}", flush=True)
                    except Exception as error:
                        cause = error if isinstance(error, UserError) else traceback.format_exc()
                        print(f"{heading} failed: {cause}", file=sys.stderr, flush=True)
                        failed.append(cell)
                gc.collect()  # Networks and graphs hold each other, and the next cell needs their memory.
        if failed:
            raise UserError(f"{len(failed)} of {len(cells)} cells failed, the first being {failed[0]}")

    def _run_cell(self, cell: Cell) -> None:
        with redirect_stdout(io.StringIO() if self.selection.scale == "smoke" else sys.stdout):
            _call(self.train, self.train_flags(cell))
            values: Values = {key: [value] for key, value in history.summary(cell.run_dir).items()}
            if cell.row.score:
                quiet: Flags = {"--verbose": "0"} if self.selection.scale == "smoke" else {}
                _call(self.calc_metrics, self.score_flags(cell) | quiet)
        for *_, line in history.metric_lines(cell.score_dir).values():
            values |= line.get("results_each") or {key: [value] for key, value in line["results"].items()}
        cell.finish(values)


def _call(command: click.Command, flags: Flags) -> None:
    """In this process, since importing torch takes longer than a small cell does."""
    with _parse(command, flags) as context:
        click.Command.invoke(command, context)  # Not ours, which would print the error and exit.


def _parse(command: click.Command, flags: Flags) -> click.Context:
    try:
        return command.make_context(command.name, spell_flags(flags))
    except click.UsageError as error:
        raise UserError(error.format_message()) from error
