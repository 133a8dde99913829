"""A run folder, read for the page."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from PIL import Image

from dnnlib import UserError
from dnnlib.sizes import Size
from training.report.exhibits import Exhibit, Strip, cut
from training.run import history
from training.run.run_files import kimg_of
from training.settings.config import OPTIONS_FILE

MOST_RUNS = 1000
MOST_MOMENTS = 8
SAMPLES = 12  # In a row.
OPENING_ROWS, MOST_CLASSES = 3, 20


@dataclass(frozen=True)
class Run:
    name: str
    path: Path
    options: dict[str, Any]
    ticks: list[history.Tick]
    metrics: list[history.Line]  # Also those in sub-folders, where reproduce.py keeps its own.
    best: dict[str, Any] | None
    status: dict[str, Any]

    @property
    def best_kimg(self) -> float | None:
        return self.best and kimg_of(self.best["snapshot"])  # type: ignore[return-value]

    def latest(self) -> Exhibit | None:
        """The newest samples, with a row for each class."""
        if not (sheets := self._sheets()):
            return None
        rows: dict[str, list[int]] = {}
        for place, name in enumerate(self._classes()):
            rows.setdefault(name, []).append(place)
        plain = [("", range(row * SAMPLES, (row + 1) * SAMPLES)) for row in range(OPENING_ROWS)]
        strips = [
            Strip(label, **self._cut(sheets[max(sheets)], places[:SAMPLES]), public=True)
            for label, places in list(rows.items())[:MOST_CLASSES] or plain
        ]
        return Exhibit(f"At {max(sheets):g} kimg.", [strip for strip in strips if strip.tiles])

    def progress(self) -> Exhibit | None:
        """The same latents at moments spread over the run, the best among them, and then reals."""
        sheets, classes = self._sheets(), self._classes()
        places = (
            [column * len(classes) // SAMPLES for column in range(SAMPLES)] if classes else range(SAMPLES)
        )
        moments = sorted(sheets)
        spread = np.linspace(0, len(moments) - 1, min(len(moments), MOST_MOMENTS)).round().astype(int)
        labelled = {
            f"{kimg:g} kimg" + ", the best" * (kimg == self.best_kimg): sheets[kimg]
            for index, kimg in enumerate(moments)
            if index in spread or kimg == self.best_kimg
        }
        if (reals := self.path / "reals.png").exists():
            labelled["Reals"] = reals
        captions = [classes[place] for place in places] if classes else []
        strips = [
            Strip(
                label,
                **self._cut(path, places),
                captions=captions * (row == len(labelled)),
                public=path != reals,
            )
            for row, (label, path) in enumerate(labelled.items(), 1)
        ]
        return Exhibit("G_ema, on the same latents each time.", strips) if strips else None

    def exhibit(self, name: str) -> Exhibit | None:
        return Exhibit.load(self.path / name) if (self.path / name).exists() else None

    def closest_pairs(self) -> str | None:
        """The memorization metric's latest picture."""
        paths = sorted(self.path.rglob("memorization-[0-9]*.png"), key=lambda path: path.name)
        return str(paths[-1].relative_to(self.path)) if paths else None

    def link(self, file: str | None, page_folder: Path) -> str | None:
        """A file's address from a page. None if it is absent, or that would tell where the run lies."""
        if file is None or not (self.path / file).exists() or not self.path.is_relative_to(page_folder):
            return None
        return quote(os.fsencode((self.path / file).relative_to(page_folder).as_posix()))

    def _sheets(self) -> dict[float, Path]:
        paths = self.path.glob("fakes[0-9]*.png")
        return {kimg: path for path in paths if (kimg := kimg_of(path.name)) is not None}

    def _classes(self) -> list[str]:
        """Of each picture of the sheets, if the run has classes."""
        return list(map(str, self.status.get("classes", ())))

    def _cut(self, path: Path, places: Sequence[int]) -> dict[str, Any]:
        size = Size.of(self.options["training_set_kwargs"]["resolution"])
        return _samples(path, path.stat().st_mtime_ns, size, tuple(places))


@contextmanager
def reading(runs: Sequence[Run]) -> Iterator[None]:
    try:
        yield
    except (OSError, LookupError, TypeError, ValueError) as error:
        where = ", ".join(str(run.path) for run in runs)
        raise UserError(f"a log or picture in {where} is damaged: {error!r}") from error


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Each folder is a run, or holds runs at any depth. They are named by where their paths differ."""
    depths: dict[Path, int] = {}
    for folder in folders:
        if not (found := list(_runs_under(folder.resolve()))):
            raise UserError(f"{folder} is no run folder and holds none: there is no {OPTIONS_FILE}")
        depths |= {path: len(path.relative_to(folder.resolve()).parts) for path in found}
    if len(depths) > MOST_RUNS:
        raise UserError(f"that is {len(depths)} runs, and a report can read {MOST_RUNS}; name fewer")
    root = os.path.commonpath([path.parent for path in depths])
    # Of the folders above the named ones, only as many as it takes to tell the runs apart.
    least = next(n for n in count(1) if len({path.parts[-n:] for path in depths}) == len(depths))
    return [
        _read(path, "/".join(path.relative_to(root).parts[-max(least, depth) :]))
        for path, depth in depths.items()
    ]


def _runs_under(folder: Path) -> Iterator[Path]:
    for directory, subfolders, files in os.walk(folder):
        subfolders.sort()
        if OPTIONS_FILE in files:
            subfolders.clear()
            yield Path(directory)


def _read(path: Path, name: str) -> Run:
    folders = [path, *sorted(path.glob("*/"))]
    metrics = [line for each in folders for lines in history.metric_lines(each).values() for line in lines]
    options = history.read_json(path / OPTIONS_FILE)
    return Run(name, path, options, history.ticks(path), metrics, history.best(path), history.status(path))


@lru_cache(2 * MOST_MOMENTS + MOST_CLASSES)
def _samples(path: Path, modified: int, size: Size, places: Sequence[int]) -> dict[str, Any]:
    """Remembered, since a training run shows most sheets again at its next snapshot."""
    with Image.open(path) as sheet:
        return cut(sheet, path.name, size, places)
