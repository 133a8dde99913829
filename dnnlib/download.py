"""Downloads that are fetched once and reach the cache whole or not at all."""

import hashlib
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

import requests

from dnnlib.cli import progress_bar
from dnnlib.util import UserError, atomic_path, cache_dir

MAX_DOWNLOAD_BYTES = 16 << 30
CHUNK_BYTES = 1 << 20
TIMEOUT_SECONDS = (10, 60)  # To connect, and between two packets.


def is_url(source: str | Path) -> bool:
    return str(source).lower().startswith(("http://", "https://"))


def is_web_page(head: bytes) -> bool:
    """Whether a file's first bytes are those of an error or login page."""
    return re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)", head, re.I) is not None


def cache_path(url: str) -> Path:
    """Where `fetch` keeps the file. The digest tells apart addresses that end alike."""
    name = re.sub(r"[^\w.-]", "_", unquote(url.split("?")[0].rpartition("/")[2]), flags=re.ASCII)[-100:]
    return cache_dir("downloads", f"{hashlib.sha256(url.encode()).hexdigest()[:12]}-{name}")


def local_path(source: str | Path) -> Path:
    """The file behind a path, a file:// address or a web address, which is fetched."""
    if is_url(source):
        return fetch(str(source))
    if str(source).startswith("file://"):
        return Path(url2pathname(urlsplit(str(source)).path))
    return Path(source).expanduser()


def fetch(url: str, sha256: str | None = None) -> Path:
    """The cached copy of `url`, downloaded if need be. `sha256` is the digest in hex, or its start."""
    path = cache_path(url)
    if path.exists():
        if not _has_digest(path, sha256):
            raise UserError(f"{path} is not the file at {url}: its SHA-256 should start {sha256}; delete it")
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot create {path.parent}: {error.strerror}; set FRUGAN_CACHE_DIR") from error
    try:
        with atomic_path(path) as partial:
            _download(url, partial)
            if not _has_digest(partial, sha256):
                raise _BadResponse(f"its SHA-256 does not start {sha256}")
    except (requests.RequestException, _BadResponse) as error:
        raise UserError(
            f"cannot download {url} ({_cause(error)}); get it another way and save it as {path}"
        ) from error
    return path


class _BadResponse(Exception):
    """The server answered, but not with the file."""


def _download(url: str, path: Path) -> None:
    with requests.get(url, stream=True, timeout=TIMEOUT_SECONDS) as response, path.open("wb") as file:
        if not response.ok:
            raise _BadResponse(f"HTTP {response.status_code} {response.reason}")
        length = response.headers.get("Content-Length", "")
        announced = int(length) if length.isdigit() else 0
        with progress_bar(f"Downloading {url.rpartition('/')[2][:40]}", announced / 1e6 or None, "MB") as bar:
            bar.unit_scale = True
            for chunk in response.iter_content(CHUNK_BYTES):
                if file.tell() == 0 and is_web_page(chunk):
                    raise _BadResponse("the server sent a web page")
                if max(announced, file.tell()) > MAX_DOWNLOAD_BYTES:
                    raise _BadResponse(f"it is larger than {MAX_DOWNLOAD_BYTES >> 30} GiB")
                bar.update(file.write(chunk) / 1e6)
        if file.tell() == 0:
            raise _BadResponse("the server sent nothing")


def _has_digest(path: Path, sha256: str | None) -> bool:
    if sha256 is None:
        return True
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().startswith(sha256.lower())


def _cause(error: Exception) -> str:
    """The messages of requests run to several hundred characters of nested exceptions."""
    causes = {
        requests.exceptions.ChunkedEncodingError: "the transfer broke off",
        requests.exceptions.SSLError: "the TLS connection failed",
        requests.Timeout: "timed out",
        requests.ConnectionError: "no connection",
    }
    return next((cause for kind, cause in causes.items() if isinstance(error, kind)), str(error))
