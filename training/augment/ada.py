"""Adaptive discriminator augmentation (Karras et al., NeurIPS 2020, Appendix B)."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from frugan_core.pipe import Pipe
from torch_utils.ops.upfirdn2d import setup_filter
from training.augment.catalogue import AUGPIPES
from training.augment.warp import SYM6, warp

XINT_MAX = 0.125  # Of the image's side, like XFRAC_STD and CUTOUT_SIZE.
XFRAC_STD = 0.125
CUTOUT_SIZE = 0.5
SCALE_STD = 0.2  # In octaves, like the next four.
ANISO_STD = 0.2
CONTRAST_STD = 0.5
SATURATION_STD = 1.0
BAND_STD = 1.0
BRIGHTNESS_STD = 0.2
NOISE_STD = 0.1
BAND_POWER = (10 / 13, 1 / 13, 1 / 13, 1 / 13)  # Expected of natural images, lowest band first.
LINEAR_FINAL_P = 0.6  # InsGen's schedule.

TRANSFORMS = AUGPIPES["bgcfnc"]
DICE_WIDTH = len(BAND_POWER)  # The most parameters that any transform takes.


class Dice(NamedTuple):
    """The random numbers of one transform, each [B, DICE_WIDTH]."""

    gate: Tensor  # Uniform; the transform applies where it falls below the probability.
    uniform: Tensor
    normal: Tensor


class AugmentPipe(Pipe):
    """Applies each of `transforms` to each image with probability p.

    `schedule` is "adaptive" (the controller's p, up to `max_p`), "fixed" or "linear".
    """

    follows_p = False  # It has a p of its own.
    taps: Tensor
    bands: Tensor
    band_power: Tensor

    def __init__(
        self,
        transforms: Sequence[str] = AUGPIPES["bgc"],
        schedule: str = "adaptive",
        p: float = 0.0,
        max_p: float = 1.0,
    ) -> None:
        super().__init__()
        if unknown := set(transforms) - set(TRANSFORMS):
            raise ValueError(f"unknown transforms {sorted(unknown)}; there are {', '.join(TRANSFORMS)}")
        self.transforms, self.schedule, self.max_p = frozenset(transforms), schedule, max_p
        self.register_buffer("p", torch.tensor(float(p)))
        self.register_buffer("taps", setup_filter(SYM6), persistent=False)
        self.register_buffer("bands", _octave_bands(), persistent=False)
        self.register_buffer("band_power", torch.tensor(BAND_POWER), persistent=False)

    def adapt(self, overfit_p: Tensor, progress: Tensor) -> None:
        if self.schedule == "adaptive":
            self.p.copy_(overfit_p.clamp(max=self.max_p))
        elif self.schedule == "linear":
            self.p.copy_(LINEAR_FINAL_P * progress)

    def status(self) -> dict[str, Tensor]:
        return {} if self.schedule == "adaptive" else {"Progress/augment": self.p}

    def forward(self, x: Tensor) -> Tensor:
        return self.transform(x, self.draw(x))

    def draw(self, images: Tensor) -> dict[str, Dice]:
        shape = (len(TRANSFORMS), images.shape[0], DICE_WIDTH)
        gates, uniforms = torch.rand(2, *shape, dtype=images.dtype, device=images.device)
        normals = torch.randn(shape, dtype=images.dtype, device=images.device)
        return {
            name: Dice(gates[index], uniforms[index], normals[index])
            for index, name in enumerate(TRANSFORMS)
            if name in self.transforms
        }

    def transform(self, images: Tensor, dice: Mapping[str, Dice]) -> Tensor:
        if dice.keys() & set(AUGPIPES["bg"]):
            images = warp(images, *self._inverse_geometry(images, dice), self.taps)
        if dice.keys() & set(AUGPIPES["color"]):
            images = self._recolour(images, dice)
        if die := dice.get("imgfilter"):
            images = self._amplify_bands(images, die)
        if die := dice.get("noise"):
            deviation = self._applies(die) * die.normal[:, :1].abs() * NOISE_STD
            images = images + deviation[:, :, None, None] * torch.randn(images.shape, device=images.device)
        if die := dice.get("cutout"):
            images = self._cut_out(images, die)
        return images

    def _applies(self, die: Dice) -> Tensor:
        """1 or 0, [B, 1]. Every parameter is neutral at 0, so a product with this switches it."""
        return (die.gate[:, :1] < self.p).to(die.gate.dtype)

    def _octaves(self, die: Dice, deviation: float) -> Tensor:
        return torch.exp2(self._applies(die) * die.normal[:, :1] * deviation)

    def _coin(self, die: Dice) -> Tensor:
        return 1 - 2 * self._applies(die) * torch.floor(2 * die.uniform[:, :1])

    def _inverse_geometry(self, images: Tensor, dice: Mapping[str, Dice]) -> tuple[Tensor, Tensor]:
        """The rows of the map from output to input positions: each transform undone, the last first."""
        height, width = images.shape[2:]
        identity = torch.eye(3, dtype=images.dtype, device=images.device)
        x, y, one = identity[:, None].expand(-1, images.shape[0], -1)  # Each [B, 3].

        if die := dice.get("xfrac"):
            shift = self._applies(die) * die.normal * XFRAC_STD
            x, y = x - one * shift[:, :1] * width, y - one * shift[:, 1:2] * height
        if rotate := dice.get("rotate"):
            # One rotation on each side of the anisotropic scaling, with P(either) = p.
            angles = (rotate.gate < 1 - torch.sqrt(1 - self.p)) * (2 * rotate.uniform - 1) * math.pi
            x, y = _rotate(x, y, angles[:, 1:2])
        if die := dice.get("aniso"):
            stretch = self._octaves(die, ANISO_STD)
            x, y = x / stretch, y * stretch
        if rotate:
            x, y = _rotate(x, y, angles[:, :1])
        if die := dice.get("scale"):
            zoom = self._octaves(die, SCALE_STD)
            x, y = x / zoom, y / zoom
        if die := dice.get("xint"):
            shift = self._applies(die) * (2 * die.uniform - 1) * XINT_MAX
            x, y = x - one * (shift[:, :1] * width).round(), y - one * (shift[:, 1:2] * height).round()
        if die := dice.get("rotate90"):
            x, y = _rotate(x, y, self._applies(die) * torch.floor(4 * die.uniform[:, :1]) * (math.pi / 2))
        if die := dice.get("xflip"):
            x = x * self._coin(die)
        return x, y

    def _recolour(self, images: Tensor, dice: Mapping[str, Dice]) -> Tensor:
        """Each colour transform acts on the grey axis or on the plane across it, so none needs a matrix."""
        pixels = images.flatten(2)  # [B, C, H·W]
        luma = pixels.mean(1, keepdim=True)
        chroma = pixels - luma
        if die := dice.get("brightness"):
            luma = luma + (self._applies(die) * die.normal[:, :1] * BRIGHTNESS_STD)[:, None]
        if die := dice.get("lumaflip"):
            luma = luma * self._coin(die)[:, None]
        if (die := dice.get("hue")) and images.shape[1] == 3:
            angle = (self._applies(die) * (2 * die.uniform[:, :1] - 1) * math.pi)[:, None]
            quarter_turn = (chroma.roll(1, 1) - chroma.roll(-1, 1)) / math.sqrt(3)  # Grey axis × chroma.
            chroma = chroma * angle.cos() + quarter_turn * angle.sin()
        if die := dice.get("saturation"):
            chroma = chroma * self._octaves(die, SATURATION_STD)[:, None]
        pixels = luma + chroma
        if die := dice.get("contrast"):
            pixels = pixels * self._octaves(die, CONTRAST_STD)[:, None]
        return pixels.view_as(images)

    def _amplify_bands(self, images: Tensor, die: Dice) -> Tensor:
        boosts = torch.exp2((die.gate < self.p) * die.normal * BAND_STD)  # [B, bands]
        # Each boost is followed by the rescaling of all bands that keeps the expected power at 1.
        rescale = torch.rsqrt(1 + self.band_power * (boosts.square() - 1)).prod(1, keepdim=True)
        taps = (boosts * rescale) @ self.bands
        rows, columns = (_filter_matrix(taps, size)[:, None] for size in images.shape[2:])
        return rows @ images @ columns.mT

    def _cut_out(self, images: Tensor, die: Dice) -> Tensor:
        height, width = images.shape[2:]
        radius = self._applies(die) * (CUTOUT_SIZE / 2)
        in_x, in_y = (
            ((torch.arange(size, device=images.device) + 0.5) / size - centre[:, None]).abs() < radius
            for size, centre in ((width, die.uniform[:, 0]), (height, die.uniform[:, 1]))
        )
        return images * ~(in_y[:, None, :, None] & in_x[:, None, None, :])


def _rotate(x: Tensor, y: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = angle.cos(), angle.sin()
    return cos * x - sin * y, sin * x + cos * y


def _octave_bands() -> Tensor:
    """Four zero-phase filters that sum to the identity, lowest band first: [4, 43]."""
    low = np.array([-1, 0, 9, 16, 9, 0, -1]) / 32  # The autocorrelation of the Symlet 2 wavelet, halved.
    low_passes = [np.ones(1)]
    for spacing in (1, 2, 4):
        dilated = np.zeros((len(low) - 1) * spacing + 1)
        dilated[::spacing] = low
        low_passes.append(np.convolve(low_passes[-1], dilated))
    widest = len(low_passes[-1])
    nested = np.stack([np.pad(taps, (widest - len(taps)) // 2) for taps in reversed(low_passes)])
    return torch.tensor(np.diff(nested, axis=0, prepend=0), dtype=torch.float32)


def _filter_matrix(taps: Tensor, size: int) -> Tensor:
    """[B, size, size] matrices that apply each sample's `taps` with mirrored borders."""
    batch, count = taps.shape
    offsets = torch.arange(count, device=taps.device) - count // 2
    sources = (torch.arange(size, device=taps.device)[:, None] + offsets) % (2 * size - 2)
    sources = torch.minimum(sources, 2 * size - 2 - sources).expand(batch, -1, -1)
    return taps.new_zeros(batch, size, size).scatter_add(2, sources, taps[:, None].expand(-1, size, -1))
