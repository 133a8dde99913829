"""Keep what Frugan wrote out of the images that it reads, unless the user asked for it."""

import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dnnlib import UserError, outputs
from training.data.files import MAX_FILE_BYTES, Files, open_files, some_of
from training.data.labels import LABEL_FILE


def open_images(path: str | Path, keep_samples: bool = False, unfiltered: bool = False) -> Files:
    """Naming a folder of nothing but Frugan's output asks for its samples, but never for its sheets.

    `unfiltered` keeps all of that output, and lists an image once for each path that leads to it.
    """
    files = open_files(path, every_path=unfiltered)
    kinds = {} if unfiltered else _kinds(files)
    keep_samples = keep_samples or len(kinds) == len(files.image_names)
    files.own_output = [name for name, kind in kinds.items() if not (keep_samples and kind == "sample")]
    files.image_names = sorted(set(files.image_names).difference(files.own_output))
    if not files.image_names:
        raise UserError(f"{files.path} holds no images but Frugan's own sheets: {some_of(files.own_output)}")
    return files


def fingerprint(files: Files, name: str) -> str:
    """Tells a file by its own name and size, without giving that name away."""
    with suppress(OSError, ValueError):
        return f"{_name_digest(name)}-{files.size(name)}"
    return ""


def _kinds(files: Files) -> dict[str, str]:
    """Of the images that Frugan wrote."""
    runs = {name.removesuffix(outputs.OPTIONS_FILE) for name in files.other_names}
    kinds = {name: mark.kind for name in files.image_names if (mark := _picture_mark(files, name, runs))}
    converted = tuple(_converted_folders(files))
    return kinds | {name: "dataset" for name in files.image_names if name.startswith(converted)}


def _picture_mark(files: Files, name: str, runs: set[str]) -> outputs.Mark | None:
    folder, slash, base = name.rpartition("/")
    if folder + slash in runs and (mark := outputs.run_file_mark(base)):
        return mark
    return _read_mark(files, name) if outputs.PICTURE_NAME.fullmatch(base) else None


def _converted_folders(files: Files) -> Iterator[str]:
    """Those that the dataset tool made from images that are here too. Others are data like any."""
    for label_file in files.other_names:
        if label_file.endswith(f"/{LABEL_FILE}") and (mark := _read_mark(files, label_file)):
            folder = label_file.removesuffix(LABEL_FILE)
            others = (name for name in files.image_names if not name.startswith(folder))
            namesakes = (name for name in others if mark.detail.startswith(_name_digest(name)))
            if any(fingerprint(files, name) == mark.detail for name in namesakes):
                yield folder


def _read_mark(files: Files, name: str) -> outputs.Mark | None:
    with suppress(Exception), files.open(name) as file:  # A fault is reported when the file is used.
        return outputs.read_mark(file) if files.size(name) <= MAX_FILE_BYTES else None
    return None


def _name_digest(name: str) -> str:
    return f"{zlib.crc32(os.fsencode(name.rpartition('/')[2])):08x}"
