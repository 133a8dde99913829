"""A family's optimisers, made ready for a step that is replayed."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from dnnlib import get_obj_by_name
from training.families.family import Optimiser


def build_optimiser(
    recipe: Optimiser, module: nn.Module, lr: float, lazy_interval: int | None, device: torch.device
) -> torch.optim.Optimizer:
    """Its state exists from the start. A scheduled rate is a tensor, which a recorded step reads anew."""
    cls, parameters = get_obj_by_name(recipe.class_name), list(module.parameters())
    # A lazy regulariser adds one step per interval, which these scalings cancel (StyleGAN2, App. B).
    scale = lazy_interval / (lazy_interval + 1) if lazy_interval else 1
    arguments: dict[str, Any] = dict(recipe.arguments)
    if "betas" in arguments:
        arguments["betas"] = tuple(beta**scale for beta in arguments["betas"])
    speed = {"fused": device.type != "meta", "capturable": device.type == "cuda"}
    arguments |= {name: value for name, value in speed.items() if name in inspect.signature(cls).parameters}
    lr *= recipe.factor
    rate = torch.tensor(lr * scale, device=device) if recipe.schedule else lr * scale
    optimiser = cls(parameters, lr=rate, **arguments)
    optimiser._warned_capturable_if_run_uncaptured = True  # It must also step outside a graph, as below.
    for group in optimiser.param_groups:
        group["initial_lr"] = lr * scale
    # An optimiser makes its state on its first step. A zero gradient does that and moves nothing.
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    optimiser.step()
    optimiser.zero_grad()
    for state in optimiser.state.values():
        if "step" in state:
            state["step"].zero_()
    return optimiser


def follow_schedule(optimiser: torch.optim.Optimizer, recipe: Optimiser, kimg: float) -> None:
    if recipe.schedule:
        for group in optimiser.param_groups:
            group["lr"].fill_(group["initial_lr"] * recipe.schedule(kimg))


def first_moments(optimisers: Iterable[torch.optim.Optimizer]) -> dict[torch.Tensor, torch.Tensor]:
    """The running mean of each parameter's gradient, under the names that PyTorch's optimisers give it."""
    return {
        parameter: state[name]
        for optimiser in optimisers
        for parameter, state in optimiser.state.items()
        for name in ("exp_avg", "momentum_buffer")
        if name in state
    }
