"""Tensors as pickles and `torch.save` hold them, read without running any code of the file.

`torch.load` does this only for its zip format, and refuses a whole file over one unknown name.
Each tensor of a plain pickle, and weights saved before PyTorch 1.6, are in the older format: five pickles in
a row, and then each storage's length and bytes.
"""

import io
import pickle
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dnnlib.unpickling import Resolver, Unpickler, require_keys

MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
ZIP_START = b"PK\x03\x04"
STARTS = (ZIP_START, pickle.dumps(MAGIC_NUMBER, protocol=2))
STORAGE_DTYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class NotNumbers(pickle.UnpicklingError):
    """The file names something that is neither a tensor nor a plain container."""


@dataclass(frozen=True)
class Stored:
    """Keeps a tensor from the pickle's operations. Unpacking one would make an object of each of its rows."""

    tensor: Tensor


def load_weights(path: Path) -> Any:
    """What `torch.save` wrote, in either format, on the CPU."""
    if zipfile.is_zipfile(path):
        return torch.load(path, map_location="cpu", weights_only=True)
    return _unwrapped(load_old_format(path.read_bytes()), {})


def _unwrapped(value: Any, done: dict[int, Any]) -> Any:
    if isinstance(value, dict) and id(value) not in done:
        done[id(value)] = {key: _unwrapped(part, done) for key, part in value.items()}
    return value.tensor if isinstance(value, Stored) else done.get(id(value), value)


def load(data: bytes, others: Resolver) -> Any:
    """Either format. Tensors come back as `Stored`, and `others` stands in for all else that is named."""
    if not data.startswith(ZIP_START):
        return load_old_format(data, others)
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        folder = archive.namelist()[0].partition("/")[0]
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            raise ValueError("it is compressed, which torch.save never does")
        reader = _StorageUnpickler(io.BytesIO(archive.read(f"{folder}/data.pkl")), len(data), others)
        content = reader.load()
        for key, storage in reader.storages.items():
            with archive.open(f"{folder}/data/{key}") as file:
                _fill(storage, file)
    return content


def _fill(storage: Tensor, file: Any) -> None:
    if file.readinto(storage.view(torch.uint8).numpy().data) < storage.nbytes:
        raise ValueError("a tensor is cut short")


def load_old_format(data: bytes, others: Resolver | None = None) -> Any:
    """Tensors and storages come back as `Stored`."""
    file = io.BytesIO(data)
    reader = _StorageUnpickler(file, len(data), others)
    if reader.load() != MAGIC_NUMBER:
        raise ValueError("a tensor is not in torch's format")
    _protocol, _machine, content, keys = (reader.load() for _ in range(4))
    require_keys(keys)
    for key in keys:
        storage = reader.storages.pop(key)
        if file.read(8) != len(storage).to_bytes(8, "little"):
            raise ValueError("a tensor is cut short")
        _fill(storage, file)
    if reader.storages:
        raise ValueError("a tensor has no data")
    return content


def _tensor(
    storage: Stored, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any
) -> Stored:
    return Stored(
        torch.as_strided(storage.tensor, shape, strides, offset)
    )  # Raises if it leaves the storage.


def _mapping(pairs: Any = ()) -> dict[Any, Any]:
    """Python 2 gives an `OrderedDict` its items as an argument."""
    if not isinstance(pairs, list | tuple):
        raise ValueError("a mapping is not made of pairs")
    require_keys([key for key, _ in pairs])
    return dict(pairs)


STAND_INS: dict[tuple[str, str], Callable[..., Any]] = {
    ("collections", "OrderedDict"): _mapping,
    ("torch._utils", "_rebuild_tensor"): _tensor,
    ("torch._utils", "_rebuild_tensor_v2"): _tensor,
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
    ("torch._utils", "_rebuild_parameter_with_state"): lambda tensor, *_: tensor,
}


class _StorageUnpickler(Unpickler):
    def __init__(self, file: io.BytesIO, size: int, others: Resolver | None) -> None:
        super().__init__(file, size, partial(_stand_in, others))
        self.storages: dict[str, Tensor] = {}  # Empty until their bytes, which come last, are read.

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "module":  # The old format stores a layer's class with its source.
            return pid[1]
        _, storage_type, key, _device, length, *views = pid
        require_keys([key])
        if views not in ([], [None]) or not isinstance(length, int):
            raise ValueError("a tensor is not in torch's format")
        if key not in self.storages:
            dtype = storage_type()
            self.spend(length * dtype.itemsize)
            self.storages[key] = torch.empty(length, dtype=dtype)
        return Stored(self.storages[key])


def _stand_in(others: Resolver | None, module: str, name: str) -> Callable[..., Any]:
    if module in ("torch", "torch.cuda") and name in STORAGE_DTYPES:
        return lambda: STORAGE_DTYPES[name]
    if others:
        return others(module, name)
    if (module, name) not in STAND_INS:
        raise NotNumbers(f"{module}.{name}")
    return STAND_INS[module, name]
