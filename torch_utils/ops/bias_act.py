"""Bias, activation, gain and clamp. Eager GPU code has a kernel; the compiler fuses them itself."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from torch_utils.ops.kernels import Kernel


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
    alpha = activation.def_alpha if alpha is None else alpha
    leak = {"linear": 1 if clamp else -1, "relu": 0, "lrelu": alpha}.get(act, -1)  # Negative: no kernel.
    fits = x.ndim > 1 and (b is None or (b.dtype, b.device, b.shape) == (x.dtype, x.device, (x.shape[dim],)))
    if leak >= 0 and gain > 0 and fits and get_proxy_mode() is None and (kernel := KERNEL.serving(x)):
        return kernel.bias_act(x, b, dim % x.ndim, gain, gain * leak, clamp)
    if b is not None:
        x = x + b.view(-1, *[1] * (x.ndim - 1 - dim))
    x = activation.func(x, alpha)
    if gain != 1:
        x = x * gain
    return x if clamp is None else F.hardtanh(x, -clamp, clamp)


KERNEL = Kernel("bias_act", lambda x: bias_act(x, x[0, :, 0, 0], act="lrelu", clamp=2.2))
