"""Bias, activation, gain and clamp. The compiler fuses them into the neighbouring operations."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Activation(NamedTuple):
    func: Callable[[Tensor, float], Tensor]
    def_gain: float = 1.0  # Keeps the second moment of a unit normal input.
    def_alpha: float = 0.0


activation_funcs = {
    "linear": Activation(lambda x, _: x),
    "relu": Activation(lambda x, _: F.relu(x), math.sqrt(2)),
    "lrelu": Activation(F.leaky_relu, math.sqrt(2), def_alpha=0.2),
    "tanh": Activation(lambda x, _: torch.tanh(x)),
    "sigmoid": Activation(lambda x, _: torch.sigmoid(x)),
    "elu": Activation(lambda x, _: F.elu(x)),
    "selu": Activation(lambda x, _: F.selu(x)),
    "softplus": Activation(lambda x, _: F.softplus(x)),
    "swish": Activation(lambda x, _: F.silu(x), math.sqrt(2)),
}


def bias_act(
    x: Tensor,
    b: Tensor | None = None,
    dim: int = 1,
    act: str = "linear",
    alpha: float | None = None,
    gain: float | None = None,
    clamp: float | None = None,
) -> Tensor:
    """clamp(gain · act(x + b)), with `b` running along `dim`."""
    activation = activation_funcs[act]
    gain = activation.def_gain if gain is None else gain
    if b is not None:
        x = x + b.view(-1, *[1] * (x.ndim - 1 - dim))
    x = activation.func(x, activation.def_alpha if alpha is None else alpha)
    if gain != 1:
        x = x * gain
    return x if clamp is None else F.hardtanh(x, -clamp, clamp)
