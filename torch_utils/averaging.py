"""Exponential moving averages of a module's weights."""

import torch
from torch import nn


@torch.no_grad()
def follow(average: nn.Module, live: nn.Module, decay: float) -> None:
    """Move the parameters of `average` towards those of `live`, and copy the buffers."""
    torch._foreach_lerp_(list(average.parameters()), list(live.parameters()), 1 - decay)
    if buffers := list(average.buffers()):
        torch._foreach_copy_(buffers, list(live.buffers()))
