"""What each image of a set is, and whether it can be read. A large set's survey is kept in the cache."""

import hashlib
import json
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import PIL
from PIL import Image

from dnnlib import UserError, atomic_path, cache_dir
from dnnlib.console import progress_bar
from dnnlib.sizes import Size
from training.data import depth
from training.data.faults import Faults, explain
from training.data.files import Files
from training.data.images import DEEP, QUARTER_TURNS, conversions, decode, is_grey, open_image, upright_turn
from training.data.parallel import parallel_map

SURVEY_VERSION = 3  # Raise it when a change to decoding would change a survey.
GLANCE_IMAGES = 256
# A set below both of these is checked again in a second or two.
CACHED_FROM_IMAGES = 1000
CACHED_FROM_BYTES = 64 << 20


class ImageFacts(NamedTuple):
    width: int
    height: int
    grey: bool
    conversions: list[str]
    checksum: int | None  # CRC-32 of the file, if all of it was read.
    levels: depth.Levels | None = None  # Of an image of more than 8 bits, if all of it was read.

    @property
    def size(self) -> Size:
        return Size(self.width, self.height)


class Survey(NamedTuple):
    facts: dict[str, ImageFacts]
    faults: Faults


def glance(files: Files) -> Survey:
    """The headers of a sample spread over the set."""
    step = -(-len(files.image_names) // GLANCE_IMAGES)
    return _survey(_read_header, files, files.image_names[::step])


def deep_range(files: Files) -> depth.ValueRange:
    """The set's scale, from its images of more than 8 bits alone."""
    headers = _survey(_read_header, files, files.image_names).facts
    deep = _survey(_read_whole, files, [name for name, facts in headers.items() if DEEP in facts.conversions])
    return depth.range_of_set(facts.levels for facts in deep.facts.values() if facts.levels)


def inspect(files: Files) -> Survey:
    """Decode every image. Of several ranks that share a cache, one does the work and the others wait."""
    if not _is_large(files):
        return _survey(_read_whole, files, files.image_names)

    from filelock import FileLock  # Slow to import, and a dry run does not need it.

    key = json.dumps([SURVEY_VERSION, PIL.__version__, str(files.path.resolve()), files.stamp()])
    path = cache_dir("datasets", hashlib.sha256(key.encode()).hexdigest()[:32] + ".json")
    with ExitStack() as stack:
        # The cache only saves time, so one that cannot be locked or written is no reason to stop.
        with suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        known = _load(path)
        # Faults are never kept, since a file server's hiccup looks like one.
        fresh = _survey(_read_whole, files, [name for name in files.image_names if name not in known])
        facts = known | fresh.facts
        if fresh.facts:
            with suppress(OSError, UserError), atomic_path(path) as partial_path:
                partial_path.write_text(json.dumps(facts))
    return Survey(facts, fresh.faults)


def _is_large(files: Files) -> bool:
    if len(files.image_names) >= CACHED_FROM_IMAGES:
        return True
    total = 0
    for name in files.image_names:
        with suppress(OSError, ValueError):
            total += files.size(name)
    return total >= CACHED_FROM_BYTES


def _load(path: Path) -> dict[str, ImageFacts]:
    try:
        return {name: ImageFacts(*row) for name, row in json.loads(path.read_bytes()).items()}
    except (OSError, ValueError):
        return {}


def _survey(read: Callable[[Files, str], ImageFacts], files: Files, names: list[str]) -> Survey:
    survey = Survey({}, {})
    with progress_bar("Checking images", len(names)) as bar:
        for name, result in zip(names, parallel_map(partial(_attempt, read, files), names), strict=True):
            if isinstance(result, str):
                survey.faults[name] = result
            else:
                survey.facts[name] = result
            bar.update()
    return survey


def _attempt(read: Callable[[Files, str], ImageFacts], files: Files, name: str) -> ImageFacts | str:
    try:
        return read(files, name)
    except Exception as error:  # Decoders raise errors of every type on damaged files.
        return explain(error)


def _read_header(files: Files, name: str) -> ImageFacts:
    with files.open(name) as file:
        facts = _header_facts(image := open_image(file), checksum=None)
        # A PNG would be decoded to find its turn, and Pillow gives a TIFF's size as turned.
        return facts if image.format in ("PNG", "TIFF") else _upright(facts, image)


def _read_whole(files: Files, name: str) -> ImageFacts:
    data = files.read(name)
    image = open_image(data)
    facts = _header_facts(image, zlib.crc32(data))
    if depth.is_deep(image):
        facts = facts._replace(levels=depth.levels_of(image))
    else:
        image.draft(None, (1, 1))  # A JPEG is parsed to its end, but rendered at an eighth of its size.
        decode(image, channels=1 if facts.grey else 3)
    return _upright(facts, image)


def _upright(facts: ImageFacts, image: Image.Image) -> ImageFacts:
    if (turn := upright_turn(image)) is not None:
        facts.conversions.append("turned upright")
    return facts._replace(width=facts.height, height=facts.width) if turn in QUARTER_TURNS else facts


def _header_facts(image: Image.Image, checksum: int | None) -> ImageFacts:
    return ImageFacts(image.width, image.height, is_grey(image), conversions(image), checksum)
