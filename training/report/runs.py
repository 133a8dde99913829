"""A run folder, read for the page."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dnnlib import UserError
from training import history
from training.config import OPTIONS_FILE
from training.report.exhibits import Exhibit, Strip, cut

MOST_RUNS = 30
MOST_MOMENTS = 8
SAMPLES = 12


@dataclass(frozen=True)
class Run:
    name: str
    path: Path
    options: dict[str, Any]
    ticks: list[history.Tick]
    metrics: list[history.Line]  # Also those in sub-folders, where reproduce.py keeps its own.
    best: dict[str, Any] | None

    @property
    def best_kimg(self) -> float | None:
        return self.best and kimg_of(self.best["snapshot"])  # type: ignore[return-value]

    def progress(self) -> Exhibit | None:
        """The same latents at moments spread over the run, the best among them, and then reals."""
        sheets = {
            kimg: path for path in self.path.glob("fakes*.png") if (kimg := kimg_of(path.name)) is not None
        }
        moments = sorted(sheets)
        spread = np.linspace(0, len(moments) - 1, min(len(moments), MOST_MOMENTS)).round().astype(int)
        labelled = {
            f"{kimg:g} kimg" + ", the best" * (kimg == self.best_kimg): sheets[kimg]
            for index, kimg in enumerate(moments)
            if index in spread or kimg == self.best_kimg
        }
        if (reals := self.path / "reals.png").exists():
            labelled["Reals"] = reals
        side = self.options["training_set_kwargs"]["resolution"]
        strips = [
            Strip(label, _samples(path, path.stat().st_mtime_ns, side)) for label, path in labelled.items()
        ]
        return Exhibit("G_ema, on the same latents each time.", strips) if strips else None

    def exhibit(self, name: str) -> Exhibit | None:
        return Exhibit.load(self.path / name) if (self.path / name).exists() else None

    def closest_pairs(self) -> Image.Image | None:
        """The memorization metric's latest picture."""
        paths = sorted(self.path.rglob("memorization-[0-9]*.png"), key=lambda path: path.name)
        if not paths:
            return None
        with Image.open(paths[-1]) as picture:
            return picture.convert("RGB")


def kimg_of(name: str) -> float | None:
    """From the name of a snapshot or of its samples."""
    match = re.search(r"(\d{6,})(?:_(\d{3}))?\.\w+$", name)
    return int(match[1]) + int(match[2] or 0) / 1000 if match else None


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Each folder is a run, or holds runs at any depth. They are named by where their paths differ."""
    paths: dict[Path, None] = {}
    for folder in folders:
        if not (found := list(_runs_under(folder.expanduser().resolve()))):
            raise UserError(f"{folder} is no run folder and holds none: there is no {OPTIONS_FILE}")
        paths |= dict.fromkeys(found)
    if len(paths) > MOST_RUNS:
        raise UserError(f"that is {len(paths)} runs, and a page can compare {MOST_RUNS}; name fewer")
    root = os.path.commonpath([path.parent for path in paths])
    return [_read(path, str(path.relative_to(root))) for path in paths]


def _runs_under(folder: Path) -> Iterator[Path]:
    for directory, subfolders, files in os.walk(folder):
        subfolders.sort()
        if OPTIONS_FILE in files:
            subfolders.clear()
            yield Path(directory)


def _read(path: Path, name: str) -> Run:
    best = _read_json(path / history.BEST_FILE) if (path / history.BEST_FILE).exists() else None
    folders = [path, *sorted(path.glob("*/"))]
    metrics = [line for each in folders for lines in history.metric_lines(each).values() for line in lines]
    return Run(name, path, _read_json(path / OPTIONS_FILE), history.ticks(path), metrics, best)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"cannot read {path}: {error}") from error


@lru_cache(2 * MOST_MOMENTS)
def _samples(path: Path, modified: int, side: int) -> list[Image.Image]:
    """Remembered, since a training run shows most sheets again at its next snapshot."""
    with Image.open(path) as sheet:
        return cut(sheet, side, 0, SAMPLES)
