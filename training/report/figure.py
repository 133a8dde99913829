"""A report's curves as one figure."""

from collections.abc import Sequence
from pathlib import Path

from dnnlib import UserError, outputs
from training.report import charts, drawing
from training.report.groups import group_runs
from training.report.runs import read_runs, reading

TRAILERS = {"pdf": "% {}\n", "svg": "<!-- {} -->\n", "png": ""}


def write_figure(folders: Sequence[Path], path: Path, keys: Sequence[str] | None) -> None:
    """`keys` chooses the charts and their order. The default is the metrics and the overfitting."""
    outputs.claim(path, "report")
    runs, kind, mark = read_runs(folders), path.suffix[1:].lower(), outputs.Mark("report")
    with reading(runs):
        groups = group_runs(runs)
        sections = charts.sections(groups)
    known = {chart.key: chart for section in sections.values() for chart in section}
    if not known:
        raise UserError("those runs have logged nothing yet")
    if unknown := [key for key in keys or () if key not in known]:
        raise UserError(f"those runs have no curve {unknown[0]!r}; choose from {', '.join(known)}")
    chosen = [known[key] for key in keys or ()] or sections["Metrics"] + sections["Overfitting"]
    metadata = {"Software": str(mark)} if kind == "png" else {}
    drawn = drawing.sheet(
        chosen or [*known.values()], [each.label for each in groups], kind, metadata=metadata
    )
    with outputs.replacing(path, "report") as partial:
        partial.write_bytes(drawn + TRAILERS[kind].format(mark).encode())
