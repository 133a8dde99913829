"""A generator behind discriminator rejection sampling, to be scored like any other."""

import copy
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor, nn

from frugan.inference import drs
from metrics.samples import GeneratedImages, ImageSet, seeded

BURN_IN_SEED = 2**32 - 1  # Beyond every --seed, so that no scored sample also served the burn-in.


class FilteredGenerator(nn.Module):
    """Each call draws until it has a whole batch to return. Its choices use the global random state."""

    def __init__(self, G: Any, sampler: drs.RejectionSampler) -> None:
        super().__init__()
        self.G, self.sampler = G, sampler
        self.z_dim, self.c_dim, self.img_resolution = G.z_dim, G.c_dim, G.img_resolution

    def calibrate(self, labels: ImageSet | None, burn_in: int, device: torch.device) -> None:
        samples = GeneratedImages(self.G, labels, BURN_IN_SEED, device)

        def batch(group: int) -> tuple[Tensor, Tensor]:
            z, c, noise_seed = samples.inputs(group)
            with seeded(noise_seed, device):
                return self.G(z, c), c

        self.sampler.calibrate(map(batch, count()), burn_in)

    def forward(self, z: Tensor, c: Tensor) -> Tensor:
        # Each batch starts from the burn-in's state, or it would depend on what its rank drew before.
        sampler = copy.copy(self.sampler)
        sampler.uniforms = torch.rand

        def batches(z: Tensor) -> Iterator[tuple[Sequence[Tensor], Tensor, Tensor]]:
            while True:
                images = self.G(z, c)
                yield images.unbind(), images, c
                z = torch.randn_like(z)

        return torch.stack(list(islice(sampler.accepted(batches(z)), len(z))))
