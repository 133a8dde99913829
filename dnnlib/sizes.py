"""The sizes that pictures may have, and how flags, files and networks name them."""

import math
import re
from typing import Any, NamedTuple

from dnnlib.errors import UserError

Resolution = int | str  # A square's side, or a width and a height as in "384x256".

STEP = 16
SMALL_SQUARES = (4, 8)
MAX_SIDE = 8192
MAX_ASPECT = 4
RULE = (
    f"sides are multiples of {STEP} up to {MAX_SIDE}, and neither is more than {MAX_ASPECT} times the other"
)


class Size(NamedTuple):
    width: int
    height: int

    @classmethod
    def of(cls, resolution: Resolution) -> "Size":
        if not (found := re.fullmatch(r"\s*([0-9]{1,9})(?:\s*[xX×]\s*([0-9]{1,9}))?\s*", str(resolution))):
            raise ValueError(f"{resolution!r:.60} is neither a side, as in 256, nor a size, as in 384x256")
        return cls(int(found[1]), int(found[2] or found[1]))

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"

    @property
    def resolution(self) -> Resolution:
        return self.width if self.width == self.height else str(self)

    @property
    def shape(self) -> tuple[int, int]:
        """In the order of a tensor's axes."""
        return self.height, self.width

    @property
    def pixels(self) -> int:
        return self.width * self.height

    @property
    def level(self) -> int:
        """The largest power of two that fits. A network has the layers of a square of this side."""
        return 1 << (min(self).bit_length() - 1)

    @property
    def arguments(self) -> dict[str, Any]:
        """For a network's constructor."""
        plain = self.width == self.height == self.level
        return {"img_resolution": self.level} | ({} if plain else {"img_size": list(self)})

    @property
    def is_allowed(self) -> bool:
        if self.resolution in SMALL_SQUARES:
            return True
        sides_fit = all(0 < side <= MAX_SIDE and side % STEP == 0 for side in self)
        return sides_fit and max(self) <= MAX_ASPECT * min(self)

    def nearest_allowed(self) -> list["Size"]:
        """The next smaller and the next larger one."""
        shorter = min(max(min(self), STEP), MAX_SIDE)
        found = []
        for rounding in (math.floor, math.ceil):
            least = STEP * rounding(shorter / STEP)
            sides = (STEP * rounding(side / STEP) for side in self)
            found.append(Size(*(min(max(side, least), MAX_ASPECT * least, MAX_SIDE) for side in sides)))
        return list(dict.fromkeys(found))

    def require_allowed(self, subject: str) -> None:
        if not self.is_allowed:
            nearest = " or ".join(str(size.resolution) for size in self.nearest_allowed())
            raise UserError(f"{subject} does not work, but {nearest} does: {RULE}")


def size_in(arguments: dict[str, Any]) -> Size:
    """The inverse of `Size.arguments`."""
    return Size(*arguments.get("img_size") or [arguments["img_resolution"]] * 2)


def size_of(network: Any) -> Size:
    return Size(*getattr(network, "img_size", None) or [network.img_resolution] * 2)
