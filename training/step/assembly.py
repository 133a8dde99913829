"""Build an experiment's networks and its loss."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from dnnlib import get_obj_by_name
from frugan_core.loss import GANLoss, combine
from frugan_core.overfitting import OverfittingController
from frugan_core.pipe import Pipe
from training.families import network_class
from training.settings import own_code
from training.settings.config import Experiment
from training.settings.own_names import is_own

Part = tuple[Any, Mapping[str, Any]]  # A class and its arguments.


def build_networks(experiment: Experiment) -> dict[str, nn.Module]:
    """Fresh G, D and G_ema on the CPU. This seeds the stream that `Trainer` goes on to initialise from."""
    torch.manual_seed(experiment.random_seed)
    G = network_class(experiment.G_kind)(**experiment.G_kwargs)
    return {"G": G, "D": network_class(experiment.D_kind)(**experiment.D_kwargs), "G_ema": copy.deepcopy(G)}


def build_loss(experiment: Experiment, G: nn.Module, D: nn.Module) -> GANLoss:
    *others, (family_loss, arguments) = loss_parts(experiment)
    with own_code.blaming(list(experiment.own_sources)):
        game = {
            "G": G,
            "D": D,
            "pipes": [cls(**kwargs) for cls, kwargs in pipe_parts(experiment)],
            "controller": OverfittingController(
                experiment.batch_size, experiment.ada_target, experiment.ada_kimg
            ),
        }
        return combine([*others, (family_loss, game | dict(arguments))])


def import_own_code(experiment: Experiment) -> None:
    """Call before `build_networks`, since a module may draw random numbers as it is imported."""
    if experiment.own_sources:
        loss_parts(experiment)
        pipe_parts(experiment)


def pipe_parts(experiment: Experiment) -> list[Part]:
    parts: list[Part] = []
    for kwargs in map(dict, experiment.augment_kwargs):
        name = kwargs.pop("class_name")
        parts.append(own_code.load(name, Pipe, "--aug") if is_own(name) else (get_obj_by_name(name), kwargs))
    return parts


def loss_parts(experiment: Experiment) -> list[Part]:
    """The rejection's, the user's own, and last the family's."""
    *others, family_loss = experiment.loss_classes
    arguments = dict(experiment.loss_kwargs)
    parts = [
        own_code.load(name, GANLoss, "--loss")
        if is_own(name)
        else (get_obj_by_name(name), {"rejection": arguments.pop("rejection")})
        for name in others
    ]
    return [*parts, (get_obj_by_name(family_loss), arguments)]
