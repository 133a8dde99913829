"""Errors, objects by name, locks, and files that appear whole or not at all."""

import errno
import fcntl
import os
import pkgutil
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, BinaryIO

PARTIAL_SUFFIX = ".partial"
PARTIAL_PATTERN = f".*.{'[0-9a-f]' * 8}{PARTIAL_SUFFIX}"  # What a killed `atomic_path` leaves.


class UserError(Exception):
    """A fault in the input or the environment. Commands print it as one line, without a traceback."""

    exit_code = 1


class EasyDict(dict[str, Any]):
    """A dict whose keys are also attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


def get_obj_by_name(name: str) -> Any:
    """Import `package.module.attribute`. The name must come from our code, never from a file."""
    return pkgutil.resolve_name(name)


def construct_class_by_name(*args: Any, class_name: str, **kwargs: Any) -> Any:
    return get_obj_by_name(class_name)(*args, **kwargs)


def cache_dir(*parts: str) -> Path:
    """A folder under `FRUGAN_CACHE_DIR`, which defaults to `~/.cache/frugan`. It is not created."""
    return user_path(os.environ.get("FRUGAN_CACHE_DIR") or "~/.cache/frugan").joinpath(*parts)


def user_path(text: str | Path) -> Path:
    """A shell leaves the `~` of `--flag=~/x` as it is. Like a shell, this keeps an unknown `~name`."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def is_url(source: str | Path) -> bool:
    return str(source).lower().startswith(("http://", "https://"))


def without_secrets(source: str) -> str:
    """An address without its user, password, query and fragment. Anything else is left as it is."""
    if not is_url(source):
        return source
    scheme, _, rest = source.partition("://")
    # Not urlsplit, which takes a password with a raw / or # for part of the path.
    has_password = re.match(r"[^/?#@\[]*:(?!\d*([/?#]|$))", rest)
    rest = re.sub(r"^[^@]*@([^/?#]*@)?" if has_password else r"^[^/?#]*@", "", rest)
    return f"{scheme}://{re.split('[?#]', rest)[0]}"


def open_url(url: str | Path) -> BinaryIO:
    """Open a local file, or the cached download of a web address, for reading."""
    from dnnlib.download import local_path  # Here, since it needs more than the standard library.

    return local_path(url).open("rb")


def first_line(error: Exception) -> str:
    """With its type, for a log: a compiler's errors run to pages."""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


def set_torch_defaults() -> None:
    """Call before torch is imported, which reads these once."""
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_dir("compiled")))  # Clusters wipe /tmp.
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Huge pages for large tensors on the host.


@contextmanager
def atomic_path(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path to write to. It replaces `path` once it is whole and on disk."""
    path = Path(path)
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}{PARTIAL_SUFFIX}")
    try:
        yield partial
        _flush(partial)
        partial.replace(path)
        with suppress(OSError):  # Many network file systems refuse this for a folder.
            _flush(path.parent)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(partial), partial):
            raise  # Not about this file.
        raise UserError(f"cannot write {path}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)


def try_lock(folder: Path, name: str) -> IO[str] | None:
    """An open file that is locked until it closes or the process ends. None if another has the lock."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / name).open("a")
    except OSError as error:
        raise UserError(f"cannot write {folder}: {error.strerror}") from error
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        file.close()
        if isinstance(error, BlockingIOError):
            return None
        raise UserError(
            f"cannot lock {folder} ({error.strerror}); use a file system that supports flock"
        ) from error
    return file


@contextmanager
def where_supported() -> Iterator[None]:
    """For `fsync`, which some file systems do not offer."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with where_supported():
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def format_time(seconds: float) -> str:
    """The two or three leading units, as in `3m 07s` or `2d 04h 10m`."""
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}d {hour:02}h {minute:02}m"
    if hours:
        return f"{hour}h {minute:02}m {second:02}s"
    return f"{minute}m {second:02}s" if minutes else f"{second}s"


def format_bytes(count: float) -> str:
    """As in `114 GB` or `3.5 MB`."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):  # noqa: B007
        if count >= size:
            break
    return f"{count / size:,.{int(count < 10 * size)}f} {unit}"
