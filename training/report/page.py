"""What the page shows, and in what order."""

import base64
import io
import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import jinja2
from PIL import Image

from dnnlib import outputs
from dnnlib.console import format_time
from training.report import charts, drawing, exhibits
from training.report.charts import Chart
from training.report.groups import group_runs, last_part, shown_flags
from training.report.runs import Run, read_runs, reading
from training.run.run_files import kimg_of

FILE = "report.html"
LOSSLESS_UP_TO = 64  # Pixels. Small pictures are shown enlarged, where JPEG's blocks would mislead.


def write_report(folders: Sequence[Path], path: Path) -> None:
    outputs.claim(path, "report")
    runs = read_runs(folders)
    with reading(runs):
        groups = group_runs(runs)
        page = _template().render(
            runs=runs,
            groups=groups,
            folder=path.parent.resolve(),
            colours=drawing.COLOURS,
            exhibits=exhibits,
            summary=_summary([run for group in groups for run in group.runs]),
            sections={
                heading: list(filter(_has_a_course, each))
                for heading, each in charts.sections(groups).items()
            },
        )
    page += f"\n<!-- {outputs.Mark('report')} -->\n"
    with outputs.replacing(path, "report") as partial:
        partial.write_bytes(page.encode(errors="replace"))  # A file name may be no Unicode.


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(embedded=_embedded, drawn=_drawn)
    return environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))


def _embedded(picture: Image.Image) -> str:
    kind, encoded = "png" if picture.width <= LOSSLESS_UP_TO else "jpeg", io.BytesIO()
    picture.save(encoded, kind, quality=88)
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"


def _drawn(chart: Chart) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(drawing.panel(chart)).decode()}"


def _has_a_course(chart: Chart) -> bool:
    """A run's first page has only its first step to show, which is not worth the wait."""
    return any(series.dots or series.rows.shape[1] > 1 for series in chart.series)


def _summary(runs: Sequence[Run]) -> dict[str, list[str]]:
    """A line for each fact, with a value for each run."""
    facts = [_facts(run) for run in runs]
    return {name: [each.get(name, "") for each in facts] for each in facts for name in each}


def _facts(run: Run) -> dict[str, str]:
    last, data = run.ticks[-1] if run.ticks else {}, run.options["training_set_kwargs"]
    kimg, seconds = max(
        (last.get("Progress/kimg", 0), last.get("Timing/total_sec", 0)),
        (run.status.get("kimg", 0), run.status.get("seconds", 0)),
    )
    facts = {
        "Data": f"{last_part(data['path'])}, {data['resolution']} px",
        "Trained": f"{kimg:g} of {run.options['total_kimg'] or kimg:g} kimg, in {format_time(seconds)}",
        "Flags": " ".join(text for name, text in shown_flags(run).items() if name != "data"),
    }
    if run.best:
        facts["Best"] = f"{run.best['metric']} {drawing.number(run.best['value'])}: {run.best['snapshot']}"
        if (scored := kimg_of(run.best["scored_up_to"]) or 0) < math.floor(kimg):
            facts["Best"] += f", of those up to {scored:g} kimg"
    return facts
