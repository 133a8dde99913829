"""Network snapshots: G, D and G_ema with the arguments that rebuild them."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from dnnlib import EasyDict
from torch_utils import persistence
from training.families import network_class, network_kind
from training.models import model_info
from training.models.rebuilding import rebuild

KIND = "Frugan network snapshot"
FORMAT_VERSION = 2
NETWORKS = ("G", "D", "G_ema")


def save_snapshot(path: Path, networks: Mapping[str, nn.Module], info: Mapping[str, Any]) -> None:
    """`info` holds entries of `model_info`."""
    tensors = {
        f"{name}.{key}": tensor
        for name, network in networks.items()
        for key, tensor in network.state_dict().items()
    }
    layout = {
        name: {"kind": network_kind(network), "init_kwargs": network.init_kwargs}
        for name, network in networks.items()
    }
    persistence.save(path, KIND, FORMAT_VERSION, tensors, {"networks": layout, "info": info})


def load_snapshot(path: Path, names: Iterable[str] = NETWORKS) -> EasyDict:
    """The entries of `model_info`, and the named networks: on the CPU, frozen and in evaluation mode."""
    tensors, header = persistence.load(path, KIND, FORMAT_VERSION)
    snapshot = model_info.checked(header["info"], path)
    for name in names:
        layout = header["networks"][name]
        snapshot[name] = network_from(tensors, layout["kind"], layout["init_kwargs"], f"{name}.")
    return snapshot


def network_from(
    tensors: Mapping[str, Tensor], kind: str, init_kwargs: Mapping[str, Any], prefix: str
) -> nn.Module:
    own = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
    return rebuild(network_class(kind), init_kwargs, own)
