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

from dnnlib import UserError, program
from dnnlib.console import format_time
from dnnlib.paths import set_torch_defaults, try_lock
from frugan.reproduction import machine
from frugan.reproduction.calling import call, carry_out
from frugan.reproduction.cells import Cell, Selection, Values
from frugan.reproduction.data import DataRoot
from frugan.reproduction.tables import Flags, own_sources, spell_flags
from training.run import history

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
        cells = self.selection.cells()
        for cell in cells:
            if (before := cell.data_hash()) and self.data.content_hash(cell.dataset) not in (None, before):
                raise UserError(
                    f"{cell.run_dir} was trained on other images than {self.data.path(cell.dataset)} holds; "
                    "give another --outdir"
                )
        return [cell for cell in cells if cell.result() is None]

    def data_complaint(self, cells: Sequence[Cell]) -> str | None:
        return self.data.complaint((cell.dataset for cell in cells), exact=self.selection.scale == "full")

    def machine_flags(self, cell: Cell) -> Flags:
        return machine.fit(cell.row, self.machine)

    def train_flags(self, cell: Cell) -> Flags:
        subset = self.data.folder is not None
        return cell.train_flags(self.data.path(cell.dataset), subset) | self.machine_flags(cell)

    def score_flags(self, cell: Cell) -> Flags:
        shared: Flags = {name: self.machine[name] for name in SCORING_SHARES if name in self.machine}
        return shared | cell.score_flags()

    def describe(self, cells: Sequence[Cell]) -> Iterator[str]:
        """A shell script's lines."""
        for cell in cells:
            yield f"# {' '.join(str(cell).split())}"
            yield shlex.join([*program.words("train"), *spell_flags(self.train_flags(cell))])
            if cell.row.score:
                yield shlex.join([*program.words("calc_metrics"), *spell_flags(self.score_flags(cell))])
        lengths = {cell.run_dir: cell.kimg - _kimg_done(cell) for cell in cells}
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
                    call(self.train, flags | {"--dry-run": None})
                    steps = [(self.train, flags)]
                    if cell.row.score:
                        call(self.calc_metrics, self.score_flags(cell) | {"--dry-run": None})
                        steps.append((self.calc_metrics, detectors))
                    for command, asked in steps:
                        weights = (command, *(asked.get(name) for name in NAMING_WEIGHTS))
                        if weights not in fetched:
                            call(command, asked | {"--prefetch": None})
                            fetched.add(weights)
                except UserError as error:
                    raise UserError(f"{cell}: {error}") from error

    def run(self, cells: Sequence[Cell]) -> None:
        """A cell that fails does not hold up the others."""
        from training.run.stopping import StopRequest  # Imports torch.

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
        if cell.row.own_sources != own_sources(cell.row.train):
            raise UserError("its own code has been edited since this command began; run the command again")
        with redirect_stdout(io.StringIO() if self.selection.scale == "smoke" else sys.stdout):
            carry_out(self.train, self.train_flags(cell))
            values: Values = {key: [value] for key, value in history.summary(cell.run_dir).items()}
            if cell.row.score:
                quiet: Flags = {"--verbose": "0"} if self.selection.scale == "smoke" else {}
                carry_out(self.calc_metrics, self.score_flags(cell) | quiet)
        for *_, line in history.metric_lines(cell.score_dir).values():
            values |= line.get("results_each") or {key: [value] for key, value in line["results"].items()}
        cell.finish(values, self.machine_flags(cell), str(self.data.content_hash(cell.dataset)))


def _kimg_done(cell: Cell) -> float:
    ticks = history.ticks(cell.run_dir)
    return min(ticks[-1]["Progress/kimg"], cell.kimg) if ticks else 0
