"""Start from a model file: its architecture, and every tensor of it that fits."""

from collections.abc import Iterator, Mapping

import torch.nn.functional as F
from torch import Tensor, nn

from dnnlib.addresses import without_secrets
from training.families import FAMILIES, network_kind
from training.families.family import Architecture, Source
from training.models.opening import load_networks, open_model


def read_source(location: str) -> Source:
    networks = open_model(location, ["G_ema"], optional=["D"])
    kind, D = network_kind(networks.G_ema), networks.get("D")
    fits = D and any(
        (family.G.kind, family.D.kind) == (kind, network_kind(D)) for family in FAMILIES.values()
    )
    architecture = Architecture(
        dict(networks.G_ema.init_kwargs), dict(networks.D.init_kwargs) if fits else {}
    )
    return Source(without_secrets(location), kind, architecture)


def load_weights(location: str, networks: Mapping[str, nn.Module]) -> Iterator[str]:
    """Copy what fits into `networks`, and yield log lines that name what did not."""
    source = load_networks(location, ["G_ema"], optional=["G", "D"])
    source.setdefault("G", source.G_ema)
    for name, network in networks.items():
        if type(source.get(name)) is not type(network):
            yield f"{name} starts afresh: {source.lacking.get(name, 'that of the file is of another family')}"
            continue
        theirs, ours = source[name].state_dict(), network.state_dict()
        theirs |= {key: _stretched(theirs[key], ours[key]) for key in ours if key.endswith(".const")}
        fitting = {
            key: value for key, value in theirs.items() if key in ours and value.shape == ours[key].shape
        }
        network.load_state_dict(fitting, strict=False)
        if fresh := [key for key in ours if key not in fitting]:
            yield f"{name} starts afresh in: {', '.join(fresh)}"
        if unused := [key for key in theirs if key not in ours]:
            yield f"{name} has no place for: {', '.join(unused)}"


def _stretched(constant: Tensor, like: Tensor) -> Tensor:
    """StyleGAN2's first map, for pictures of another shape."""
    return F.interpolate(constant[None], like.shape[1:], mode="bilinear", align_corners=True)[0]
