"""Numbered images to score. Image i is the same however the work is batched or shared."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from dnnlib import UserError
from dnnlib.sizes import Resolution
from torch_utils.pictures import quantise


class ImageSet(Protocol):
    """What the metrics need of a data set."""

    @property
    def name(self) -> str: ...
    @property
    def resolution(self) -> Resolution: ...
    @property
    def native_resolution(self) -> Resolution | None: ...  # None: the files differ in size.
    @property
    def num_originals(self) -> int: ...  # Any images after these are mirror images.
    @property
    def num_channels(self) -> int: ...
    @property
    def label_dim(self) -> int: ...
    @property
    def content_hash(self) -> str: ...
    def __len__(self) -> int: ...
    def file_name(self, index: int) -> str: ...
    def images(self, indices: Any) -> Any: ...  # uint8 [n, C, H, W]
    def labels(self, indices: Any) -> Any: ...  # [n, label_dim]


class ShuffledImages:
    """A set in random order, since a sorted folder would bias its first n images and the splits of IS."""

    def __init__(self, image_set: ImageSet, seed: int) -> None:
        self.image_set = image_set
        self.order = np.random.default_rng(seed).permutation(len(image_set))

    def __call__(self, indices: Sequence[int]) -> Tensor:
        return torch.as_tensor(self.image_set.images(self.order[list(indices)]))

    def name(self, index: int) -> str:
        return self.image_set.file_name(int(self.order[index]))


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators, from which networks draw their layer noise, and restore them after."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if on_gpu else []):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


class GeneratedImages:
    """A generator's samples. They are drawn in groups of a fixed size, each group from its own seed."""

    def __init__(self, G: Any, labels: ImageSet | None, seed: int, device: torch.device) -> None:
        self.G, self.labels, self.seed, self.device = G, labels, seed, device
        self.group_size = 16 if G.img_resolution <= 512 else 4  # Part of the protocol: it fixes the samples.
        self._latest: tuple[int, Tensor] | None = None

    def __call__(self, indices: Sequence[int]) -> Tensor:
        return torch.stack([self._group(i // self.group_size)[i % self.group_size] for i in indices])

    def name(self, index: int) -> str:
        return f"sample {index}"

    def inputs(self, group: int) -> tuple[Tensor, Tensor, int]:
        """A group's latents, its labels and the seed of its layer noise."""
        random = np.random.default_rng([self.seed, group])
        z = torch.from_numpy(random.standard_normal((self.group_size, self.G.z_dim), dtype=np.float32))
        noise_seed = int(random.integers(2**63))
        c = torch.zeros(self.group_size, 0)
        if self.labels is not None:
            c = torch.as_tensor(self.labels.labels(random.integers(len(self.labels), size=self.group_size)))
        return z.to(self.device), c.to(self.device), noise_seed

    def _group(self, group: int) -> Tensor:
        if self._latest is None or self._latest[0] != group:
            z, c, noise_seed = self.inputs(group)
            with seeded(noise_seed, self.device):
                images = checked(self.G(z, c))
            self._latest = group, quantise(images)
        return self._latest[1]


def checked(images: Tensor) -> Tensor:
    """Rounding would turn NaN into an ordinary pixel, and the score into an ordinary number."""
    if not images.isfinite().all():
        raise UserError("the generator's images hold NaN or infinity, so it cannot be scored")
    return images
