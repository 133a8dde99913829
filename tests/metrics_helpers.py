"""Small detectors, generators and image sets for the tests of the metrics, and the real weights."""

import os
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from dnnlib import UserError, download
from metrics.detectors import DETECTORS
from training.networks import stylegan2

# Read before the tests get their private cache, so that large downloads last from run to run.
LASTING_CACHE = os.environ.get("FRUGAN_CACHE_DIR", "")


class SmallDetector(nn.Module):
    """A fixed projection of a thumbnail, which counts the images that it sees."""

    def __init__(self, key, seen):
        super().__init__()
        self.key, self.seen = key, seen
        self.register_buffer("matrix", torch.randn(192, 48, generator=torch.Generator().manual_seed(0)) / 8)

    def forward(self, images):
        assert images.dtype == torch.uint8 and images.shape[1] == 3
        self.seen[self.key] += len(images)
        features = F.adaptive_avg_pool2d(images / 127.5 - 1, 8).flatten(1) @ self.matrix
        return {"features": features, "logits": 3 * features[:, :10]}


class PixelDistance(nn.Module):
    def forward(self, first, second):
        return (first - second).square().mean((1, 2, 3))


def use_small_detectors(patch):
    """Returns how many images each detector has seen."""
    seen = Counter()
    for key, detector in DETECTORS.items():
        build = PixelDistance if key == "lpips" else lambda key=key: SmallDetector(key, seen)
        patch.setitem(DETECTORS, key, replace(detector, name=f"small-{key}", build=build, weights=()))
    return seen


def use_real_weights(patch, *keys):
    """Links the weights into the current cache. Skips the test if they cannot be downloaded."""
    for weights in (weights for key in keys for weights in DETECTORS[key].weights):
        with patch.context() as lasting:
            lasting.setenv("FRUGAN_CACHE_DIR", LASTING_CACHE)
            try:
                file = download.fetch(weights.url)
            except UserError as error:
                pytest.skip(str(error))
        link = download.cache_path(weights.url)
        link.parent.mkdir(parents=True, exist_ok=True)
        if not link.exists():
            link.symlink_to(file)


def small_generator(resolution=32, channels=3, c_dim=0):
    """With strong layer noise, which a fresh network would not have."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        G = stylegan2.Generator(
            16, c_dim, 16, resolution, channels, {"num_layers": 2}, {"channel_base": 256, "channel_max": 8}
        )
    G.eval().requires_grad_(False)
    for name, parameter in G.named_parameters():
        if name.endswith("noise_strength"):
            parameter.fill_(0.5)
        elif name.endswith("torgb.weight"):
            parameter.mul_(0.2)
    return G


def random_images(count, size=32, channels=3, seed=0):
    """uint8 [n, C, H, W], in blocks large enough to survive a thumbnail."""
    coarse = np.random.default_rng(seed).integers(256, size=(count, channels, 8, 8), dtype=np.uint8)
    return coarse.repeat(size // 8, axis=2).repeat(size // 8, axis=3)


def write_images(folder, images, suffix="png"):
    folder.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(np.asarray(images)):
        Image.fromarray(image.transpose(1, 2, 0).squeeze()).save(folder / f"{index:04}.{suffix}")
    return folder
