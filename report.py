"""Compare runs on one page."""

from pathlib import Path

import click

from dnnlib import UserError
from dnnlib.cli import Command
from dnnlib.flags import UserPath


@click.command(cls=Command)
@click.argument("runs", nargs=-1, required=True, type=UserPath())
@click.option("--out", type=UserPath(dir_okay=False), default="report.html", show_default=True)
def main(runs: tuple[Path, ...], out: Path) -> None:
    """Write the page that each run folder has, for several RUNS together. A folder of runs names them all.

    \b
    python report.py runs/with-dani runs/without --out=comparison.html
    """
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out must end in .html, and {out} does not")
    from training.report.page import write_report

    write_report(runs, out)
    print(f"Wrote {out}")


if __name__ == "__main__":
    main()
