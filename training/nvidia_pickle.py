"""Read the StyleGAN2 pickles of stylegan2-ada-pytorch and stylegan3 without running their code.

Such a file holds each module's source, constructor arguments and attributes. Every name that it
may mention resolves to a stand-in that only collects data, and our own networks are then built
from the arguments and filled with the tensors. The source is never looked at.
"""

import inspect
import io
import math
import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dnnlib import EasyDict, UserError
from torch_utils.persistence import DamagedFile
from training.networks import stylegan2

RECONSTRUCT = ("torch_utils.persistence", "_reconstruct_persistent_obj")
GENERATOR_ARGUMENTS = inspect.signature(stylegan2.Generator).parameters.keys()


def load_pickle(path: Path, names: Iterable[str]) -> EasyDict:
    """The named networks, frozen and in evaluation mode, with `training_set_kwargs` and `class_names`."""
    try:
        with path.open("rb") as file:
            content = _Unpickler(file).load()
    except _Refused as error:
        raise UserError(f"{path} {error}") from None
    except Exception as error:  # Damaged bytes can make an unpickler raise anything.
        raise DamagedFile(f"{path} is a truncated or damaged pickle ({_first_line(error)})") from error
    if isinstance(content, _Module):  # Inversion tools save a generator alone.
        content = {"G_ema": content}
    if not isinstance(content, dict):
        raise UserError(f"{path} is a pickle of a {type(content).__name__}, with no networks")
    networks = EasyDict({key: content.get(key) for key in ("training_set_kwargs", "class_names")})
    for name in names:
        if not isinstance(content.get(name), _Module):
            present = [key for key in ("G", "D", "G_ema") if isinstance(content.get(key), _Module)]
            raise UserError(
                f"{path} is a pickle with no {name}; its networks: {', '.join(present) or 'none'}"
            )
        try:
            networks[name] = _rebuild(content[name], name == "D", max_weights=path.stat().st_size)
        except _Refused as error:
            raise UserError(f"{path} {error}") from None
        except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise UserError(
                f"{path} holds a {name} that is not StyleGAN2's ({_first_line(error)})"
            ) from error
    return networks


def _first_line(error: Exception) -> str:
    return " ".join(str(error).split())[:160] or type(error).__name__


class _Refused(Exception):
    """Completes a sentence that starts with the file's name."""


class _Module:
    """The pickled attributes of one of NVIDIA's modules."""

    def __init__(self, record: dict[str, Any]) -> None:
        self.state = record["state"]

    def child(self, *names: str) -> "_Module":
        return self.state["_modules"][names[0]].child(*names[1:]) if names else self

    def tensors(self, prefix: str, visited: set[int]) -> Iterator[tuple[str, Tensor]]:
        if id(self) in visited:
            raise ValueError("a layer occurs twice")
        visited.add(id(self))
        own = {**self.state["_parameters"], **self.state["_buffers"]}
        yield from ((prefix + name, tensor) for name, tensor in own.items() if tensor is not None)
        for name, child in self.state["_modules"].items():
            if child is not None:
                yield from child.tensors(f"{prefix}{name}.", visited)


class _Inert:
    """A NumPy array or dtype, which keeps its arguments and does nothing."""

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        pass


def _numpy_scalar(dtype: _Inert, data: bytes) -> Any:
    return np.frombuffer(data, str(dtype.args[0]), count=1).item()  # frombuffer refuses object types.


def _storage(data: bytes) -> Tensor:
    """Stands in for `torch.storage._load_from_bytes`, which unpickles its argument without limits."""
    if not data.startswith(pickle.PROTO):  # torch.load would unpack an archive of any size.
        raise ValueError("a tensor is not in torch's format")
    try:
        storage = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise _Refused("has a tensor that holds something other than numbers, so it was not opened") from None
    return torch.empty(0, dtype=storage.dtype).set_(storage)


def _tensor(
    storage: Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any
) -> Tensor:
    return torch.as_strided(storage, shape, strides, offset)  # Raises where the view leaves the storage.


STAND_INS: dict[tuple[str, str], Callable[..., Any]] = {
    RECONSTRUCT: _Module,
    ("builtins", "set"): lambda items=(): set(items),
    ("collections", "OrderedDict"): OrderedDict,
    ("dnnlib.util", "EasyDict"): dict,
    ("torch.storage", "_load_from_bytes"): _storage,
    ("torch._utils", "_rebuild_tensor_v2"): _tensor,
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
    ("numpy", "dtype"): _Inert,
    ("numpy", "ndarray"): _Inert,
    **{(f"numpy.{core}.multiarray", "scalar"): _numpy_scalar for core in ("core", "_core")},
    **{(f"numpy.{core}.multiarray", "_reconstruct"): _Inert for core in ("core", "_core")},
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name == "Network" and module in ("dnnlib.tflib.network", "tfutil"):
            raise _Refused("is a TensorFlow pickle; convert it with legacy.py of stylegan2-ada-pytorch")
        stand_in = STAND_INS.get((module, name))
        if stand_in is None:
            wanted = f"{module}.{name}"[:100]
            raise _Refused(
                f"is a pickle that calls {wanted!r}, which no StyleGAN2 model needs; nothing was run"
            )
        # A pickle can set attributes on what it names, so it gets a built-in type or a throwaway function.
        return stand_in if stand_in in (dict, OrderedDict) else lambda *args: stand_in(*args)


class _WeightBudget(TorchFunctionMode):
    """Skips random initialisation, and stops a constructor that asks for more weights than the file has."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.remaining = count

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.randn:
            self.remaining -= math.prod(args)
            if self.remaining < 0:
                raise ValueError("its arguments describe more weights than the file holds")
            func = torch.zeros
        return func(*args, **(kwargs or {}))


def _rebuild(module: _Module, is_discriminator: bool, max_weights: int) -> nn.Module:
    tensors = dict(module.tensors("", set()))
    if "synthesis.input.freqs" in tensors:
        raise _Refused("is a StyleGAN3 model, and Frugan reads StyleGAN2 ones only")
    network_class = stylegan2.Discriminator if is_discriminator else stylegan2.Generator
    positional = zip(inspect.signature(network_class).parameters, module.state["_init_args"], strict=False)
    arguments = dict(positional, **module.state["_init_kwargs"])
    arguments = (
        _precision(module) | arguments if is_discriminator else _generator_arguments(module, arguments)
    )
    with _WeightBudget(max_weights):
        network = network_class(**arguments)
    differing = sorted(tensors.keys() ^ network.state_dict().keys())
    if differing:
        raise ValueError(f"{len(differing)} tensors are missing or unknown, such as {differing[0]}")
    network.load_state_dict(tensors)
    return network.eval().requires_grad_(False)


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
    blocks = [network.child(f"b{size}") for size in network.state["block_resolutions"]]
    return {
        "conv_clamp": blocks[0].child("conv1").state["conv_clamp"],
        "num_fp16_res": sum(block.state["use_fp16"] for block in blocks),
    }
