"""NVIDIA's dataset format: numbered, uncompressed PNGs and `dataset.json`, in a zip or a folder."""

import json
import shutil
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from dnnlib import UserError, outputs
from dnnlib.paths import PARTIAL_SUFFIX
from training.data.labels import Labels

PNG_COLOUR_TYPES = {1: 0, 3: 2}  # By the number of channels.

Write = Callable[[str, bytes], None]


def image_name(number: int) -> str:
    return f"{number // 1000:05}/img{number:08}.png"


def label_file(numbers: list[int], labels: Labels | None, origin: str = "") -> bytes:
    """With the source's `fingerprint`, a set that holds both can tell that these are its own images."""
    pairs = labels and list(zip(map(image_name, numbers), labels.values[numbers].tolist(), strict=True))
    names = {"class_names": labels.class_names} if labels and labels.class_names else {}
    mark = {"comment": str(outputs.Mark("dataset", origin))} if origin else {}
    return json.dumps({"labels": pairs, **names, **mark}).encode()


def uncompressed_png(pixels: np.ndarray) -> bytes:
    """Pillow would search for the best filter of each row, which is slow and gains nothing here."""
    height, width, channels = pixels.shape if pixels.ndim == 3 else (*pixels.shape, 1)
    rows = np.zeros((height, 1 + width * channels), np.uint8)  # Each starts with 0, for "no filter".
    rows[:, 1:] = pixels.reshape(height, -1)
    header = struct.pack(">2I5B", width, height, 8, PNG_COLOUR_TYPES[channels], 0, 0, 0)
    parts = [outputs.PNG_SIGNATURE]
    for kind, body in (b"IHDR", header), (b"IDAT", zlib.compress(rows.data, 0)), (b"IEND", b""):
        parts += [len(body).to_bytes(4), kind, body, zlib.crc32(body, zlib.crc32(kind)).to_bytes(4)]
    return b"".join(parts)


@contextmanager
def open_destination(path: Path) -> Iterator[Write]:
    """Nothing appears at `path` unless the block ends without an error."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _zip(path) if path.suffix.lower() == ".zip" else _folder(path) as write:
            yield write
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error


@contextmanager
def _zip(path: Path) -> Iterator[Write]:
    with outputs.replacing(path, "dataset") as partial, zipfile.ZipFile(partial, "w") as archive:
        archive.comment = bytes(outputs.Mark("dataset"))

        def write(name: str, data: bytes) -> None:
            member = zipfile.ZipInfo(name)  # Has a fixed date, so equal inputs give equal archives.
            member.external_attr = 0o644 << 16
            archive.writestr(member, data)

        yield write


@contextmanager
def _folder(path: Path) -> Iterator[Write]:
    # Inside the folder, which may be a mount point. The name is hidden, so no reader takes it for data.
    staging = path / f".images{PARTIAL_SUFFIX}"
    existed = path.exists()
    if existed and (not path.is_dir() or any(entry != staging for entry in path.iterdir())):
        raise UserError(f"{path} is in the way: --dest must be a new or empty folder, or end in .zip")
    if staging.exists():
        raise UserError(f"{staging} is from a conversion that is running or was killed; remove it to go on")

    def write(name: str, data: bytes) -> None:
        (staging / name).parent.mkdir(exist_ok=True)
        (staging / name).write_bytes(data)

    staging.mkdir(parents=True)
    try:
        yield write
        for entry in list(staging.iterdir()):
            entry.rename(path / entry.name)
    finally:
        shutil.rmtree(staging)
        if not existed and not any(path.iterdir()):
            path.rmdir()
