"""Tensors and a JSON header in one safetensors file, with a kind and a format version."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from dnnlib import UserError, atomic_path


class DamagedFile(UserError):
    """The file is cut short, or is no safetensors file."""


def save(
    path: Path, kind: str, version: int, tensors: Mapping[str, Tensor], header: Mapping[str, Any]
) -> None:
    metadata = {"kind": kind, "format_version": str(version), "header": json.dumps(header)}
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with atomic_path(path) as partial:
        partial.write_bytes(safetensors.torch.save(plain, metadata))


def load(path: Path, kind: str, version: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the header of a file written with format `version` or an earlier one."""
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("kind") != kind:
                raise UserError(f"{path} is a {metadata.get('kind', 'safetensors file')}, not a {kind}")
            if int(metadata["format_version"]) > version:
                raise UserError(
                    f"{path} has format version {metadata['format_version']}, and this Frugan reads "
                    f"up to {version}; upgrade Frugan"
                )
            # Copies, since a mapped file may be replaced or deleted while its tensors live.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            return tensors, json.loads(metadata["header"])
    except safetensors.SafetensorError as error:
        raise DamagedFile(f"{path} is truncated or damaged ({error})") from error
