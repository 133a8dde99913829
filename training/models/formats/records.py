"""What a pickle or a `torch.save` file holds, as plain data. None of its code is run.

Every name that it mentions resolves to a stand-in that only collects arguments and state.
"""

import hashlib
import io
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dnnlib import outputs
from dnnlib.unpickling import Inert, Unpickler
from torch_utils import torch_files
from training.models.rebuilding import MAX_TENSORS

MAX_NAME_LENGTH = 200
RECONSTRUCT = ("torch_utils.persistence", "_reconstruct_persistent_obj")
PERSISTENT = ".".join(RECONSTRUCT)


class Refused(Exception):
    """Completes a sentence that starts with the file's name."""


class Blueprint(NamedTuple):
    kind: str  # As a family names its networks.
    arguments: dict[str, Any]
    tensors: dict[str, Tensor]


class Record(Inert):
    """Any object. `origin` is the dotted name of its class, or of the function that made it."""

    def __init__(self, origin: str, *args: Any) -> None:
        super().__init__(*args)
        self.origin = origin

    def __call__(self, *args: Any) -> "Record":
        """dill makes classes by calls, and then calls those."""
        return Record(self.origin, *args)

    def __setitem__(self, *_: Any) -> None:
        """It may be of a subclass of dict, list or set."""

    extend = append = add = __setitem__

    def child(self, *names: str) -> "Record":
        return self.state["_modules"][names[0]].child(*names[1:]) if names else self

    def tensors(self) -> dict[str, Tensor]:
        """A module's `state_dict`."""
        return tensors_in(dict(islice(self._entries("", set()), 2 * MAX_TENSORS)))

    def _entries(self, prefix: str, visited: set[int]) -> Iterator[tuple[str, Any]]:
        """Each tensor, layer and empty slot below this module, by its dotted name."""
        if id(self) in visited:
            raise ValueError("a layer occurs twice")
        if len(prefix) > MAX_NAME_LENGTH:
            raise ValueError("its layers are nested too deeply")
        visited.add(id(self))
        derived = self.state.get("_non_persistent_buffers_set", ())
        if isinstance(derived, Record):  # A set, in a protocol before 4.
            derived = [name for names in derived.args[:1] for name in names[:100] if isinstance(name, str)]
        for table in ("_parameters", "_buffers", "_modules"):
            for name, entry in self.state[table].items():
                yield prefix + name, None if table == "_buffers" and name in derived else entry
                if isinstance(entry, Record) and table == "_modules":
                    yield from entry._entries(f"{prefix}{name}.", visited)


def unpickle(data: bytes) -> Any:
    if data.startswith(torch_files.STARTS):
        return torch_files.load(data, _stand_in)
    mark = outputs.read_mark(io.BytesIO(data))  # Frugan's own exports end in a checksum.
    if mark and hashlib.sha256(memoryview(data)[: -len(bytes(mark))]).hexdigest() != mark.detail:
        raise ValueError("its checksum does not match")
    return Unpickler(io.BytesIO(data), len(data), _stand_in).load()


def tensors_in(table: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: entry.tensor for name, entry in table.items() if isinstance(entry, torch_files.Stored)}


def require_stored(tensors: Mapping[str, Tensor], file_size: int) -> None:
    """Before any is copied: views can repeat one stored number any number of times."""
    if len(tensors) > MAX_TENSORS or sum(x.numel() for x in tensors.values()) > file_size:
        raise ValueError("it describes more weights than it holds")


def array(value: Any) -> Tensor:
    """A NumPy array or number, as a view of the file's bytes."""
    if isinstance(value, int | float):
        return torch.tensor(value)
    if value.state is None:  # Protocol 5.
        data, dtype, shape, order = value.args
    else:
        _, shape, dtype, fortran, data = value.state
        order = "F" if fortran else "C"
    numbers = np.frombuffer(data, _number_type(dtype)).reshape(shape, order=order)
    with warnings.catch_warnings(action="ignore"):  # The bytes are read-only, and are only read.
        return torch.from_numpy(numbers)


def fixed_noise(shape: tuple[int, ...], layer: int) -> Tensor:
    """For code that draws new noise for every picture. Here a seed must always give the same one."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(layer))


def _number_type(dtype: Record) -> str:
    if not (isinstance(code := dtype.args[0], str) and code[:1] in "biuf" and len(code) == 2):
        raise ValueError("a NumPy value is not a number")
    return code


def _scalar(dtype: Record, data: bytes) -> Any:
    try:
        return np.frombuffer(data, _number_type(dtype), count=1).item()
    except ValueError:
        return Record("numpy.scalar")


def _persistent(record: dict[str, Any]) -> Record:
    """NVIDIA's modules carry their source, which is never looked at."""
    module = Record(PERSISTENT)
    module.state = record["state"]
    return module


def _storage(data: bytes) -> Any:
    """Stands in for `torch.storage._load_from_bytes`, which unpickles its argument without limits."""
    try:
        return torch_files.load_old_format(data)
    except torch_files.NotNumbers:
        raise Refused("has a tensor that holds something other than numbers, so it was not opened") from None


STAND_INS: dict[tuple[str, str], Callable[..., Any]] = torch_files.STAND_INS | {
    RECONSTRUCT: _persistent,
    ("dnnlib.util", "EasyDict"): lambda: {},
    ("torch.storage", "_load_from_bytes"): _storage,
    **{(f"numpy.{core}.multiarray", "scalar"): _scalar for core in ("core", "_core")},
}


def _stand_in(module: str, name: str) -> Callable[..., Any]:
    return STAND_INS.get((module, name)) or partial(Record, f"{module}.{name}")
