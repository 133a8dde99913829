"""Perceptual path length (Karras et al., CVPR 2019): how fast the image changes along latent paths."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnnlib import UserError
from metrics.ranks import in_blocks
from metrics.registry import LatentPath, Metric
from metrics.samples import GeneratedImages, checked, seeded
from torch_utils import abilities

EPSILON = 1e-4
LARGEST_SIZE = 256
SMALLEST_SIZE = 16  # VGG halves the image four times before its last features.


def check_path_length(metric: Metric, resolution: int, G: Any) -> None:
    if G is not None:
        abilities.require(G, "w_space", metric.name)
    smallest = SMALLEST_SIZE * (2 if metric.path and metric.path.crop else 1)
    if resolution < smallest:
        raise UserError(f"{metric.name} needs images of at least {smallest} pixels, not {resolution}")


def perceptual_path_length(
    samples: GeneratedImages, lpips: nn.Module, path: LatentPath, count: int, verbose: bool = False
) -> float:
    steps = partial(_step_lengths, samples, lpips, path)
    lengths = np.concatenate(list(in_blocks(steps, count, samples.group_size // 2, "Path length", verbose)))
    lowest, highest = np.percentile(lengths, 1, method="lower"), np.percentile(lengths, 99, method="higher")
    return float(lengths[(lengths >= lowest) & (lengths <= highest)].mean())


def slerp(start: Tensor, end: Tensor, t: Tensor) -> Tensor:
    """The point a share `t` [B, 1] of the way along the great circle between two directions."""
    start, end = F.normalize(start, dim=1), F.normalize(end, dim=1)
    angle = torch.linalg.vecdot(start, end)[:, None].clamp(-1, 1).acos()
    return (start * ((1 - t) * angle).sin() + end * (t * angle).sin()) / angle.sin()


def _step_lengths(samples: GeneratedImages, lpips: nn.Module, path: LatentPath, pairs: range) -> np.ndarray:
    """LPIPS / ε² for one step on each path. One group's latents are the ends of half as many paths."""
    G = samples.G
    z, c, seed = samples.inputs(2 * pairs.start // samples.group_size)
    start, end, c = *z.chunk(2), c.chunk(2)[0]
    # In float64, since float32 would misplace t + ε by up to a thousandth of ε.
    t = torch.from_numpy(np.random.default_rng(seed).random((len(c), 1)) * path.whole).to(z.device)
    if path.space == "w":
        w_start, w_end = G.mapping(start, c).double(), G.mapping(end, c).double()
        ws = [w_start.lerp(w_end, at[:, :, None]).float() for at in (t, t + EPSILON)]
    else:
        ws = [G.mapping(slerp(start.double(), end.double(), at).float(), c) for at in (t, t + EPSILON)]
    first, second = (_render(G, w[: len(pairs)], seed, path.crop) for w in ws)
    return lpips(first, second).double().cpu().numpy() / EPSILON**2


def _render(G: Any, ws: Tensor, noise_seed: int, crop: bool) -> Tensor:
    with seeded(noise_seed, ws.device):  # Both ends of a step get the same layer noise.
        images = checked(G.synthesis(ws, noise_mode="random", force_fp32=True))
    if crop:  # To the face of an aligned portrait.
        down, across = (side // 8 for side in images.shape[2:])
        images = images[:, :, 3 * down : 7 * down, 2 * across : 6 * across]
    return F.avg_pool2d(images, max(G.img_resolution // LARGEST_SIZE, 1))
