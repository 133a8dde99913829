"""A folder, a zip and a video behind one interface: names, and bytes by name. Threads may share one."""

import heapq
import os
import stat
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from dnnlib import UserError
from dnnlib.addresses import is_url
from dnnlib.paths import user_path
from training.data import video

MAX_FILE_BYTES = 512 << 20
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".avif", ".jp2", ".tga", ".pbm", ".pgm", ".ppm", ".pnm", ".heic", ".heif", ".hif"),
)
SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "lost+found", "$recycle.bin"}
ZIP_ENCRYPTED_FLAG = 1 << 0
ZIP_UTF8_FLAG = 1 << 11


class Files(ABC):
    """Names are relative, with forward slashes, and sorted. Hidden and system files are left out."""

    def __init__(self, path: Path, names: list[str], folders: Iterable[str]) -> None:
        self.path = path
        self.image_names = sorted(filter(_is_image, names))
        self.other_names = sorted(set(names).difference(self.image_names))
        self.folders = sorted(folders)  # Each with a slash at its end.
        self.own_output: list[str] = []  # What `open_images` has taken out of `image_names`.
        self.repeats: list[str] = []  # Links to what is listed under another name.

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

    def describe_left_out(self) -> list[str]:
        groups = {"Frugan's own output": self.own_output, "links to what is there already": self.repeats}
        return [f"Left out, as {why}: {some_of(names)}" for why, names in groups.items() if names]


class Folder(Files):
    def __init__(self, path: Path, every_path: bool) -> None:
        names, folders, repeats = _walk(path, every_path)
        super().__init__(path, names, folders)
        self.repeats = repeats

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
    def __init__(self, path: Path, archive: Path | None = None) -> None:
        self._archive = zipfile.ZipFile(archive or path)
        members = {_member_name(member): member for member in self._archive.infolist()}
        self._members = {
            name: member
            for name, member in members.items()
            if not name.endswith("/") and not any(map(_is_hidden, name.split("/")))
        }
        paths = [name.split("/")[:-1] for name in members if not any(map(_is_hidden, name.split("/")))]
        folders = {"/".join(parts[:depth]) + "/" for parts in paths for depth in range(1, len(parts[:3]) + 1)}
        super().__init__(path, list(self._members), folders)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path,)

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


class Video(Zip):
    def __init__(self, path: Path) -> None:
        super().__init__(path, video.frames_of(path))

    def describe_left_out(self) -> list[str]:
        return [f"These are at most {video.MAX_RATE} frames a second, without near duplicates"]


def open_files(path: str | Path, every_path: bool = False) -> Files:
    """List a folder, a zip or a video, which must hold at least one image.

    `every_path` lists an image once for each path that leads to it.
    """
    if not str(path):
        raise UserError("the data path is empty; give a folder or a zip of images")
    path = local_data(path)
    try:
        in_one_file = Video if path.suffix.lower() in video.SUFFIXES else Zip
        files = Folder(path, every_path) if path.is_dir() else in_one_file(path)
    except FileNotFoundError:
        raise UserError(f"{path} does not exist") from None
    except OSError as error:
        raise UserError(f"cannot read {error.filename or path}: {error.strerror}") from error
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
        if path.suffix.lower() == ".zip":
            raise UserError(f"{path} is not a whole zip; it may be cut short or damaged ({error})") from error
        raise UserError(f"{path} is neither a folder nor a zip, nor a video") from error
    if not files.image_names:
        others = f", only other files such as {printable(files.other_names[0])}" if files.other_names else ""
        raise UserError(f"{path} holds no images{others}")
    return files


def local_data(source: str | Path) -> Path:
    """An address stands for its download."""
    if is_url(str(source)):
        from dnnlib import download  # Slow to import.

        return download.fetch(str(source))
    return user_path(source).absolute()


def printable(name: str) -> str:
    """A name on one line, with control characters and undecodable bytes escaped."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in name)


def some_of(names: list[str], most: int = 5) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(printable, names[:most])) + more


def _is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def _is_hidden(part: str) -> bool:
    return (part.startswith(".") and part not in (".", "..")) or part.lower() in SYSTEM_NAMES


def _walk(root: Path, every_path: bool) -> tuple[list[str], list[str], list[str]]:
    """The files, the folders, and the links that lead to an image or a folder a second time.

    Of several paths to one thing, that through the fewest links wins. None leads to a folder above the root.
    """
    names, folders, repeats = list[str](), list[str](), list[str]()
    real_root = root.resolve()
    pending = [
        (0, "", str(real_root), set(map(str, real_root.parents)))
    ]  # Links, name, real path, paths seen.
    while pending:
        links, name, real, seen = heapq.heappop(pending)
        if real in seen:
            repeats.append(name)
            continue
        seen = set(seen) if every_path else seen
        seen.add(real)
        if _is_image(name):
            names.append(name)
            continue
        folders.append(name)
        with os.scandir(root / name) as entries:
            for entry in entries:
                if _is_hidden(entry.name):
                    continue
                inner = name + entry.name + "/" * entry.is_dir()
                if not (entry.is_dir() or _is_image(inner)):
                    names.append(inner)
                elif entry.is_symlink():
                    heapq.heappush(pending, (links + 1, inner, os.path.realpath(entry), seen))
                else:
                    heapq.heappush(
                        pending, (links, inner, f"{real.rstrip(os.sep)}{os.sep}{entry.name}", seen)
                    )
    return names, folders[1:], repeats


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
