"""Compare runs on one page, or in one figure."""

from pathlib import Path

import click

from dnnlib import UserError
from dnnlib.cli import Command
from dnnlib.flags import CommaList, UserPath


@click.command(cls=Command)
@click.argument("runs", nargs=-1, required=True, type=UserPath())
@click.option(
    "--out",
    type=UserPath(dir_okay=False),
    default="report.html",
    show_default=True,
    help="A page (.html), or a figure (.pdf, .svg, .png).",
)
@click.option("--curves", type=CommaList(), help="A figure's panels, as in fd_dinov2,Loss/scores/gap.")
def main(runs: tuple[Path, ...], out: Path, curves: tuple[str, ...] | None) -> None:
    """Compare RUNS. A folder of runs names them all, and those that differ only in seed make one curve.

    \b
    python report.py runs/with-dani runs/without --out=comparison.html
    python report.py runs --out=curves.pdf
    """
    if out.suffix.lower() in (".pdf", ".svg", ".png"):
        from training.report.figure import write_figure

        write_figure(runs, out, curves)
    elif out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out must end in .html, .pdf, .svg or .png, and {out} does not")
    elif curves is not None:
        raise UserError("--curves is for a figure; a page has them all")
    else:
        from training.report.page import write_report

        write_report(runs, out)
    print(f"Wrote {out}")


if __name__ == "__main__":
    main()
