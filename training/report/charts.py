"""Line charts as coordinates, which the template draws as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

WIDTH, HEIGHT = 440, 220
LEFT, RIGHT, TOP, BOTTOM = 52, 426, 10, 194
MOST_POINTS = 400
LOG_FROM_RATIO = 8

Point = tuple[float, float]


@dataclass(frozen=True)
class Series:
    label: str
    colour: int
    points: Sequence[Point]  # (kimg, value)
    dashed: bool = False
    dots: bool = False
    best: float | None = None  # The kimg of the point to ring.


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    start: float  # Where `low` and `high` lie, in pixels.
    end: float
    log: bool = False

    def __call__(self, value: float) -> float:
        low, high, value = (math.log(x) if self.log else x for x in (self.low, self.high, value))
        return round(self.start + (value - low) / (high - low) * (self.end - self.start), 1)

    def ticks(self) -> list[float]:
        """Round numbers within the range."""
        span = self.high if self.log else self.high - self.low
        top = math.floor(math.log10(span))
        first = math.floor(math.log10(self.low)) if self.log else top - 1
        steps = [digit * 10.0**power for power in range(first, top + 1) for digit in (1, 2, 5)]
        if self.log:
            inside = [step for step in steps if self.low <= step <= self.high]
            return inside[:: math.ceil(len(inside) / 7)]
        step = next(step for step in steps if span / step <= 6)
        return [step * n for n in range(math.ceil(self.low / step), math.floor(self.high / step + 1e-9) + 1)]


@dataclass(frozen=True)
class Chart:
    title: str
    series: list[Series]
    x: Axis
    y: Axis


def chart(
    title: str, series: Sequence[Series], spans: Sequence[float] = (), log: bool = False
) -> Chart | None:
    """None if there is nothing to draw. The y axis holds `spans`, and `log` allows a logarithmic one."""
    drawn = [replace(each, points=points) for each in series if (points := _thinned(each))]
    if not drawn:
        return None
    xs, ys = zip(*(point for each in drawn for point in each.points), strict=True)
    low, high = min(*ys, *spans, math.inf), max(*ys, *spans, -math.inf)
    log = log and low > 0 and high / low >= LOG_FROM_RATIO
    if log:
        low, high = low / 1.15, high * 1.15
    else:
        margin = max(0.05 * (high - low), 1e-6 * abs(high)) if high > low else max(0.05 * abs(high), 0.5)
        low, high = low - margin, high + margin
    return Chart(title, drawn, Axis(0, max(xs) or 1, LEFT, RIGHT), Axis(low, high, BOTTOM, TOP, log))


def _thinned(series: Series) -> list[Point]:
    """A long curve becomes the means of its stretches. Dots stand for snapshots, and all stay."""
    points = [point for point in series.points if math.isfinite(point[1])]
    if series.dots or len(points) <= MOST_POINTS:
        return points
    return [tuple(part.mean(0).tolist()) for part in np.array_split(np.array(points), MOST_POINTS)]
