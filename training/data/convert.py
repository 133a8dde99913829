"""The dataset tool: from a source, through a transform, to NVIDIA's format."""

import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from dnnlib import UserError
from dnnlib.console import progress_bar
from dnnlib.paths import user_path
from dnnlib.sizes import RULE, Size
from training.data.depth import ValueRange
from training.data.faults import Faults, explain, refuse_if_many, skipped_lines
from training.data.files import printable
from training.data.labels import LABEL_FILE
from training.data.parallel import parallel_map
from training.data.sources import Item, open_source
from training.data.transforms import TRANSFORMS
from training.data.writer import image_name, label_file, open_destination, uncompressed_png

SIZE_ADVICE = "give a size, such as --transform=center-crop --resolution=256x256"


class _Outcome(NamedTuple):
    name: str
    png: bytes | None = None  # None if the image is unreadable, or too small for the transform.
    size: Size = Size(0, 0)
    fault: str | None = None


@dataclass(frozen=True)
class Recipe:
    transform: str | None
    width: int | None
    height: int | None
    resize_filter: str

    def __post_init__(self) -> None:
        if self.transform and not (self.width and self.height):
            raise UserError(f"--transform={self.transform} needs --resolution, or --width and --height")
        if not (self.width and self.height):
            return
        if self.transform != "center-crop-wide":
            (size := Size(self.width, self.height)).require_allowed(f"the size {size}")
        elif self.height > self.width:
            raise UserError("--transform=center-crop-wide needs a --height of at most --width")
        else:  # Black bars make it a square.
            Size.of(self.width).require_allowed(f"--width={self.width}")

    def apply(self, item: Item) -> _Outcome:
        try:
            image = item.load()
        except UserError:
            raise  # About the whole set.
        except Exception as error:  # Decoders raise errors of every type on damaged files.
            return _Outcome(item.name, fault=explain(error))
        if isinstance(image, np.ndarray):
            if not (self.width or self.height):  # Going through Pillow would take most of the time.
                return _Outcome(item.name, uncompressed_png(image), Size(image.shape[1], image.shape[0]))
            image = Image.fromarray(image)
        size = Size(self.width or image.width, self.height or image.height)
        result = TRANSFORMS[self.transform](image, size, self.resize_filter)
        if result is None:
            return _Outcome(item.name)
        return _Outcome(item.name, uncompressed_png(np.asarray(result)), Size(*result.size))


def convert_dataset(
    source_path: str,
    dest: str,
    recipe: Recipe,
    max_images: int | None,
    workers: int | None,
    value_range: ValueRange | None,
) -> None:
    if not dest:
        raise UserError("--dest is empty; give a folder, or a name that ends in .zip")
    origin, destination = user_path(source_path), user_path(dest)
    source = open_source(source_path, max_images, value_range)
    if source.count == 0:
        raise UserError(f"{origin} holds no images")
    _check_apart(origin, destination)

    kept: list[int] = []
    faults: Faults = {}
    first: _Outcome | None = None
    # Tiny images that need no decoding hold the interpreter lock throughout, and threads only slow them.
    threads = workers or (None if source.encoded or recipe.width else 1)
    with (
        _exit_on_sigterm(),
        open_destination(destination) as write,
        closing(parallel_map(recipe.apply, source.items, threads)) as outcomes,
        progress_bar("Converting", source.count) as bar,
    ):
        for number, outcome in enumerate(outcomes):
            if outcome.fault:
                faults[outcome.name] = outcome.fault
            elif outcome.png:
                first = first or outcome
                _check_size(outcome, first)
                write(image_name(number), outcome.png)
                kept.append(number)
            bar.update()
        refuse_if_many(faults, source.count, origin)
        if first is None:
            raise UserError(f"every image in {origin} is too small for {recipe.width}x{recipe.height}")
        labels = source.labels(faults)
        write(
            LABEL_FILE,
            label_file(kept, labels, "" if destination.suffix.lower() == ".zip" else source.origin),
        )

    for line in source.describe() + skipped_lines(faults):
        print(line)
    if dropped := source.count - len(kept) - len(faults):
        print(f"Left out {dropped:,} that are too small for {recipe.width}x{recipe.height}")
    print(f"Labels: {labels or 'none'}")
    print(f"Wrote {len(kept):,} image{'s' * (len(kept) != 1)} of {first.size} to {printable(dest)}")


def _check_apart(origin: Path, destination: Path) -> None:
    if destination.resolve() == origin.resolve():
        raise UserError("--dest must differ from --source")
    if destination.suffix.lower() != ".zip" and destination.resolve().is_relative_to(origin.resolve()):
        raise UserError(f"--dest lies inside --source, so {origin} would then hold every image twice")


def _check_size(outcome: _Outcome, first: _Outcome) -> None:
    if not outcome.size.is_allowed:
        problem = f"but {RULE}"
    elif outcome.size != first.size:
        problem = f"but {printable(first.name)} is {first.size}"
    else:
        return
    raise UserError(f"{printable(outcome.name)} would be {outcome.size}, {problem}; {SIZE_ADVICE}")


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """A scheduler's stop then removes the unfinished output, as Ctrl-C does."""
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
