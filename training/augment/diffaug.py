"""DiffAugment (Zhao et al., NeurIPS 2020): colour, translation and cutout on every image that D sees."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dnnlib import UserError
from frugan_core.pipe import Pipe

OPERATIONS = ("color", "translation", "cutout")
TRANSLATION_RATIO = 1 / 8


def share_of(side: int, ratio: float) -> int:
    """In whole pixels; halves round up."""
    return int(side * ratio + 0.5)


def recolor(x: Tensor, uniforms: Tensor) -> Tensor:
    """Brightness, saturation and contrast from `uniforms` [3, B] in [0, 1).

    Saturation leaves each pixel's grey level as it is, so the three compose into one affine map.
    """
    uniforms = uniforms[:, :, None, None, None].to(x.dtype)
    brightness, saturation, contrast = uniforms[0] - 0.5, uniforms[1] * 2, uniforms[2] + 0.5
    grey = x.mean(1, keepdim=True)
    offset = brightness + (1 - contrast) * grey.mean((2, 3), keepdim=True)
    return x * (contrast * saturation) + (grey * (contrast * (1 - saturation)) + offset)


class _Translate(torch.autograd.Function):
    """The adjoint of a shift is the opposite shift, so no derivative needs a scatter and its atomic adds."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shifts: Tensor) -> Tensor:
        ctx.save_for_backward(shifts)
        height, width = x.shape[2:]
        rows = torch.arange(height, device=x.device)[:, None] + shifts[0, :, None, None, None]
        columns = torch.arange(width, device=x.device) + shifts[1, :, None, None, None]
        inside = ((rows >= 0) & (rows < height)) & ((columns >= 0) & (columns < width))
        source = rows.clamp(0, height - 1) * width + columns.clamp(0, width - 1)  # [B, 1, H, W]
        return x.flatten(2).gather(2, source.expand_as(x).flatten(2)).view(x.shape) * inside

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return translate(grad, -ctx.saved_tensors[0]), None


def translate(x: Tensor, shifts: Tensor) -> Tensor:
    """Pixel (i, j) of image b is read from (i, j) + shifts[:, b], and is 0 where that lies outside."""
    return _Translate.apply(x, shifts)


def cut_out(x: Tensor, centres: Tensor, ratio: float) -> Tensor:
    """Zero a rectangle of `ratio` times each side around the (row, column) `centres` [2, B]."""
    spared = []
    for side, centre in zip(x.shape[2:], centres, strict=True):
        hole = share_of(side, ratio)
        position = torch.arange(side, device=x.device) - (centre[:, None] - hole // 2)
        spared.append((position < 0) | (position >= hole))
    return x * (spared[0][:, None, :, None] | spared[1][:, None, None, :])


class DiffAugment(Pipe):
    """The operations that `policy` names, in its order, each with fresh draws for every image."""

    follows_p = False

    def __init__(self, policy: str = "color,translation,cutout", cutout_ratio: float = 0.5) -> None:
        super().__init__()
        self.operations = [name.strip() for name in policy.split(",")]
        self.cutout_ratio = cutout_ratio
        for name in self.operations:
            if name not in OPERATIONS:
                raise UserError(f"DiffAugment has no operation {name!r}; it has {', '.join(OPERATIONS)}")
        if not 0 < cutout_ratio <= 1:
            raise UserError(f"DiffAugment's cutout ratio must lie in (0, 1], not {cutout_ratio}")

    def forward(self, x: Tensor) -> Tensor:
        return self.transform(x, [self.draw(name, x) for name in self.operations])

    def draw(self, name: str, x: Tensor) -> Tensor:
        """The random parameters of one operation, a column for each image."""
        batch, _, *sides = x.shape
        if name == "color":
            return torch.rand(3, batch, device=x.device)
        if name == "translation":
            reaches = [share_of(side, TRANSLATION_RATIO) for side in sides]
            ranges = [(-reach, reach + 1) for reach in reaches]
        else:
            # A hole of even side is centred between pixels, where there is one more place.
            ranges = [(0, side + (share_of(side, self.cutout_ratio) % 2 == 0)) for side in sides]
        return torch.stack([torch.randint(low, high, (batch,), device=x.device) for low, high in ranges])

    def transform(self, x: Tensor, draws: Sequence[Tensor]) -> Tensor:
        for name, drawn in zip(self.operations, draws, strict=True):
            if name == "color":
                x = recolor(x, drawn)
            elif name == "translation":
                x = translate(x, drawn)
            else:
                x = cut_out(x, drawn, self.cutout_ratio)
        return x
