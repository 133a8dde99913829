"""A folder and a zip behind one interface: names, and bytes by name. Both can be read from threads."""

import os
import stat
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from dnnlib import UserError

MAX_FILE_BYTES = 512 << 20
# HEIC is listed although Pillow cannot read it: such photos must be reported, not taken for stray files.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".avif", ".jp2", ".tga", ".pbm", ".pgm", ".ppm", ".pnm", ".heic", ".heif"),
)
SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "lost+found", "$recycle.bin"}
ZIP_ENCRYPTED_FLAG = 1 << 0
ZIP_UTF8_FLAG = 1 << 11


class Files(ABC):
    """Names are relative, with forward slashes, and sorted. Hidden and system files are left out."""

    def __init__(self, path: Path, names: list[str]) -> None:
        self.path = path
        self.image_names = sorted(name for name in names if name.lower().endswith(IMAGE_SUFFIXES))
        self.other_names = sorted(set(names).difference(self.image_names))

    @abstractmethod
    def open(self, name: str) -> IO[bytes]: ...

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def stamp(self) -> list[Any]:
        """A value that changes whenever an image does, found without reading any."""

    def read(self, name: str) -> bytes:
        size = self.size(name)
        if size > MAX_FILE_BYTES:
            raise ValueError(f"{size >> 20:,} MiB is past the limit of {MAX_FILE_BYTES >> 20} MiB a file")
        with self.open(name) as file:
            return file.read(size)  # Bounded, even if a zip understates the size.

    def checksum(self, name: str) -> int:
        return zlib.crc32(self.read(name))


class Folder(Files):
    def __init__(self, path: Path) -> None:
        super().__init__(path, list(_walk(path)))

    def open(self, name: str) -> IO[bytes]:
        self.size(name)  # Opening a named pipe would block.
        return (self.path / name).open("rb")

    def size(self, name: str) -> int:
        status = (self.path / name).stat()
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("not a regular file")
        return status.st_size

    def stamp(self) -> list[Any]:
        return [(name, _change_stamp(self.path / name)) for name in self.image_names]


class Zip(Files):
    def __init__(self, path: Path) -> None:
        self._archive = zipfile.ZipFile(path)
        members = {_member_name(member): member for member in self._archive.infolist()}
        self._members = {
            name: member
            for name, member in members.items()
            if not name.endswith("/") and not any(map(_is_hidden, name.split("/")))
        }
        super().__init__(path, list(self._members))

    def __reduce__(self) -> tuple[Any, ...]:
        return open_files, (self.path,)

    def open(self, name: str) -> IO[bytes]:
        member = self._members[name]
        if member.flag_bits & ZIP_ENCRYPTED_FLAG:
            raise ValueError("protected by a password; unpack the zip first")
        # zipfile bounds the memory of these two methods only.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("not compressed with deflate; unpack the zip first")
        return self._archive.open(member)

    def size(self, name: str) -> int:
        return self._members[name].file_size

    def stamp(self) -> list[Any]:
        return [_change_stamp(self.path)]

    def checksum(self, name: str) -> int:
        return self._members[name].CRC


def open_files(path: str | Path) -> Files:
    """List a folder or a zip, which must hold at least one image."""
    if not str(path):
        raise UserError("the data path is empty; give a folder or a zip of images")
    path = Path(path).expanduser().absolute()
    try:
        files = Folder(path) if path.is_dir() else Zip(path)
    except FileNotFoundError:
        raise UserError(f"{path} does not exist") from None
    except OSError as error:
        raise UserError(f"cannot read {error.filename or path}: {error.strerror}") from error
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
        if path.suffix.lower() == ".zip":
            raise UserError(f"{path} is not a whole zip; it may be cut short or damaged ({error})") from error
        raise UserError(f"{path} is neither a folder nor a zip") from error
    if not files.image_names:
        others = f", only other files such as {printable(files.other_names[0])}" if files.other_names else ""
        raise UserError(f"{path} holds no images{others}")
    return files


def printable(name: str) -> str:
    """A name on one line, with control characters and undecodable bytes escaped."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in name)


def _is_hidden(part: str) -> bool:
    return (part.startswith(".") and part not in (".", "..")) or part.lower() in SYSTEM_NAMES


def _walk(root: Path) -> Iterator[str]:
    """Follows links to folders, except those that lead back to a folder above them."""
    pending = [(root, "", frozenset(root.resolve().parents))]
    while pending:
        folder, prefix, above = pending.pop()
        if (real := folder.resolve()) in above:
            continue
        with os.scandir(folder) as entries:
            for entry in entries:
                if _is_hidden(entry.name):
                    continue
                if entry.is_dir():
                    pending.append((Path(entry), f"{prefix}{entry.name}/", above | {real}))
                else:
                    yield prefix + entry.name


def _member_name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    if not name.isascii() and not member.flag_bits & ZIP_UTF8_FLAG:
        with suppress(UnicodeError):  # macOS writes UTF-8 without the flag that says so.
            name = name.encode("cp437").decode()
    return name.replace("\\", "/").removeprefix("./")


def _change_stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None  # A broken link, which is reported when it is read.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
