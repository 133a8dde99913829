"""Which curves a report has: for each group of runs, the mean over its seeds, and their range."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from training.report.groups import Group
from training.report.runs import Run
from training.run import history
from training.run.run_files import kimg_of

MOST_POINTS = 400
MOST_EXTRAS = 40
LARGEST = 1e100  # An axis cannot span values near the end of the floats.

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
    "Loss/G/labels": "Mismatch with the label",
    "Timing/sec_per_kimg": "Seconds per kimg",
}
#: Scores that differ in one of these cannot be compared, and get lines of their own.
PROTOCOL = ("detector", "num_gen", "reference", "reference_hash", "drs_percentile", "seed")

Curve = dict[float, float]  # By kimg.
Style = Literal["solid", "dashed", "dotted"]


@dataclass(frozen=True)
class Series:
    group: int
    rows: np.ndarray  # [4, points]: kimg, and the mean, the least and the greatest of the seeds.
    style: Style = "solid"
    label: str = ""  # What sets it apart from its group's other series.
    dots: bool = False
    best: float | None = None  # The kimg of the point to ring.


@dataclass(frozen=True)
class Chart:
    key: str  # The statistic or the result.
    title: str
    series: list[Series]
    spans: Sequence[float] = ()  # Values that the axis holds.
    may_be_log: bool = False


def sections(groups: Sequence[Group]) -> dict[str, list[Chart]]:
    last_ticks = (tick for group in groups for run in group.runs for tick in run.ticks[-1:])
    extras = list(dict.fromkeys(name for tick in last_ticks for name in tick if history.is_extra(name)))
    found = {
        "Metrics": list(_metric_charts(groups)),
        "Overfitting": [
            _score_chart(groups),
            *(Chart(names[0], title, _logged(groups, names), spans) for title, names, spans in CONTROLS),
        ],
        "Losses and speed": [
            Chart(name, title, _logged(groups, [name]), may_be_log=True) for name, title in LOSSES.items()
        ],
        "Further statistics": [Chart(name, name, _logged(groups, [name])) for name in extras[:MOST_EXTRAS]],
    }
    return {heading: [chart for chart in charts if chart.series] for heading, charts in found.items()}


def over_seeds(curves: Sequence[Curve], most_points: float = math.inf) -> np.ndarray:
    """As `Series.rows`. Each curve counts, by interpolation, from its first point to its last.

    A long result becomes the means of its stretches.
    """
    usable = [sorted(p for p in curve.items() if abs(p[1]) < LARGEST) for curve in curves]
    tables = [np.array(points, float).T for points in usable if points]
    if not tables:
        return np.empty((4, 0))
    kimg = np.unique(np.concatenate([table[0] for table in tables]))
    values = [np.interp(kimg, xs, ys, left=np.nan, right=np.nan) for xs, ys in tables]
    rows = np.stack([kimg, np.nanmean(values, 0), np.nanmin(values, 0), np.nanmax(values, 0)])
    if len(kimg) <= most_points:
        return rows
    return np.stack([part.mean(1) for part in np.array_split(rows, int(most_points), 1)], 1)


def _logged(groups: Sequence[Group], names: Sequence[str], style: Style = "solid") -> list[Series]:
    """Of each run, the first of the statistics that it logs."""

    def curve(run: Run) -> Curve:
        name = next((name for name in names if any(name in tick for tick in run.ticks)), None)
        return {tick["Progress/kimg"]: tick[name] for tick in run.ticks if name and name in tick}

    rows = (over_seeds([curve(run) for run in group.runs], MOST_POINTS) for group in groups)
    return [Series(index, each, style) for index, each in enumerate(rows) if each.size]


def _score_chart(groups: Sequence[Group]) -> Chart:
    reals, fakes = _logged(groups, ["Loss/scores/real"]), _logged(groups, ["Loss/scores/fake"], "dashed")
    unseen = _logged(groups, ["Loss/scores/holdout"], "dotted")
    held = ", held-out reals (dotted)" if unseen else ""
    title = f"D's scores on reals (solid){held} and fakes (dashed)"
    return Chart("Loss/scores", title, [*reals, *unseen, *fakes], spans=(0,))


def _metric_charts(groups: Sequence[Group]) -> Iterator[Chart]:
    scores: dict[str, dict[tuple[int, tuple[Any, ...]], dict[str, Curve]]] = {}
    for index, run in ((index, run) for index, group in enumerate(groups) for run in group.runs):
        for line in run.metrics:
            if (kimg := kimg_of(line.get("snapshot_pkl") or "")) is not None:
                for name, value in line["results"].items():
                    owner = scores.setdefault(name, {}).setdefault((index, _protocol(line, run, name)), {})
                    owner.setdefault(run.name, {})[kimg] = value
    for name, owners in scores.items():
        varying = [len(set(values)) > 1 for values in zip(*(protocol for _, protocol in owners), strict=True)]
        series: list[Series] = []
        for (index, protocol), curves in owners.items():
            differences = zip(PROTOCOL, protocol, varying, strict=True)
            label = ", ".join(f"{key} {value}" for key, value, varies in differences if varies and value)
            style: Style = "dashed" if any(each.group == index for each in series) else "solid"
            first, *others = groups[index].runs
            if (rows := over_seeds(list(curves.values()))).size:
                series.append(Series(index, rows, style, label, True, None if others else first.best_kimg))
        yield Chart(name, name, series, may_be_log=True)


def _protocol(line: history.Line, run: Run, result: str) -> tuple[Any, ...]:
    if line.get("seed") == run.options.get("random_seed"):  # Training's own needs no label.
        line = line | {"seed": None}
    # Copies are sought among the images that the run saw, and its seed may have chosen those.
    reference = "" if result.startswith("memorization") else str(line.get("reference_hash") or "")[:8]
    return tuple((line | {"reference_hash": reference}).get(key) for key in PROTOCOL)
