"""Downloads that are fetched once and reach the cache whole or not at all."""

import hashlib
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

import requests
from requests.adapters import HTTPAdapter, Retry

from dnnlib.addresses import is_url, without_secrets
from dnnlib.console import progress_bar
from dnnlib.errors import UserError, gist
from dnnlib.paths import atomic_path, cache_dir, user_path

MAX_DOWNLOAD_BYTES = 16 << 30
CHUNK_BYTES = 1 << 20
TIMEOUT_SECONDS = (10, 60)  # To connect, and between two packets.
RETRY = Retry(
    total=4,
    connect=1,
    backoff_factor=0.5,
    status_forcelist=(408, 429, 500, 502, 503, 504),
    respect_retry_after_header=False,  # It may ask for hours.
    raise_on_status=False,
)
HUB_FILE = re.compile(r"https://huggingface\.co/([\w.-]+/[\w.-]+)/resolve/([^/]+)/([^?#]+)(\?download=true)?")


def is_web_page(head: bytes) -> bool:
    """Whether a file's first bytes are those of an error or login page."""
    return re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)", head, re.I) is not None


def hub_url(repository: str, file: str, revision: str = "main") -> str:
    return f"https://huggingface.co/{repository}/resolve/{revision}/{file}"


def cache_path(url: str) -> Path:
    """Where `fetch` looks first. The digest tells apart addresses that end alike."""
    name = re.sub(r"[^\w.-]", "_", unquote(without_secrets(url).rpartition("/")[2]), flags=re.ASCII)[-100:]
    return cache_dir("downloads", f"{hashlib.sha256(url.encode(errors='replace')).hexdigest()[:12]}-{name}")


def local_path(source: str | Path) -> Path:
    """The file behind a path, a file:// address or a web address, which is fetched."""
    if is_url(source):
        return fetch(str(source))
    if str(source).startswith("file://"):
        return Path(url2pathname(urlsplit(str(source)).path))
    return user_path(source)


def fetch(url: str, sha256: str | None = None) -> Path:
    """The cached copy of `url`, downloaded if need be. `sha256` is the digest in hex, or its start."""
    path, shown = cache_path(url), without_secrets(url)
    try:
        if not path.exists():
            if not (hub_file := HUB_FILE.fullmatch(url)):
                _download(url, path, sha256)
                return path
            path = _from_hub(*map(unquote, hub_file.groups()[:3]))
    except (requests.RequestException, _BadResponse) as error:
        raise UserError(
            f"cannot download {shown} ({_cause(error)}); get it another way and save it as {path}"
        ) from None  # The cause may quote the whole address.
    if not _has_digest(path, sha256):
        raise UserError(
            f"{path.resolve()} is not the file at {shown}: its SHA-256 should start {sha256}; delete it"
        )
    return path


def forget(path: Path) -> bool:
    """Delete a bad download, unless it lies in another program's cache."""
    if own := path.is_relative_to(cache_dir()):
        for file in (path.resolve(), path):  # The hub's client links to what it stores.
            file.unlink(missing_ok=True)
    return own


class _BadResponse(Exception):
    """The server answered, but not with the file."""


def _from_hub(repository: str, revision: str, file: str) -> Path:
    """Its client follows `HF_ENDPOINT`, `HF_HUB_OFFLINE` and the user's token, and retries by itself."""
    import huggingface_hub

    ours: dict[str, Any] = {"cache_dir": cache_dir("features")}
    try:
        for cache in (ours, {}):  # Then the user's own.
            cached = huggingface_hub.try_to_load_from_cache(repository, file, revision=revision, **cache)
            if isinstance(cached, str):
                return Path(cached)
        return Path(huggingface_hub.hf_hub_download(repository, file, revision=revision, **ours))
    except Exception as error:  # The client passes on the errors of its HTTP library and of the disk.
        if huggingface_hub.constants.HF_HUB_OFFLINE:
            raise _BadResponse("HF_HUB_OFFLINE is set") from error
        cause = re.sub(r"https?://[^\s']+", lambda url: without_secrets(url[0]), str(error))
        raise _BadResponse(gist(cause.split(". ")[0] or error)) from error


def _download(url: str, path: Path, sha256: str | None) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot create {path.parent}: {error.strerror}; set FRUGAN_CACHE_DIR") from error
    with atomic_path(path) as partial, requests.Session() as session:
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=RETRY))
        with session.get(url, stream=True, timeout=TIMEOUT_SECONDS) as response:
            _receive(response, partial, path.name.partition("-")[2][:40])
        if not _has_digest(partial, sha256):
            raise _BadResponse(f"its SHA-256 does not start {sha256}")


def _receive(response: requests.Response, path: Path, name: str) -> None:
    if not response.ok:
        raise _BadResponse(f"HTTP {response.status_code} {response.reason}")
    length = response.headers.get("Content-Length", "")
    announced = int(length) if length.isdigit() else 0
    with path.open("wb") as file, progress_bar(f"Downloading {name}", announced / 1e6 or None, "MB") as bar:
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
    """The messages of requests run to several hundred characters, and quote the address with its secrets."""
    causes = {
        requests.exceptions.ChunkedEncodingError: "the transfer broke off",
        requests.exceptions.SSLError: "the TLS connection failed",
        requests.Timeout: "timed out",
        requests.ConnectionError: "no connection",
        _BadResponse: str(error),
    }
    return next((cause for kind, cause in causes.items() if isinstance(error, kind)), type(error).__name__)
