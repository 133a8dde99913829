"""The path that a video takes through latent codes."""

from collections.abc import Iterator

import torch
from torch import Tensor

MAX_FRAMES = 1_000_000


def closed_curve(points: Iterator[Tensor], frames_per_step: int) -> Iterator[Tensor]:
    """A Catmull-Rom spline that starts at the first point, visits each, and stops just short of the first."""
    keys = list(points)
    for index, start in enumerate(keys):
        before, end, after = (keys[(index + offset) % len(keys)] for offset in (-1, 1, 2))
        for frame in range(frames_per_step):
            t = frame / frames_per_step
            tangents = (1 - t) * (end - before) - t * (after - start)
            yield torch.lerp(start, end, t * t * (3 - 2 * t)) + tangents * (t * (1 - t) / 2)
