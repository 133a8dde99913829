"""Start from a model file: its architecture, and every tensor of it that fits."""

from collections.abc import Iterator, Mapping

from torch import nn

from dnnlib.addresses import without_secrets
from training.families import network_kind
from training.families.family import Architecture, Source
from training.models.opening import load_networks, open_model


def read_source(location: str) -> Source:
    networks = open_model(location, ("G", "D"))
    architecture = Architecture(networks.G.init_kwargs, networks.D.init_kwargs)
    return Source(without_secrets(location), network_kind(networks.G), architecture)


def load_weights(location: str, networks: Mapping[str, nn.Module]) -> Iterator[str]:
    """Copy what fits into `networks`, and yield log lines that name what did not."""
    source = load_networks(location)
    for name, network in networks.items():
        theirs, ours = source[name].state_dict(), network.state_dict()
        fitting = {
            key: value for key, value in theirs.items() if key in ours and value.shape == ours[key].shape
        }
        network.load_state_dict(fitting, strict=False)
        if fresh := [key for key in ours if key not in fitting]:
            yield f"{name} starts afresh in: {', '.join(fresh)}"
        if unused := [key for key in theirs if key not in ours]:
            yield f"{name} has no place for: {', '.join(unused)}"
