"""Student's confidence interval for a mean."""

import math
import statistics
from collections.abc import Sequence

CONFIDENCE = 0.95


def half_width(values: Sequence[float]) -> float | None:
    if len(values) < 2:
        return None
    return critical_value(len(values) - 1) * deviation(values) / math.sqrt(len(values))


def deviation(values: Sequence[float]) -> float:
    mean = statistics.fmean(values)  # statistics.stdev fails on a score that is not finite.
    return math.sqrt(sum((x - mean) ** 2 for x in values) / (len(values) - 1))


def critical_value(freedom: int) -> float:
    """t with P(|T| ≤ t) = `CONFIDENCE`. With t = √ν tan θ, θ's density goes as cos^(ν-1) θ."""

    def integral(angle: float) -> float:
        total = angle if freedom % 2 else math.sin(angle)
        for power in range(2 if freedom % 2 else 3, freedom, 2):
            total = (math.cos(angle) ** (power - 1) * math.sin(angle) + (power - 1) * total) / power
        return total

    low, high, wanted = 0.0, math.pi / 2, CONFIDENCE * integral(math.pi / 2)
    while high - low > 1e-12:
        middle = (low + high) / 2
        low, high = (middle, high) if integral(middle) < wanted else (low, middle)
    return math.sqrt(freedom) * math.tan(low)
