"""Start from a model file: its architecture, and every tensor of it that fits."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from dnnlib import UserError
from dnnlib.util import without_secrets
from training.config import Experiment, Kwargs
from training.models import load_networks
from training.snapshots import network_kind

#: These follow the data and the flags. Everything else comes from the file.
FROM_THE_RUN = ("c_dim", "img_resolution", "noise_position")
FILE_DECIDES = {
    "cbase": "--cbase",
    "cmax": "--cmax",
    "features": "--features",
    "features_res": "--features-res",
}


class Source:
    def __init__(self, location: str, given: Mapping[str, Any]) -> None:
        self.location, self.given = without_secrets(location), given
        self.networks = load_networks(location, ("G", "D"))
        self.resolution, self.channels = self.networks.G.img_resolution, self.networks.G.img_channels

    def adopt(self, experiment: Experiment) -> Experiment:
        G, D = self.networks.G, self.networks.D
        lite = G.init_kwargs.get("lite")
        if (network_kind(G), lite) != (experiment.G_kind, experiment.G_kwargs.get("lite")):
            needed = {None: "a StyleGAN2 preset", True: "--cfg=fastgan_lite", False: "--cfg=fastgan"}[lite]
            raise UserError(f"{self.location} holds another kind of generator; fine-tune it with {needed}")
        if "features_weights" in self.given:
            raise UserError("--features-weights would have no effect: the model file has its feature network")
        G_kwargs = self._merge(G.init_kwargs, experiment.G_kwargs)
        D_kwargs = self._merge(D.init_kwargs, experiment.D_kwargs)
        if lite is None and (self.given.get("fp32") or self.given.get("precision") == "fp16"):
            # Only when asked: clamping can change what the source draws.
            numerics = {key: experiment.D_kwargs[key] for key in ("num_fp16_res", "conv_clamp")}
            G_kwargs["synthesis_kwargs"] = G_kwargs["synthesis_kwargs"] | numerics
            D_kwargs |= numerics
        for part in ("block_kwargs", "epilogue_kwargs"):  # Freeze-D and the deviation group.
            if part in experiment.D_kwargs:
                D_kwargs[part] = D_kwargs[part] | experiment.D_kwargs[part]
        self._check_flags(D_kwargs)
        return replace(experiment, G_kwargs=G_kwargs, D_kwargs=D_kwargs)

    def _merge(self, from_file: Kwargs, from_run: Kwargs) -> Kwargs:
        return from_file | {key: from_run[key] for key in FROM_THE_RUN if key in from_run}

    def _check_flags(self, D_kwargs: Kwargs) -> None:
        keys = ("channel_base", "channel_max", "features", "min_resolution")
        for (name, flag), key in zip(FILE_DECIDES.items(), keys, strict=True):
            if name in self.given and self.given[name] != D_kwargs.get(key):
                raise UserError(
                    f"{flag}={self.given[name]} conflicts with {self.location}, which has "
                    f"{D_kwargs.get(key)}; fine-tuning takes the architecture from the file"
                )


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
