"""What `reproduce.py list`, `run` and `report` do."""

import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dnnlib import UserError
from frugan.reproduction import slurm, smoke
from frugan.reproduction.cells import SCALES, Selection
from frugan.reproduction.formats import FORMATS, markdown
from frugan.reproduction.runner import Runner
from frugan.reproduction.tables import Table, built_in_tables, spell_flags


def overview() -> Iterator[str]:
    yield f"{'Table':<16}{'Cells':>6}{'kimg':>12}  Content"
    for table in built_in_tables().values():
        cells = Selection.of(table, "full", Path()).cells()
        kimg = sum({cell.run_dir: cell.kimg for cell in cells}.values())
        yield f"{table.name:<16}{len(cells):>6}{f'{kimg:,.0f}' if kimg else 'timed':>12}  {table.title}"


def details(table: Table) -> Iterator[str]:
    yield f"{table.name}: {table.title}"
    yield f"Data sets: {', '.join(dataset.name for dataset in table.datasets)}"
    yield f"Seeds: {', '.join(map(str, range(table.runs)))}"
    for row in table.rows:
        yield f"\n{row.id}: {row.name}\n  train.py {shlex.join(spell_flags(row.as_published))}"
        if row.score:
            yield f"  calc_metrics.py {shlex.join(spell_flags(row.score))}"
    if table.choices:
        yield "\nWhat was left to us:"
    yield from (f"- {choice}" for choice in table.choices)
    yield from (f"\n{source}" for source in dict.fromkeys(each.source for each in table.datasets) if source)


def run(runner: Runner, dry_run: bool, sbatch: Sequence[str] | None) -> None:
    """`sbatch` holds its options if the cells go to SLURM."""
    cells, selection = runner.pending(), runner.selection
    if selection.scale == "smoke":
        print(f"# {smoke.LABEL}", file=sys.stderr)
    if dry_run:
        lines = list(runner.describe(cells))
        print(
            *([slurm.job_script(runner, cells), lines[-1]] if cells and sbatch is not None else lines),
            sep="\n",
        )
        if complaint := runner.data_complaint(cells):
            print(f"Note: {complaint}", file=sys.stderr)
        return
    if cells:
        runner.prepare(cells)
        if sbatch is not None:
            print(slurm.submit(runner, cells, sbatch))
            return
    print(f"{len(cells)} of {len(selection.cells())} cells to do, in {selection.outdir}", flush=True)
    if cells:
        runner.run(cells)
    print(f"\n{markdown(selection)}", end="")


def report(table: Table, scale: str | None, outdir: Path, style: str, each_seed: bool, **filters: Any) -> str:
    """With no `scale`, the full one, unless only a smoke test has results."""
    if not outdir.is_dir():
        raise UserError(f"there is no folder {outdir}; give --outdir as it was given to run")
    selections = [Selection.of(table, each, outdir, **filters) for each in ([scale] if scale else SCALES)]
    with_results = (
        each for each in selections for row in each.rows for data in each.datasets if each.results(row, data)
    )
    return FORMATS[style](next(with_results, selections[0]), each_seed)
