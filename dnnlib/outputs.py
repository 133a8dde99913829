"""Which files are Frugan's own. It replaces no others, and takes none of these for a user's images.

Each file that a command writes holds a mark, where its format allows a comment: at the start of a PNG, and
at the very end of anything else. A run folder's files are known by their names.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Literal, NamedTuple

from dnnlib.errors import UserError
from dnnlib.paths import atomic_path

#: A sample is one generated picture. A sheet is any other picture, such as a grid.
Kind = Literal["sample", "sheet", "video", "codes", "export", "dataset", "report", "manifest"]

OPTIONS_FILE = "training_options.json"  # A folder that holds it is a run's.
SNAPSHOT_PREFIX, STATE_PREFIX, SUFFIX = "network-snapshot-", "training-state-", ".safetensors"
STAMP = r"\d{6,}(?:_\d{3})?"
RUN_FILE = re.compile(
    rf"log\.txt|stats\.jsonl|report\.html|metric-\w+\.jsonl|(best|status|training_options|training_set)\.json"
    rf"|(reals|nearest|discriminator-view|fakes_init|fakes{STAMP}|memorization-{STAMP}(-drs)?)\.png"
    rf"|({SNAPSHOT_PREFIX}{STAMP}|{STATE_PREFIX}\d+)\{SUFFIX}"
)
RUN_FILE_KINDS = {".png": "sheet", ".html": "report"}
#: Only these need be opened to tell the user's images from Frugan's. Whoever renames a picture adopts it.
PICTURE_NAME = re.compile(
    r"(seed|proj|grid|target|memorization|fakes|reals|nearest|discrim|curves|\d+-\d+).*\.png|.*\.gif", re.I
)

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
WINDOW = 128  # Bytes at a file's start or end.
MARK = rb"Written by Frugan: (\w+) ([\w-]*);"
MARK_AT_END = re.compile(MARK + rb".{0,5}\Z", re.DOTALL)  # Not that of a member of the user's archive.


class Mark(NamedTuple):
    kind: str
    detail: str = ""  # A picture's label, or an export's checksum.

    def __str__(self) -> str:
        return f"Written by Frugan: {self.kind} {self.detail};"

    def __bytes__(self) -> bytes:
        return str(self).encode()


def label_of(text: str) -> str:
    """For a mark and a file's name: the text itself if it is plain, and otherwise with a digest."""
    plain = re.sub(r"\W+", "_", text, flags=re.ASCII)[:30]
    return plain if plain == text else f"{plain}-{hashlib.sha256(ascii(text).encode()).hexdigest()[:8]}"


def read_mark(file: IO[bytes]) -> Mark | None:
    if (head := file.read(WINDOW)).startswith(PNG_SIGNATURE):
        found = re.search(MARK, head)
    else:
        file.seek(max(file.seek(0, os.SEEK_END) - WINDOW, 0))
        found = MARK_AT_END.search(file.read())
    return Mark(found[1].decode(), found[2].decode()) if found else None


def run_file_mark(name: str) -> Mark | None:
    """What a file of this name is, if it lies in a run folder."""
    return Mark(RUN_FILE_KINDS.get(Path(name).suffix, "run")) if RUN_FILE.fullmatch(name) else None


def mark_of(path: Path) -> Mark | None:
    """None for a file that Frugan did not write."""
    if (mark := run_file_mark(path.name)) and (path.parent / OPTIONS_FILE).exists():
        return mark
    with suppress(OSError):
        if path.is_file():  # Opening a named pipe would block.
            with path.open("rb") as file:
                return read_mark(file)
    return None


def claim(path: Path, kind: Kind, label: str = "") -> Path | None:
    """Refuse to replace anything but Frugan's output of the same kind.

    If that shows another label, it is kept too, and the name to which it must move is returned.
    """
    mark = _replaceable(path, kind)
    if mark is None or kind == "export" or mark.detail in ("", label):
        return None
    _replaceable(aside := _with_label(path, mark.detail), kind)
    return aside


def claim_run_folder(folder: Path) -> None:
    """For a new run, which would append to, replace or delete every file with one of a run's names."""
    names = sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []
    if taken := [name for name in names if RUN_FILE.fullmatch(name)]:
        raise UserError(
            f"{folder} holds files that a new run would change ({', '.join(taken[:3])}); name another folder"
        )


@contextmanager
def replacing(path: Path, kind: Kind, label: str = "") -> Iterator[Path]:
    """`atomic_path` for a command's result. What is written must hold its mark."""
    aside = claim(path, kind, label)
    with atomic_path(path) as partial:
        yield partial
        if aside:
            path.replace(aside)
    if label and mark_of(earlier := _with_label(path, label)) == Mark(kind, label):
        earlier.unlink()  # The same picture, from before it moved aside.


def _replaceable(path: Path, kind: Kind) -> Mark | None:
    if not os.path.lexists(path) or (path.is_file() and path.stat().st_size == 0):
        return None
    mark = mark_of(path)
    if mark is None or mark.kind != kind:
        origin = "is not marked as Frugan's own" if mark is None else f"is no {kind}"
        raise UserError(f"{path} exists and {origin}, so it is not replaced; move it, or write elsewhere")
    return mark


def _with_label(path: Path, label: str) -> Path:
    return path.with_stem(f"{path.stem}-{label}")
