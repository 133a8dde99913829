"""What the dataset tool reads: a folder, a zip, an LSUN database, CIFAR-10 or MNIST."""

import gzip
import struct
import tarfile
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from dnnlib import UserError, extras
from dnnlib.paths import user_path
from dnnlib.unpickling import Inert, Unpickler
from training.data import depth, survey
from training.data.faults import Faults, explain
from training.data.files import MAX_FILE_BYTES, Files
from training.data.images import DEEP, conversions, decode, describe_conversions, is_grey, open_image
from training.data.labels import Labels, NoLabels, read_labels
from training.data.own_output import fingerprint, open_images

CIFAR_BATCHES = [f"data_batch_{number}" for number in range(1, 6)]
CIFAR_CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
MNIST_IMAGES, MNIST_LABELS = "-images-idx3-ubyte.gz", "-labels-idx1-ubyte.gz"
MNIST_BORDER = 2  # From 28 pixels to 32.


class Item(NamedTuple):
    name: str
    load: Callable[[], Image.Image | np.ndarray]  # An array is uint8 [H, W] or [H, W, 3].


@dataclass(frozen=True)
class Source:
    """`labels` and `describe` are called once the items are loaded."""

    count: int
    items: Iterable[Item]
    labels: Callable[[Faults], Labels | None] = lambda _: None  # In the order of the items.
    describe: Callable[[], list[str]] = list
    encoded: bool = True  # Loading an item means decoding it.
    origin: str = ""  # The fingerprint of its first file.


def open_source(path: str, max_images: int | None, value_range: depth.ValueRange | None = None) -> Source:
    location = user_path(path)
    if (location / "data.mdb").is_file():
        reader = _lsun
    elif location.is_file() and location.name.startswith("cifar-10-python") and location.suffix != ".zip":
        reader = _cifar10
    elif location.is_file() and location.name.endswith(MNIST_IMAGES):
        reader = _mnist
    else:
        return _ImageFiles(open_images(path), max_images, value_range).source()
    if value_range:
        raise UserError(depth.NO_DEEP_IMAGES)
    return reader(location, max_images)


class _ImageFiles:
    """Read as training reads them, but in one pass."""

    def __init__(self, files: Files, max_images: int | None, value_range: depth.ValueRange | None) -> None:
        # NVIDIA's tool sorts a folder level by level, and a zip by whole names. Subsets depend on the order.
        order = (lambda name: name.split("/")) if files.path.is_dir() else (lambda name: [name])
        self.files, self.all_names = files, sorted(files.image_names, key=order)
        self.names = self.all_names[:max_images]
        self.channels = 3 if any(_header_says(files, name, _is_colour) for name in self.names) else 1
        if value_range and not any(_header_says(files, name, depth.is_deep) for name in self.names):
            raise UserError(depth.NO_DEEP_IMAGES)
        self.value_range, self.range_lock = value_range, threading.Lock()
        self.converted: list[str] = []

    def source(self) -> Source:
        try:
            self.labels({})  # Faulty labels should not wait for the conversion.
        except UserError:
            self.labels(survey.inspect(self.files).faults)  # An unreadable image needs none.
        items = (Item(name, partial(self.load, name)) for name in self.names)
        return Source(
            len(self.names), items, self.labels, self.describe, origin=fingerprint(self.files, self.names[0])
        )

    def load(self, name: str) -> Image.Image:
        image = open_image(self.files.read(name))
        if DEEP in (applied := conversions(image)):
            with self.range_lock:  # Only now, so that a set of 8-bit images is read once.
                self.value_range = self.value_range or survey.deep_range(self.files)
        image = decode(image, self.channels, self.value_range or "full")
        self.converted.extend(applied)
        return image

    def labels(self, faults: Faults) -> Labels | None:
        """Of all readable images, so that --max-images does not change which folders are the classes."""
        readable = np.array([name not in faults for name in self.all_names])
        try:
            labels = (
                read_labels(self.files, list(compress(self.all_names, readable))) if any(readable) else None
            )
        except NoLabels:
            return None
        return labels and replace(labels, values=labels.values[(readable.cumsum() - 1).clip(0)])

    def describe(self) -> list[str]:
        scale = [depth.describe_range(self.value_range)] if self.value_range else []
        return describe_conversions(Counter(sorted(self.converted))) + scale + self.files.describe_left_out()


def _header_says(files: Files, name: str, question: Callable[[Image.Image], bool]) -> bool:
    with suppress(Exception), files.open(name) as file:  # A damaged file is reported when it is loaded.
        return question(open_image(file))
    return False


def _is_colour(image: Image.Image) -> bool:
    return not is_grey(image)


def _lsun(path: Path, max_images: int | None) -> Source:
    extras.require("an LSUN database", "lmdb")
    import lmdb

    with _reading(path, "an LMDB database"):
        database = lmdb.open(str(path), readonly=True, lock=False)
        # The library maps the file into memory, and would crash on reaching a missing page.
        if (path / "data.mdb").stat().st_size < (database.info()["last_pgno"] + 1) * database.stat()["psize"]:
            raise ValueError("data.mdb is cut short")
    count = len(range(database.stat()["entries"])[:max_images])

    def load(data: bytes) -> Image.Image:
        return decode(open_image(data), channels=3)

    def items() -> Iterator[Item]:
        with _reading(path, "an LMDB database"), database, database.begin() as transaction:
            for key, data in islice(transaction.cursor(), count):
                yield Item(bytes(key).decode(errors="backslashreplace"), partial(load, bytes(data)))

    return Source(count, items())


def _numpy_stand_in(module: str, name: str) -> type[Inert]:
    if module.partition(".")[0] != "numpy":
        raise ValueError(f"a batch names {module}.{name}, which is not data")
    return Inert


def _cifar10(path: Path, max_images: int | None) -> Source:
    batches = {}
    # As a stream, which is decompressed once; the batches are stored out of order.
    with _reading(path, "the Python version of CIFAR-10"), tarfile.open(path, "r|*", bufsize=1 << 16) as tar:
        for member in tar:
            name = member.name.rpartition("/")[2]
            if member.size > MAX_FILE_BYTES:
                raise ValueError(f"{name} is past the limit of {MAX_FILE_BYTES >> 20} MiB a file")
            if name in CIFAR_BATCHES and (file := tar.extractfile(member)):
                batch = Unpickler(file, member.size, _numpy_stand_in, encoding="bytes").load()
                batch = {key.decode() if isinstance(key, bytes) else key: batch[key] for key in batch}
                parts = batch["data"].state or batch["data"].args
                pixels = next(part for part in parts if isinstance(part, bytes))
                planes = np.frombuffer(pixels, np.uint8).reshape(len(batch["labels"]), 3, 32, 32)
                batches[name] = planes.transpose(0, 2, 3, 1), np.fromiter(batch["labels"], np.int64)
        if missing := [name for name in CIFAR_BATCHES if name not in batches]:
            raise ValueError(f"{missing[0]} is missing")
    images = [image for name in CIFAR_BATCHES for image in batches[name][0]]
    classes = np.concatenate([batches[name][1] for name in CIFAR_BATCHES])
    return _arrays(images[:max_images], classes, CIFAR_CLASSES, path)


def _mnist(path: Path, max_images: int | None) -> Source:
    images = _read_idx(path, dimensions=3)
    labels_path = path.with_name(path.name.replace(MNIST_IMAGES, MNIST_LABELS))
    classes = _read_idx(labels_path, dimensions=1)
    if len(classes) != len(images):
        raise UserError(f"{labels_path} has {len(classes):,} labels for {len(images):,} images")
    border = (MNIST_BORDER, MNIST_BORDER)
    padded = np.pad(images[:max_images], [(0, 0), border, border])
    return _arrays(list(padded), classes.astype(np.int64), [], labels_path)


def _read_idx(path: Path, dimensions: int) -> np.ndarray:
    with _reading(path, "an MNIST file"), gzip.open(path) as file:
        if file.read(4) != bytes([0, 0, 8, dimensions]):  # 8 stands for unsigned bytes.
            raise ValueError("its header is wrong")
        shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
        return np.frombuffer(file.read(MAX_FILE_BYTES), np.uint8).reshape(shape)


def _arrays(images: list[np.ndarray], classes: np.ndarray, class_names: list[str], origin: Path) -> Source:
    items = (Item(f"image {number}", image.view) for number, image in enumerate(images))
    return Source(len(images), items, lambda _: Labels(classes, class_names, origin.name), encoded=False)


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A damaged file fails in any of several libraries.
        raise UserError(f"cannot read {path} as {kind}: {explain(error)}") from error
