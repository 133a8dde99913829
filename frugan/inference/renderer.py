"""Seeds to latent codes, and codes to pictures, in batches, for any generator."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dnnlib import EasyDict, UserError
from dnnlib.console import progress_bar
from dnnlib.sizes import size_of
from frugan.inference.labels import NO_LABEL, Label, choose_label
from torch_utils.abilities import can, require
from torch_utils.launch import pick_device
from torch_utils.pictures import quantise
from torch_utils.precision import best_precision, set_precision

# Pixels in a default batch. A CPU is fastest while feature maps stay in its cache.
BATCH_PIXELS = {"cpu": 2**15, "cuda": 2**21}
MAX_DEFAULT_BATCH = 64


def check_style_options(G: Any, truncation_psi: float, noise_mode: str) -> None:
    if truncation_psi != 1:
        require(G, "truncation", "--trunc")
    if noise_mode != "const":
        require(G, "noise", "--noise-mode")


def noise_maps(G: Any) -> list[Tensor]:
    return [buffer for name, buffer in G.named_buffers() if name.endswith("noise_const")]


def latents(seeds: Sequence[int], z_dim: int) -> Tensor:
    """z for each seed, drawn as NVIDIA's scripts draw it."""
    random = np.random.RandomState()
    z = np.empty((len(seeds), z_dim), np.float32)
    for row, seed in zip(z, seeds, strict=True):
        random.seed(seed)  # Far cheaper than a new generator.
        row[:] = random.randn(z_dim)
    return torch.from_numpy(z)


def to_pictures(images: Tensor) -> np.ndarray:
    """[B, C, H, W] in [-1, 1] to uint8 [B, H, W, C]."""
    if not images.sum().isfinite():
        raise UserError("the generator's output is not finite: its training diverged, or the file is damaged")
    return quantise(images).permute(0, 2, 3, 1).contiguous().cpu().numpy()


def batches(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


class Renderer:
    """`G_ema` on a device, with one class, truncation and noise mode.

    A code is what is worth mixing or interpolating: ws [num_ws, w_dim] if there is a W space, else z.
    """

    def __init__(
        self,
        networks: EasyDict,
        *,
        class_name: str | None = None,
        truncation_psi: float = 1,
        noise_mode: str = "const",
        device: str = "auto",
        precision: str = "fp32",
        batch: int | None = None,
        labelled: bool = True,  # False where the codes are given, so that no class is needed.
    ) -> None:
        G = networks.G_ema
        check_style_options(G, truncation_psi, noise_mode)
        if G.img_channels not in (1, 3, 4):
            raise UserError(f"this model draws {G.img_channels} channels, and a picture has 1, 3 or 4")
        self.truncation_psi, self.noise_mode = truncation_psi, noise_mode
        self.device = pick_device(device)
        self.use_label(choose_label(class_name, networks) if labelled else NO_LABEL)
        self._origin = {"network": networks.path.name, "kimg": networks.kimg}
        self.G = G.to(self.device)
        if precision == "auto":
            precision = best_precision(self.device, G)
        elif self.device.type == "cuda":
            torch.backends.cudnn.allow_tf32 = False  # On by default, and no more exact than float16.
        set_precision(G, precision)
        self.precision = precision
        self.synthesis: Any = G.synthesis if can(G, "w_space") else None
        fitting = BATCH_PIXELS[self.device.type] // size_of(G).pixels
        self.batch = batch or min(max(fitting, 1), MAX_DEFAULT_BATCH)

    def use_label(self, label: Label) -> None:
        self.chosen, self.label = label, label.vector.to(self.device)

    @property
    def settings(self) -> dict[str, Any]:
        """All but the seed that a picture depends on. It names no folder, since people share pictures."""
        drawing = {"trunc": self.truncation_psi, "noise_mode": self.noise_mode, "precision": self.precision}
        return self._origin | drawing | ({"class": self.chosen.text} if self.chosen.text else {})

    def labels(self, count: int) -> Tensor:
        return self.label.expand(count, -1)

    def codes(self, z: Tensor) -> Tensor:
        z = z.to(self.device)
        if self.synthesis:
            return self.G.mapping(z, self.labels(len(z)), self.truncation_psi)
        return z

    def seed_codes(self, seeds: Iterable[int]) -> Iterator[Tensor]:
        for group in batches(seeds, 256):
            yield from self.codes(latents(group, self.G.z_dim))

    @torch.no_grad()
    def images(self, codes: Tensor) -> Tensor:
        """The generator's raw output for any number of codes."""
        try:
            return torch.cat([self._synthesise(part) for part in codes.to(self.device).split(self.batch)])
        except torch.OutOfMemoryError as error:
            raise UserError(f"out of memory at --batch={self.batch}; try a smaller one") from error

    def pictures(self, codes: Iterable[Tensor], total: int, description: str) -> Iterator[np.ndarray]:
        """One uint8 [H, W, C] picture for each code, made as it is needed, under a progress bar."""
        with progress_bar(description, total) as bar:
            for group in batches(codes, self.batch):
                yield from to_pictures(self.images(torch.stack(group)))
                bar.update(len(group))

    def _synthesise(self, codes: Tensor) -> Tensor:
        if self.synthesis:
            return self.synthesis(codes, noise_mode=self.noise_mode)
        truncation = {} if self.truncation_psi == 1 else {"truncation_psi": self.truncation_psi}
        return self.G(codes, self.labels(len(codes)), noise_mode=self.noise_mode, **truncation)
