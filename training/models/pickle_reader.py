"""Read the StyleGAN2 pickles of stylegan2-ada-pytorch and stylegan3 without running their code.

Such a file holds each module's source, constructor arguments and attributes. Every name that it
may mention resolves to a stand-in that only collects data, and our own networks are then built
from the arguments and filled with the tensors. The source is never looked at.
"""

import hashlib
import inspect
import io
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from dnnlib import EasyDict, UserError, outputs
from dnnlib.errors import gist
from dnnlib.unpickling import Inert, Unpickler
from torch_utils import torch_files
from torch_utils.persistence import DamagedFile
from training.models import model_info
from training.models.rebuilding import MAX_TENSORS, rebuild, require_small
from training.networks import stylegan2

MAX_NAME_LENGTH = 200
RECONSTRUCT = ("torch_utils.persistence", "_reconstruct_persistent_obj")
GENERATOR_ARGUMENTS = inspect.signature(stylegan2.Generator).parameters.keys()


def load_pickle(path: Path, names: Iterable[str]) -> EasyDict:
    """The named networks, frozen and in evaluation mode, and the entries of `model_info`."""
    try:
        content = _unpickle(path.read_bytes())
    except _Refused as error:
        raise UserError(f"{path} {error}") from None
    except Exception as error:  # Damaged bytes can make an unpickler raise anything.
        raise DamagedFile(f"{path} is a truncated or damaged pickle ({gist(error)})") from error
    if isinstance(content, _Module):  # Inversion tools save a generator alone.
        content = {"G_ema": content}
    if not isinstance(content, dict):
        raise UserError(f"{path} is a pickle of a {type(content).__name__}, with no networks")
    networks = model_info.checked(content, path)
    for name in names:
        if not isinstance(content.get(name), _Module):
            present = [key for key in ("G", "D", "G_ema") if isinstance(content.get(key), _Module)]
            raise UserError(
                f"{path} is a pickle with no {name}; its networks: {', '.join(present) or 'none'}"
            )
        try:
            networks[name] = _rebuild(content[name], name == "D")
        except _Refused as error:
            raise UserError(f"{path} {error}") from None
        except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise UserError(f"{path} holds a {name} that is not StyleGAN2's ({gist(error)})") from error
    return networks


def _unpickle(data: bytes) -> Any:
    """A pickle that Frugan exported ends in a mark with its checksum."""
    mark = outputs.read_mark(io.BytesIO(data))
    if mark and hashlib.sha256(memoryview(data)[: -len(bytes(mark))]).hexdigest() != mark.detail:
        raise ValueError("its checksum does not match")
    return Unpickler(io.BytesIO(data), len(data), _stand_in).load()


class _Refused(Exception):
    """Completes a sentence that starts with the file's name."""


class _Module:
    """The pickled attributes of one of NVIDIA's modules."""

    def __init__(self, record: dict[str, Any]) -> None:
        self.state = record["state"]

    def child(self, *names: str) -> "_Module":
        return self.state["_modules"][names[0]].child(*names[1:]) if names else self

    def entries(self, prefix: str, visited: set[int]) -> Iterator[tuple[str, Any]]:
        """Each tensor, layer and empty slot below this module, by its dotted name."""
        if id(self) in visited:
            raise ValueError("a layer occurs twice")
        if len(prefix) > MAX_NAME_LENGTH:
            raise ValueError("its layers are nested too deeply")
        visited.add(id(self))
        for table in ("_parameters", "_buffers", "_modules"):
            for name, entry in self.state[table].items():
                yield prefix + name, entry
                if isinstance(entry, _Module):
                    yield from entry.entries(f"{prefix}{name}.", visited)


def _numpy_scalar(dtype: Inert, data: bytes) -> Any:
    if not (isinstance(code := dtype.args[0], str) and code[:1] in "biuf" and len(code) == 2):
        raise ValueError("a NumPy value is not a number")
    return np.frombuffer(data, code, count=1).item()


def _storage(data: bytes) -> Any:
    """Stands in for `torch.storage._load_from_bytes`, which unpickles its argument without limits."""
    try:
        return torch_files.load_old_format(data)
    except torch_files.NotNumbers:
        raise _Refused("has a tensor that holds something other than numbers, so it was not opened") from None


STAND_INS: dict[tuple[str, str], Callable[..., Any]] = torch_files.STAND_INS | {
    RECONSTRUCT: _Module,
    ("builtins", "set"): Inert,
    ("dnnlib.util", "EasyDict"): lambda: {},
    ("torch.storage", "_load_from_bytes"): _storage,
    ("numpy", "dtype"): Inert,
    ("numpy", "ndarray"): Inert,
    **{(f"numpy.{core}.multiarray", "scalar"): _numpy_scalar for core in ("core", "_core")},
    **{(f"numpy.{core}.multiarray", "_reconstruct"): Inert for core in ("core", "_core")},
}


def _stand_in(module: str, name: str) -> Callable[..., Any]:
    if name == "Network" and module in ("dnnlib.tflib.network", "tfutil"):
        raise _Refused("is a TensorFlow pickle; convert it with legacy.py of stylegan2-ada-pytorch")
    if (module, name) not in STAND_INS:
        wanted = f"{module}.{name}"[:100]
        raise _Refused(f"is a pickle that calls {wanted!r}, which no StyleGAN2 model needs; nothing was run")
    return STAND_INS[module, name]


def _rebuild(module: _Module, is_discriminator: bool) -> nn.Module:
    entries = islice(module.entries("", set()), 2 * MAX_TENSORS)
    tensors = {name: entry.tensor for name, entry in entries if isinstance(entry, torch_files.Stored)}
    if "synthesis.input.freqs" in tensors:
        raise _Refused("is a StyleGAN3 model, and Frugan reads StyleGAN2 ones only")
    network_class = stylegan2.Discriminator if is_discriminator else stylegan2.Generator
    require_small([module.state["_init_args"], module.state["_init_kwargs"]])
    positional = zip(inspect.signature(network_class).parameters, module.state["_init_args"], strict=False)
    arguments = dict(positional, **module.state["_init_kwargs"])
    arguments = (
        _precision(module) | arguments if is_discriminator else _generator_arguments(module, arguments)
    )
    return rebuild(network_class, arguments, tensors)


def _generator_arguments(module: _Module, arguments: dict[str, Any]) -> dict[str, Any]:
    """stylegan3 passes the synthesis network's arguments loose, and has other defaults."""
    loose = {name: arguments.pop(name) for name in arguments.keys() - GENERATOR_ARGUMENTS}
    synthesis = _precision(module.child("synthesis")) | loose | dict(arguments.get("synthesis_kwargs") or {})
    synthesis.pop("fused_modconv_default", None)  # A speed hint.
    mapping = dict(arguments.get("mapping_kwargs") or {})
    mapping.setdefault("w_avg_beta", module.child("mapping").state["w_avg_beta"])
    return arguments | {"mapping_kwargs": mapping, "synthesis_kwargs": synthesis}


def _precision(network: _Module) -> dict[str, Any]:
    """The two repositories' defaults differ here, so these are read from the blocks as they were built."""
    require_small(sizes := network.state["block_resolutions"])
    blocks = [network.child(f"b{size}") for size in sizes]
    return {
        "conv_clamp": blocks[0].child("conv1").state["conv_clamp"],
        "num_fp16_res": sum(bool(block.state["use_fp16"]) for block in blocks),
    }
