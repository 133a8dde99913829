"""What the page shows, and in what order."""

import base64
import io
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from dnnlib import UserError, outputs
from dnnlib.addresses import without_secrets
from dnnlib.console import format_time
from training.report import charts, exhibits
from training.report.charts import Chart, Series, chart
from training.report.runs import Run, read_runs
from training.run import history
from training.run.run_files import kimg_of
from training.settings.flags import spelled, spelling

FILE = "report.html"
MOST_EXTRAS = 40
LOSSLESS_UP_TO = 64  # Pixels. Small pictures are shown enlarged, where JPEG's blocks would mislead.

CONTROLS = (  # Title, the statistics that may hold it, and values that its axis spans.
    ("D's score on training reals, less that on held-out ones", ("Loss/scores/gap",), (0,)),
    ("η, the mean sign of D's scores on reals", ("Loss/signs/real",), (0, 1)),
    ("p, the controller's response", ("Progress/overfit_p", "Progress/augment"), (0, 1)),
    ("T, the steps of noise", ("Progress/dani_T", "Progress/diffusion_T"), (0,)),
    ("N, the samples rejected on each side", ("Progress/mean_reject_N",), (0, 1)),
)
LOSSES = {
    "Loss/G/loss": "G's loss",
    "Loss/D/loss": "D's loss",
    "Loss/r1_penalty": "R1 penalty",
    "Loss/pl_penalty": "Path-length penalty",
    "Loss/D/contrastive_real": "Contrastive loss on reals",
    "Loss/D/contrastive_fake": "Contrastive loss on fakes",
    "Loss/G/anchor": "Error in redrawing the photos",
    "Loss/G/patches": "Distance to the most similar real patches",
    "Loss/G/repulsion": "Nearness to the photos",
    "Timing/sec_per_kimg": "Seconds per kimg",
}
#: Scores that differ in one of these cannot be compared, and get lines of their own.
PROTOCOL = ("detector", "num_gen", "reference", "reference_hash", "drs_percentile", "seed")


def write_report(folders: Sequence[Path], path: Path) -> None:
    outputs.claim(path, "report")
    runs = read_runs(folders)
    try:
        page = _template().render(
            runs=runs,
            folder=path.parent.resolve(),
            frame=charts,
            exhibits=exhibits,
            summary=_summary(runs),
            sections=_sections(runs),
        )
    except (OSError, LookupError, TypeError, ValueError) as error:
        where = ", ".join(str(run.path) for run in runs)
        raise UserError(f"a log or picture in {where} is damaged: {error!r}") from error
    page += f"\n<!-- {outputs.Mark('report')} -->\n"
    with outputs.replacing(path, "report") as partial:
        partial.write_bytes(page.encode(errors="replace"))  # A file name may be no Unicode.


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(embedded=_embedded, number=_number)
    return environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))


def _embedded(picture: Image.Image) -> str:
    kind, encoded = "png" if picture.width <= LOSSLESS_UP_TO else "jpeg", io.BytesIO()
    picture.save(encoded, kind, quality=88)
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"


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
        "Data": f"{_last_part(data['path'])}, {data['resolution']} px",
        "Trained": f"{kimg:g} of {run.options['total_kimg'] or kimg:g} kimg, in {format_time(seconds)}",
        "Flags": " ".join(
            f"{spelling(name)}={_last_part(spelled(value))}"
            for name, value in run.options.get("flags", {}).items()
            if name != "data"
        ),
    }
    if run.best:
        facts["Best"] = f"{run.best['metric']} {_number(run.best['value'])}: {run.best['snapshot']}"
        if (scored := kimg_of(run.best["scored_up_to"]) or 0) < math.floor(kimg):
            facts["Best"] += f", of those up to {scored:g} kimg"
    return facts


def _last_part(value: str) -> str:
    """People share the page, so it gives only the name of a file, a folder or a download."""
    return re.split(r"[/\\]", without_secrets(value).rstrip("/\\"))[-1]


def _sections(runs: Sequence[Run]) -> dict[str, list[Chart]]:
    extras = dict.fromkeys(
        name for run in runs for tick in run.ticks[-1:] for name in tick if history.is_extra(name)
    )
    sections = {
        "Metrics": _metric_charts(runs),
        "Overfitting": [
            _score_chart(runs),
            *(chart(title, _curves(runs, names), spans) for title, names, spans in CONTROLS),
        ],
        "Losses and speed": [chart(title, _curves(runs, [name]), log=True) for name, title in LOSSES.items()],
        "Further statistics": [chart(name, _curves(runs, [name])) for name in list(extras)[:MOST_EXTRAS]],
    }
    return {heading: [each for each in found if each] for heading, found in sections.items()}


def _curves(runs: Sequence[Run], names: Sequence[str], dashed: bool = False) -> list[Series]:
    """For each run, the first of the statistics that it logs."""
    curves = []
    for index, run in enumerate(runs):
        name = next((name for name in names if any(name in tick for tick in run.ticks)), None)
        points = [(tick["Progress/kimg"], tick[name]) for tick in run.ticks if name and name in tick]
        curves.append(Series("", index, points, dashed))
    return curves


def _score_chart(runs: Sequence[Run]) -> Chart | None:
    reals, fakes = _curves(runs, ["Loss/scores/real"]), _curves(runs, ["Loss/scores/fake"], dashed=True)
    unseen = [replace(each, dots=True) for each in _curves(runs, ["Loss/scores/holdout"]) if each.points]
    held = ", held-out reals (dots)" if unseen else ""
    return chart(
        f"D's scores on reals (solid){held} and fakes (dashed)", [*reals, *unseen, *fakes], spans=(0,)
    )


def _metric_charts(runs: Sequence[Run]) -> Iterator[Chart | None]:
    scores: dict[str, dict[tuple[int, tuple[Any, ...]], dict[float, float]]] = {}
    for index, run in enumerate(runs):
        for line in run.metrics:
            if (kimg := kimg_of(line.get("snapshot_pkl") or "")) is not None:
                if line.get("seed") == run.options.get("random_seed"):  # Training's own needs no label.
                    line = line | {"seed": None}
                line = line | {"reference_hash": str(line.get("reference_hash") or "")[:8]}
                owner = (index, tuple(line.get(key) for key in PROTOCOL))
                for name, value in line["results"].items():
                    scores.setdefault(name, {}).setdefault(owner, {})[kimg] = value
    for name, curves in scores.items():
        varying = [len(set(values)) > 1 for values in zip(*(protocol for _, protocol in curves), strict=True)]
        series: list[Series] = []
        for (index, protocol), points in curves.items():
            differences = zip(PROTOCOL, protocol, varying, strict=True)
            label = ", ".join(f"{key} {value}" for key, value, varies in differences if varies and value)
            further = any(each.colour == index for each in series)
            series.append(Series(label, index, sorted(points.items()), further, True, runs[index].best_kimg))
        yield chart(name, series, log=True)
