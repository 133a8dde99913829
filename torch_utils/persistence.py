"""Tensors and a JSON header in one safetensors file, with a kind, a format version and a checksum."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from dnnlib import UserError, atomic_path
from dnnlib.errors import gist

#: The checksum is the SHA-256 of the whole file, with this in the checksum's own place.
BLANK = "0" * 64
FIRST_VERSION_WITH_CHECKSUM = 2
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit.


class DamagedFile(UserError):
    """The file is cut short, has changed since it was written, or is no safetensors file."""


def save(
    path: Path, kind: str, version: int, tensors: Mapping[str, Tensor], header: Mapping[str, Any]
) -> None:
    metadata = {"kind": kind, "format_version": str(version), "header": json.dumps(header), "sha256": BLANK}
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    data = safetensors.torch.save(plain, metadata)
    before, after = _around_checksum(data, BLANK)
    with atomic_path(path) as partial, partial.open("wb") as file:
        file.writelines([before, hashlib.sha256(data).hexdigest().encode(), after])


def load(path: Path, kind: str, version: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the header of a file written with format `version` or an earlier one."""
    data = path.read_bytes()  # Not mapped, since the file may be replaced while its tensors live.
    try:
        metadata = _metadata(data)
        if "sha256" in metadata:
            _verify(data, metadata["sha256"])
        tensors = safetensors.torch.load(data)
        if metadata.get("kind") != kind:
            raise UserError(f"{path} is a {metadata.get('kind', 'safetensors file')[:60]}, not a {kind}")
        if (found := int(metadata["format_version"])) > version:
            raise UserError(
                f"{path} has format version {found}, and this Frugan reads up to {version}; upgrade Frugan"
            )
        if "sha256" not in metadata:
            _check_without_checksum(found, tensors)
        return tensors, json.loads(metadata["header"])
    except (safetensors.SafetensorError, AttributeError, LookupError, RecursionError, ValueError) as error:
        raise DamagedFile(f"{path} is truncated or damaged ({gist(error)})") from error


def read_header(path: Path) -> dict[str, Any]:
    """The header alone, unverified."""
    try:
        with path.open("rb") as file:
            start = file.read(8)
            data = start + file.read(min(int.from_bytes(start, "little"), MAX_HEADER_BYTES))
        return dict(json.loads(_metadata(data)["header"]))
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise DamagedFile(f"{path} is truncated or damaged ({gist(error)})") from error


def _metadata(data: bytes) -> dict[str, str]:
    """safetensors gives it only for a path, and only for one that is valid Unicode."""
    length = min(int.from_bytes(data[:8], "little"), MAX_HEADER_BYTES)
    return json.loads(data[8 : 8 + length]).get("__metadata__") or {}


def _around_checksum(data: bytes, checksum: str) -> tuple[memoryview, memoryview]:
    start = data.index(f'"sha256":"{checksum}"'.encode()) + len('"sha256":"')
    return memoryview(data)[:start], memoryview(data)[start + len(checksum) :]


def _verify(data: bytes, checksum: str) -> None:
    before, after = _around_checksum(data, checksum)
    digest = hashlib.sha256(before)
    digest.update(BLANK.encode())
    digest.update(after)
    if digest.hexdigest() != checksum:
        raise ValueError("its checksum does not match")


def _check_without_checksum(version: int, tensors: Mapping[str, Tensor]) -> None:
    """A broken copy leaves zeros, and no layer's matrix is ever all zeros."""
    if version >= FIRST_VERSION_WITH_CHECKSUM:
        raise ValueError("its checksum is missing")
    for name, tensor in tensors.items():
        if name.endswith(".weight") and tensor.ndim > 1 and not tensor.any():
            raise ValueError(f"{name} is all zeros")
