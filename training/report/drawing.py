"""Charts, drawn by matplotlib: one for the page, or a sheet of them for a paper."""

import io
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from training.report.charts import Chart

#: Those of Okabe and Ito come first, since colour-blind readers tell them apart.
COLOURS = [
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"),
    *("#7f5ac8", "#8c564b", "#7f7f7f", "#a5a800"),
    *(mpl.colors.to_hex(mpl.colormaps["tab20b"](7 * index % 20)) for index in range(20)),
]  # fmt: skip
LOG_FROM_RATIO = 8
PANEL_INCHES, MOST_COLUMNS = (4.4, 2.5), 3
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#88888844",
    "text.parse_math": False,  # A name with $ in it stays text,
    "text.usetex": False,  # whatever the user's matplotlibrc says.
    "svg.fonttype": "none",
    "svg.hashsalt": "frugan",
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
}
ON_EITHER_BACKGROUND = dict.fromkeys(
    ("axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), "grey"
)


def number(value: float, _position: object = None) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"


def panel(chart: Chart) -> bytes:
    """An SVG with no title or legend, which the page sets as text."""
    with mpl.rc_context(STYLE | ON_EITHER_BACKGROUND):
        figure = Figure(PANEL_INCHES)
        draw(figure.add_axes((0.14, 0.17, 0.83, 0.8)), chart)
        return _encoded(figure, "svg", transparent=True)


def sheet(charts: Sequence[Chart], labels: Sequence[str], kind: str, **options: Any) -> bytes:
    """`labels` names the groups, and `options` go to `savefig`."""
    columns = 2 if len(charts) == 4 else min(len(charts), MOST_COLUMNS)
    rows, width = math.ceil(len(charts) / columns), PANEL_INCHES[0] * columns
    texts = [textwrap.fill(label, round(14 * width)) for label in labels]
    across = max(int(14 * width / (max(map(len, texts)) + 8)), 1)
    legend_inches = 0.2 * math.ceil(sum(text.count("\n") + 1 for text in texts) / across)
    with mpl.rc_context(STYLE):
        figure = Figure((width, PANEL_INCHES[1] * rows + legend_inches), dpi=200, layout="constrained")
        for place, chart in enumerate(charts, 1):
            axes = figure.add_subplot(rows, columns, place, title=textwrap.fill(chart.title, 60))
            lines = draw(axes, chart)
            if notes := {
                line: each.label for line, each in zip(lines, chart.series, strict=True) if each.label
            }:
                axes.legend(notes, notes.values(), fontsize=6)
        keys = [Line2D([], [], color=colour, linewidth=3) for colour in COLOURS[: len(texts)]]
        figure.legend(keys, texts, loc="outside lower center", ncols=across, frameon=False)
        return _encoded(figure, kind, **options)


def draw(axes: Axes, chart: Chart) -> list[Line2D]:
    """Each series is a line, in a band as wide as the range of its seeds."""
    lines = []
    for series in chart.series:
        (kimg, mean, least, greatest), colour = series.rows, COLOURS[series.group]
        marker = "o" if series.dots or len(kimg) == 1 else ""
        lines += axes.plot(kimg, mean, color=colour, ls=series.style, lw=1.3, marker=marker, ms=3)
        if (greatest > least).any():
            if len(kimg) == 1:
                axes.vlines(kimg, least, greatest, colour, alpha=0.3, linewidth=4)
            else:
                axes.fill_between(kimg, least, greatest, color=colour, alpha=0.15, linewidth=0)
        if (ringed := kimg == series.best).any():
            axes.plot(kimg[ringed], mean[ringed], "o", color=colour, fillstyle="none", ms=10, mew=1.5)
    axes.update_datalim([(0, value) for value in chart.spans])
    values = np.concatenate([series.rows[2:].ravel() for series in chart.series])
    if chart.may_be_log and 0 < LOG_FROM_RATIO * values.min() <= values.max():
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(
            LogLocator(subs=(1, 2, 5) if values.max() < 300 * values.min() else (1,))
        )
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(number)
    axes.autoscale_view()
    axes.set_xlim(0, 1.03 * max(series.rows[0, -1] for series in chart.series) or 1)
    axes.set_xlabel("kimg")
    return lines


def _encoded(figure: Figure, kind: str, **options: Any) -> bytes:
    figure.savefig(encoded := io.BytesIO(), format=kind, **options)
    return encoded.getvalue()
