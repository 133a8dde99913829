"""Network snapshots: G, D and G_ema with the arguments that rebuild them."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from dnnlib import EasyDict, UserError, get_obj_by_name
from torch_utils import persistence
from training import model_info, run_files
from training.rebuilding import rebuild

KIND = "Frugan network snapshot"
FORMAT_VERSION = 2
NETWORKS = ("G", "D", "G_ema")

# A file names its networks by these keys, so it cannot make us import or call anything else.
NETWORK_CLASSES = {
    "stylegan2.Generator": "training.networks.stylegan2.Generator",
    "stylegan2.Discriminator": "training.networks.stylegan2.Discriminator",
    "fastgan.Generator": "training.networks.fastgan.Generator",
    "projected.Discriminator": "training.networks.projected.Discriminator",
}


def network_kind(network: nn.Module) -> str:
    path = f"{type(network).__module__}.{type(network).__name__}"
    return next(kind for kind, known in NETWORK_CLASSES.items() if known == path)


def build_network(kind: str, init_kwargs: Mapping[str, Any]) -> nn.Module:
    return _network_class(kind)(**init_kwargs)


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


def exact_kimg(path: Path) -> float:
    """Of a run's snapshot or state. The name alone may give whole kimg only."""
    with suppress(OSError, UserError, LookupError, TypeError, ValueError):
        if path.suffix == run_files.SUFFIX:
            return float(persistence.read_header(path)["info"]["kimg"])
    return run_files.kimg_of(path.name) or 0


def network_from(
    tensors: Mapping[str, Tensor], kind: str, init_kwargs: Mapping[str, Any], prefix: str
) -> nn.Module:
    own = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
    return rebuild(_network_class(kind), init_kwargs, own)


def _network_class(kind: str) -> type[nn.Module]:
    if kind not in NETWORK_CLASSES:
        raise UserError(f"unknown network type {kind!r:.60}; Frugan has {', '.join(NETWORK_CLASSES)}")
    return get_obj_by_name(NETWORK_CLASSES[kind])
