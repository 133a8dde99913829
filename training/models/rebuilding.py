"""Build a network from the arguments in a file, which may ask for no more than the file's size justifies."""

import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dnnlib.sizes import size_of
from torch_utils.ops.bias_act import activation_funcs

MAX_ARGUMENTS = 500  # Nested ones count.
MAX_ARGUMENT_LENGTH = 100
MAX_TENSORS = 10_000
# A constructor makes up to this many weights and tensors for each that the file stores: timm builds a whole
# classifier, of which the features are a part, and Projected GAN's mixers are stored as products.
WEIGHTS_PER_STORED, SPARE_WEIGHTS = 16, 2**25
TENSORS_PER_STORED, SPARE_TENSORS = 16, 100
# Values in one image's largest feature map. StyleGAN2 at 1024 px has about one for each weight.
MAP_PER_STORED, SPARE_MAP = 16, 2**26
LAYER_RESOLUTION = re.compile(r"(?:^|\.b|^b|^blocks\.)(\d+)\.")
FACTORIES = (torch.randn, torch.rand, torch.empty, torch.zeros, torch.ones, torch.full)
#: The constructors take anything for these, and only drawing a picture would fail.
FAIL_LATE: dict[str, Callable[[Any], bool]] = {
    "activation": lambda value: value in list(activation_funcs),
    "conv_clamp": lambda value: value is None or (isinstance(value, int | float) and 0 <= value < 2**31),
    "c_dim": lambda value: isinstance(value, int),
    "img_size": lambda sides: sides is None or [isinstance(n, int) and n > 0 for n in sides] == [True, True],
}


def rebuild(
    build: Callable[..., nn.Module],
    arguments: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    derived: tuple[str, ...] = (),
) -> nn.Module:
    """`build(**arguments)` with `tensors` as its state, frozen and in evaluation mode.

    A tensor whose name ends in one of `derived` follows from the arguments, and may be absent.
    """
    require_small(arguments)
    for name, value in (
        item for part in _parts(arguments) if isinstance(part, dict) for item in part.items()
    ):
        if name in FAIL_LATE and not FAIL_LATE[name](value):
            raise ValueError(f"its {name} cannot be {value!r}")
    if len(tensors) > MAX_TENSORS:
        raise ValueError(f"it has more than {MAX_TENSORS:,} tensors")
    # By storage, since a view can repeat one stored number any number of times.
    storages = {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors.values()}.values()
    stored = sum(tensor.untyped_storage().nbytes() // tensor.element_size() for tensor in storages)
    with _Budget(
        WEIGHTS_PER_STORED * stored + SPARE_WEIGHTS, TENSORS_PER_STORED * len(tensors) + SPARE_TENSORS
    ):
        network = build(**arguments)
    state = network.state_dict()
    tensors = {name: x for name, x in state.items() if name.endswith(derived)} | dict(tensors)
    if differing := sorted(tensors.keys() ^ state.keys()):
        raise ValueError(f"{len(differing)} tensors are missing or unknown, such as {differing[0]}")
    network.load_state_dict(tensors)
    if _largest_map(network, state) > MAP_PER_STORED * stored + SPARE_MAP:
        raise ValueError("its images are far larger than a model of this size can draw")
    return network.eval().requires_grad_(False)


def require_small(value: Any) -> None:
    """A pickle can nest one list in itself many times over, and whatever copies or prints it then hangs."""
    if len(list(islice(_parts(value), MAX_ARGUMENTS + 1))) > MAX_ARGUMENTS:
        raise ValueError(f"its settings have more than {MAX_ARGUMENTS} parts")


def _parts(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, dict | list | tuple):
        for part in value.items() if isinstance(value, dict) else value:
            yield from _parts(part)
    elif isinstance(value, str | int):
        if (len(value) if isinstance(value, str) else value.bit_length()) > MAX_ARGUMENT_LENGTH:
            raise ValueError("one of its settings is too long")
    elif not (value is None or isinstance(value, float)):
        raise ValueError(f"one of its settings is a {type(value).__name__}")


def _largest_map(network: Any, state: Mapping[str, Tensor]) -> int:
    """A layer's name holds its resolution, and its kernel's first size is its width."""
    layers = ((LAYER_RESOLUTION.search(name), tensor) for name, tensor in state.items() if tensor.ndim == 4)
    maps = [int(found[1]) ** 2 * len(kernel) for found, kernel in layers if found]
    squares = math.prod(math.ceil(side / network.img_resolution) for side in size_of(network))
    return squares * max([network.img_resolution**2 * network.img_channels, *maps])


class _Budget(TorchFunctionMode):
    """Stops a constructor before it allocates too much, and skips its random initialisation."""

    def __init__(self, weights: int, tensors: int) -> None:
        super().__init__()
        self.weights, self.tensors = weights, tensors

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in FACTORIES and args:
            shape = args[0] if isinstance(args[0], tuple | list) else args
            self.weights -= abs(math.prod(map(operator.index, shape)))
            self.tensors -= 1
            if self.weights < 0 or self.tensors < 0:
                raise ValueError("its arguments describe more weights than the file holds")
        return (torch.zeros if func is torch.randn else func)(*args, **(kwargs or {}))
