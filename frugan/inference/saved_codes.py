"""The .npz file in which the projector leaves its result: `w`, or else `z` and the label `c`."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dnnlib import UserError, outputs
from frugan.inference.labels import NO_LABEL, Label
from torch_utils.abilities import can

MAX_BYTES = 2**30


def write(path: Path, G: Any, codes: Tensor, label: Tensor) -> None:
    arrays: dict[str, Any] = {"w": codes} if can(G, "w_space") else {"z": codes, "c": label}
    with outputs.replacing(path, "codes") as partial, partial.open("w+b") as file:
        np.savez(file, **{name: array.cpu().numpy() for name, array in arrays.items()})
        with zipfile.ZipFile(file, "a") as archive:
            archive.comment = bytes(outputs.Mark("codes"))


def read(path: Path, G: Any) -> tuple[Tensor, Label]:
    if can(G, "w_space"):
        return _array(path, "w", (G.num_ws, G.w_dim)), NO_LABEL
    return _array(path, "z", (G.z_dim,)), Label(
        _array(path, "c", (G.c_dim,))[:1], ""
    ) if G.c_dim else NO_LABEL


def _array(path: Path, name: str, shape: tuple[int, ...]) -> Tensor:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.getinfo(f"{name}.npy").file_size > MAX_BYTES:
                raise UserError(f"{path} holds more than {MAX_BYTES >> 30} GiB of codes")
            with archive.open(f"{name}.npy") as member:
                rows = torch.from_numpy(np.lib.format.read_array(member).astype(np.float32))
    except (OSError, KeyError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} is not an .npz file with an array `{name}` ({error})") from error
    if rows.shape[1:] != shape or len(rows) == 0:
        needed = ", ".join(map(str, shape))
        raise UserError(f"`{name}` in {path} is {list(rows.shape)}, and this model needs [n, {needed}]")
    if not rows.isfinite().all():
        raise UserError(f"`{name}` in {path} is not finite")
    return rows
