"""Align a set of pictures with each other, by warping their features towards the mean of all."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_utils.ops.warping import pixel_centres, resized, resizer, warp
from training.networks.quick_generator import FLOW, KNOTS

STEPS = 150
STEPS_PER_VIEW = 15
AFFINE_ONLY = 0.2  # The share of the steps before the pictures may bend.
DIRECTIONS = 32
STIFFNESS, AFFINE_STIFFNESS = 0.3, 0.006
RATE = 0.03


def align(maps: Sequence[Tensor], steps: int) -> tuple[Tensor, Tensor]:
    """Flows that bring each picture into shared coordinates, and unit features there: both at `FLOW` px."""
    features = torch.cat([F.interpolate(x.float(), FLOW, mode="bilinear") for x in maps], 1)
    features = features - features.mean((0, 2, 3), keepdim=True)
    variances, basis = _principal_axes(features)
    features = _projected(features, basis * (variances + 0.05 * variances.mean() + 1e-12).rsqrt())

    device, count = features.device, len(features)
    affine = torch.zeros(count, 2, 3, device=device, requires_grad=True)
    knots = torch.zeros(count, 2, KNOTS, KNOTS, device=device, requires_grad=True)
    optimiser = torch.optim.Adam([affine, knots], betas=(0.8, 0.95))
    smooth = resizer(KNOTS, FLOW, "bicubic").to(device)
    places = F.pad(pixel_centres((FLOW, FLOW), device), (0, 0, 0, 0, 0, 1), value=1)

    def flows() -> Tensor:
        flow = 0.5 * (torch.einsum("nij,jhw->nihw", affine, places) + resized(knots, smooth))
        return flow - flow.mean(0)  # Or all could agree by shrinking to one point.

    def aligned() -> Tensor:
        warped = warp(view, flows())
        return warped * (warped.square().sum(1, keepdim=True) + 1e-8).rsqrt()

    view = _view(features, flows().detach(), 0)
    with torch.enable_grad():
        for step in range(steps):
            done = step / steps
            if step % STEPS_PER_VIEW == 0:
                view = _view(features, flows().detach(), done)
                optimiser.param_groups[0]["lr"] = RATE * min(1, 2 - 2 * done)
            now = aligned()
            bending = knots.diff(dim=2).square().mean() + knots.diff(dim=3).square().mean()
            cost = STIFFNESS * bending + AFFINE_STIFFNESS * affine[:, :, :2].square().mean()
            optimiser.zero_grad()
            (cost - (now * now.detach().mean(0)).sum(1).mean()).backward()
            if done < AFFINE_ONLY:
                knots.grad = None
            optimiser.step()
    return flows().detach(), aligned().detach()


def inverted(flows: Tensor) -> Tensor:
    """By damped fixed-point iteration."""
    inverse = -flows
    for _ in range(12):
        inverse = inverse.lerp(-warp(flows, inverse), 0.7)
    return inverse


def _view(features: Tensor, flows: Tensor, done: float) -> Tensor:
    """The directions that tell the mean picture's places apart, blurred at first to see further."""
    template = warp(features, flows).mean(0, keepdim=True)
    line = torch.arange(FLOW, device=features.device)
    blur = (-0.5 * ((line[:, None] - line) / max(1.2 - 2 * done, 0.01)).square()).softmax(1)
    return resized(_projected(features, _principal_axes(template)[1][:, -DIRECTIONS:]), blur).contiguous()


def _principal_axes(maps: Tensor) -> tuple[Tensor, Tensor]:
    vectors = maps.permute(0, 2, 3, 1).flatten(0, 2)
    variances, axes = torch.linalg.eigh((vectors.T @ vectors / len(vectors)).double())
    return variances.clamp(min=0).float(), axes.float()


def _projected(maps: Tensor, basis: Tensor) -> Tensor:
    return torch.einsum("nchw,cd->ndhw", maps, basis)
