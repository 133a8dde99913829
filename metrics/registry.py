"""The metrics by name, with their protocols. Imports nothing heavy, so options are checked at once."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from dnnlib import UserError

DINOV2_SIZES = ("small", "large")
BATCH_SIZE = 32  # Images that a detector sees at once.

Family = Literal[
    "frechet",
    "kernel",
    "whole_kernel",
    "density_coverage",
    "precision_recall",
    "inception_score",
    "memorization",
    "path_length",
]

# The fewest generated and reference images for which a family is defined. 0: it has no reference.
FEWEST_IMAGES: dict[Family, tuple[int, int]] = {
    "frechet": (2, 2),
    "kernel": (2, 2),
    "whole_kernel": (2, 2),
    "density_coverage": (1, 6),  # A real and its five neighbours.
    "precision_recall": (4, 4),  # A point and its three neighbours.
    "inception_score": (20, 0),  # Ten splits; a split of one image always scores 1.
    "memorization": (1, 2),
    "path_length": (1, 0),
}


@dataclass(frozen=True)
class LatentPath:
    """Where perceptual path length takes its steps."""

    space: Literal["z", "w"]
    whole: bool  # Anywhere between two latents, rather than at the first.
    crop: bool = True


@dataclass(frozen=True)
class Metric:
    name: str
    family: Family
    detector: str
    num_gen: int = 50_000
    max_real: int | None = None
    follows_mirror: bool = False  # The reference includes mirror images if training did.
    path: LatentPath | None = None

    @property
    def needs_reference(self) -> bool:
        return FEWEST_IMAGES[self.family][1] > 0

    def check_counts(self, generated: int, real: int, role: str = "reference") -> None:
        for kind, count, fewest in zip(
            ("generated", role), (generated, real), FEWEST_IMAGES[self.family], strict=True
        ):
            if count < fewest:
                raise UserError(f"{self.name} needs at least {fewest} {kind} images, and has {count}")


METRICS = {
    metric.name: metric
    for metric in (
        Metric("fid50k_full", "frechet", "inception"),
        Metric("fid5k_full", "frechet", "inception", num_gen=5_000),
        Metric("fid_clip", "frechet", "clip"),
        Metric("fd_dinov2", "frechet", "dinov2"),
        Metric("kid50k_full", "kernel", "inception", max_real=1_000_000),
        Metric("kd_dinov2", "whole_kernel", "dinov2", num_gen=5_000, max_real=10_000),
        Metric("kd_clip", "whole_kernel", "clip", num_gen=5_000, max_real=10_000),
        Metric("dc_dinov2", "density_coverage", "dinov2", num_gen=5_000, max_real=10_000),
        Metric("pr50k3_full", "precision_recall", "vgg", max_real=200_000),
        Metric("is50k", "inception_score", "inception"),
        Metric("memorization", "memorization", "dinov2", num_gen=5_000),
        Metric("ppl2_wend", "path_length", "lpips", path=LatentPath("w", whole=False, crop=False)),
        Metric("fid50k", "frechet", "inception", max_real=50_000, follows_mirror=True),
        Metric("kid50k", "kernel", "inception", max_real=50_000, follows_mirror=True),
        Metric("pr50k3", "precision_recall", "vgg", max_real=50_000, follows_mirror=True),
        Metric("ppl_zfull", "path_length", "lpips", path=LatentPath("z", whole=True)),
        Metric("ppl_wfull", "path_length", "lpips", path=LatentPath("w", whole=True)),
        Metric("ppl_zend", "path_length", "lpips", path=LatentPath("z", whole=False)),
        Metric("ppl_wend", "path_length", "lpips", path=LatentPath("w", whole=False)),
    )
}


def check_names(names: Sequence[str]) -> list[Metric]:
    """The named metrics, in order."""
    for name in names:
        if name not in METRICS:
            # "fid" is nearer in spelling to "fid50k", but whoever types it means the usual protocol.
            completions = [known for known in METRICS if known.startswith(name.lower())]
            nearest = (completions or difflib.get_close_matches(name.lower(), METRICS, cutoff=0))[0]
            raise UserError(f"unknown metric {name!r}; did you mean {nearest}?")
        if names.count(name) > 1:
            raise UserError(f"the metric {name} is listed twice")
    return [METRICS[name] for name in names]


def headline(line: Mapping[str, Any]) -> float | None:
    """One number for a result line, lower being better. None if a useless generator would win."""
    name, results = line["metric"], line["results"]
    match METRICS[name].family:
        case "inception_score":
            return -results[f"{name}_mean"]
        case "precision_recall":
            precision, recall = results[f"{name}_precision"], results[f"{name}_recall"]
            return -2 * precision * recall / (precision + recall) if precision + recall else 0.0
        case "density_coverage":
            return -results[f"{name}_coverage"]
        case "memorization" | "path_length":
            return None
        case _:
            return results[name]
