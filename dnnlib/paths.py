"""The cache, locks, and files that appear whole or not at all."""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from dnnlib.errors import UserError

PARTIAL_SUFFIX = ".partial"
PARTIAL_PATTERN = f".*.{'[0-9a-f]' * 8}{PARTIAL_SUFFIX}"  # What a killed `atomic_path` leaves.


def cache_dir(*parts: str) -> Path:
    """A folder under `FRUGAN_CACHE_DIR`, which defaults to `~/.cache/frugan`. It is not created."""
    return user_path(os.environ.get("FRUGAN_CACHE_DIR") or "~/.cache/frugan").joinpath(*parts)


def user_path(text: str | Path) -> Path:
    """A shell leaves the `~` of `--flag=~/x` as it is. Like a shell, this keeps an unknown `~name`."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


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
        with suppress(OSError):  # Windows and many network file systems refuse this for a folder.
            _flush(path.parent)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(partial), partial):
            raise  # Not about this file.
        raise UserError(f"cannot write {path}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)


def try_lock(folder: Path, name: str) -> ExitStack | None:
    """A lock that is held until it is closed or the process ends. None if another has it."""
    import filelock  # Slow to import, and a dry run does not need it.

    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot write {folder}: {error.strerror}") from error
    held = ExitStack()
    try:
        held.enter_context(filelock.FileLock(folder / name, timeout=0))
    except filelock.Timeout:
        return None
    except (OSError, NotImplementedError) as error:
        raise UserError(f"cannot lock {folder}: {getattr(error, 'strerror', error)}") from error
    return held


@contextmanager
def where_supported() -> Iterator[None]:
    """For `fsync`, which some file systems do not offer."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)  # Windows syncs no reader.
    try:
        with where_supported():
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
