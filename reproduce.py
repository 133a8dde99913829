"""Reproduce a table of the DANI or QADDRS paper."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import calc_metrics
import train
from dnnlib import UserError
from dnnlib.cli import Command, Group
from dnnlib.flags import UserPath
from dnnlib.program import spelling
from frugan.inference.options import NumberList
from frugan.reproduction import commands
from frugan.reproduction.cells import SCALES, Selection
from frugan.reproduction.data import DataRoot
from frugan.reproduction.formats import FORMATS
from frugan.reproduction.runner import Runner
from frugan.reproduction.tables import find_table
from training.settings.flags import EXECUTION

FOLDER = UserPath(file_okay=False)
MACHINE = [each for each in EXECUTION if each.name in ("device", "gpus", "batch_gpu", "precision", "compile")]


def table_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--seeds", type=NumberList(), help="As in 0,2-4.  [default: the table's]"),
        click.option("--datasets", multiple=True, metavar="LIST", help="Only these data sets."),
        click.option(
            "--rows", multiple=True, metavar="LIST", help="Only these rows, as `list TABLE` names them."
        ),
        click.option(
            "--outdir", type=FOLDER, default="reproduced", show_default=True, help="Holds the runs."
        ),
        click.argument("table"),
    ):
        command = option(command)
    return command


@click.group(cls=Group)
def main() -> None:
    """Reproduce a table of the DANI or QADDRS paper. TABLE is a name from `list`, or a recipe file.

    \b
    python reproduce.py run qaddrs-1 --scale=smoke
    python reproduce.py run qaddrs-1 --data-root=datasets --slurm
    python reproduce.py report qaddrs-1 --format=latex
    """


@main.command("list", cls=Command)
@click.argument("table", required=False)
def list_tables(table: str | None) -> None:
    """List the tables, or one table's rows, flags and data."""
    print(*(commands.details(find_table(table)) if table else commands.overview()), sep="\n")


@main.command(cls=Command)
@table_options
@click.option("--data-root", type=FOLDER, help="Holds the data sets.  [default: datasets; drawn for smoke]")
@click.option("--scale", type=click.Choice(SCALES), default="full", help="smoke takes minutes on a CPU.")
@click.option("-n", "--dry-run", is_flag=True, help="Print the commands and the total kimg, and stop.")
@click.option("--slurm", is_flag=True, help="Submit the runs as a job array that requeues itself.")
@click.option("--sbatch", metavar="OPTIONS", help="For sbatch, as in '--partition=gpu --time=24:00:00'.")
def run(
    table: str,
    scale: str,
    data_root: Path | None,
    dry_run: bool,
    slurm: bool,
    sbatch: str | None,
    **flags: Any,
) -> None:
    """Train and score a table's cells. It skips finished ones and continues broken ones."""
    if sbatch is not None and not slurm:
        raise UserError("--sbatch would have no effect: it needs --slurm")
    try:
        sbatch_options = shlex.split(sbatch or "") if slurm else None
    except ValueError as error:
        raise UserError(f"--sbatch is not a list of options: {error}") from error
    given = {option.name: flags.pop(str(option.name)) for option in MACHINE}
    machine: Any = {spelling(str(name)): str(value) for name, value in given.items() if value is not None}
    data_root = data_root or (Path("datasets") if scale == "full" else None)
    data = DataRoot(data_root and data_root.absolute())
    runner = Runner(
        Selection.of(find_table(table), scale, **flags), data, machine, train.main, calc_metrics.main
    )
    commands.run(runner, dry_run, sbatch_options)


run.params += MACHINE


@main.command(cls=Command)
@table_options
@click.option("--scale", type=click.Choice(SCALES), help="[default: full, unless only smoke has results]")
@click.option("--format", "style", type=click.Choice(list(FORMATS)), default="markdown", show_default=True)
@click.option("--each-seed", is_flag=True, help="Also list every seed, with its change from the baseline.")
def report(table: str, **flags: Any) -> None:
    """Print a table's results beside the published ones and the baselines. Unfinished cells stay empty."""
    print(commands.report(find_table(table), **flags), end="")


if __name__ == "__main__":
    main()
