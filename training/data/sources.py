"""What the dataset tool reads: a folder, a zip, an LSUN database, CIFAR-10 or MNIST."""

import gzip
import pickle
import struct
import tarfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from dnnlib import UserError
from training.data.faults import explain
from training.data.files import MAX_FILE_BYTES, Files, open_files
from training.data.images import decode, is_grey, open_image
from training.data.labels import Labels, NoLabels, read_labels

CIFAR_BATCHES = [f"data_batch_{number}" for number in range(1, 6)]
CIFAR_CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
MNIST_IMAGES, MNIST_LABELS = "-images-idx3-ubyte.gz", "-labels-idx1-ubyte.gz"
MNIST_BORDER = 2  # From 28 pixels to 32.


class Item(NamedTuple):
    name: str
    load: Callable[[], Image.Image | np.ndarray]  # An array is uint8 [H, W] or [H, W, 3].


@dataclass(frozen=True)
class Source:
    count: int
    items: Iterable[Item]
    labels: Labels | None  # In the order of the items.
    encoded: bool = True  # Loading an item means decoding it.


def open_source(path: str, max_images: int | None) -> Source:
    location = Path(path).expanduser()
    if (location / "data.mdb").is_file():
        return _lsun(location, max_images)
    if location.is_file() and location.name.startswith("cifar-10-python") and location.suffix != ".zip":
        return _cifar10(location, max_images)
    if location.is_file() and location.name.endswith(MNIST_IMAGES):
        return _mnist(location, max_images)
    return _image_files(open_files(path), max_images)


def _image_files(files: Files, max_images: int | None) -> Source:
    # NVIDIA's tool sorts a folder level by level, and a zip by whole names. Subsets depend on the order.
    order = (lambda name: name.split("/")) if files.path.is_dir() else (lambda name: [name])
    all_names = sorted(files.image_names, key=order)
    names = all_names[:max_images]
    channels = 3 if any(_is_colour(files, name) for name in names) else 1

    def load(name: str) -> Image.Image:
        return decode(open_image(files.read(name)), channels)

    items = (Item(name, partial(load, name)) for name in names)
    try:
        # Of all images, so that --max-images does not change which folders are the classes.
        labels = read_labels(files, all_names)
    except NoLabels:
        labels = None
    return Source(len(names), items, labels)


def _is_colour(files: Files, name: str) -> bool:
    with suppress(Exception), files.open(name) as file:  # A damaged file is reported when it is loaded.
        return not is_grey(open_image(file))
    return False


def _lsun(path: Path, max_images: int | None) -> Source:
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

    return Source(count, items(), labels=None)


class _Inert:
    """Takes the place of NumPy's classes in a CIFAR-10 batch, so that unpickling runs nothing."""

    def __init__(self, *arguments: Any) -> None:
        self.state = arguments

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state


class _BatchUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] != "numpy":
            raise ValueError(f"a batch names {module}.{name}, which is not data")
        return _Inert


def _cifar10(path: Path, max_images: int | None) -> Source:
    batches = {}
    # As a stream, which is decompressed once; the batches are stored out of order.
    with _reading(path, "the Python version of CIFAR-10"), tarfile.open(path, "r|*", bufsize=1 << 16) as tar:
        for member in tar:
            name = member.name.rpartition("/")[2]
            if member.size > MAX_FILE_BYTES:
                raise ValueError(f"{name} is past the limit of {MAX_FILE_BYTES >> 20} MiB a file")
            if name in CIFAR_BATCHES and (file := tar.extractfile(member)):
                batch = _BatchUnpickler(file, encoding="bytes").load()
                batch = {key.decode() if isinstance(key, bytes) else key: batch[key] for key in batch}
                pixels = next(part for part in batch["data"].state if isinstance(part, bytes | bytearray))
                planes = np.frombuffer(pixels, np.uint8).reshape(len(batch["labels"]), 3, 32, 32)
                batches[name] = planes.transpose(0, 2, 3, 1), np.array(batch["labels"], np.int64)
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
    return Source(len(images), items, Labels(classes, class_names, origin.name), encoded=False)


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A damaged file fails in any of several libraries.
        raise UserError(f"cannot read {path} as {kind}: {explain(error)}") from error
