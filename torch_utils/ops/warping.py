"""Resizing and warping of maps. A flow is [n, 2, H, W]: offsets in units of half the width and height."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def resizer(old: int, new: int, mode: str = "bilinear") -> Tensor:
    """R [new, old], for R x Rᵀ. Two products are far cheaper to differentiate than `interpolate` is."""
    return F.interpolate(torch.eye(old)[None, None], (new, old), mode=mode, antialias=new < old)[0, 0]


def resized(x: Tensor, rows: Tensor, columns: Tensor | None = None) -> Tensor:
    return rows @ x @ (rows if columns is None else columns).T


def pixel_centres(shape: Sequence[int], device: torch.device) -> Tensor:
    """[2, H, W]: x and y, from -1 to 1."""
    y, x = ((2 * torch.arange(side, device=device) + 1) / side - 1 for side in shape)
    return torch.stack(torch.meshgrid(x, y, indexing="xy"))


def warp(x: Tensor, flow: Tensor) -> Tensor:
    """Each place takes its value from where the flow points."""
    places = pixel_centres(flow.shape[2:], flow.device) + flow
    return F.grid_sample(x, places.permute(0, 2, 3, 1), "bilinear", "border", align_corners=False)
