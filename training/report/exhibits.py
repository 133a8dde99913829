"""Rows of captioned pictures. The captions are kept inside the PNG, so the two never disagree."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin

from dnnlib import outputs
from dnnlib.sizes import Size

D_VIEW, NEAREST = "discriminator-view.png", "nearest.png"
TILE = 128  # Pixels; larger pictures are shrunk to it.


class Crop(NamedTuple):
    file: str
    row: int
    column: int
    columns: int


@dataclass(frozen=True)
class Strip:
    label: str
    tiles: list[Image.Image]
    captions: list[str] = field(default_factory=list)
    marks: list[str] = field(default_factory=list)  # A word for each picture that stands out, else "".
    public: bool = False  # Whether a page may hold the pictures. It only points to training images.
    crops: list[Crop] = field(default_factory=list)  # Where the tiles lie in the run folder.


@dataclass(frozen=True)
class Exhibit:
    note: str
    strips: list[Strip]

    def save(self, path: Path) -> None:
        size, count = Size(*self.strips[0].tiles[0].size), len(self.strips[0].tiles)
        sheet = Image.new("RGB", (size.width * count, size.height * len(self.strips)))
        for row, strip in enumerate(self.strips):
            for column, tile in enumerate(strip.tiles):
                corner = column * size.width, row * size.height
                sheet.paste(tile.resize(size, Image.Resampling.NEAREST), corner)
        strips = [asdict(replace(each, tiles=[])) for each in self.strips]
        text = PngImagePlugin.PngInfo()
        text.add_text("Software", str(outputs.Mark("sheet")))
        text.add_text("exhibit", json.dumps({"note": self.note, "strips": strips, "width": size.width}))
        with outputs.replacing(path, "sheet") as partial:
            sheet.save(partial, "PNG", pnginfo=text)

    @staticmethod
    def load(path: Path) -> "Exhibit":
        with Image.open(path) as sheet:
            record = json.loads(sheet.info["exhibit"])
            height = sheet.height // len(record["strips"])
            size = Size(record.get("width", height), height)
            columns = sheet.width // size.width
            strips = [
                Strip(**strip | cut(sheet, path.name, size, range(row * columns, (row + 1) * columns)))
                for row, strip in enumerate(record["strips"])
            ]
        return Exhibit(record["note"], strips)


def tiles_of(images: np.ndarray) -> list[Image.Image]:
    """From uint8 [n, C, H, W]."""
    return [_thumbnail(Image.fromarray(image.transpose(1, 2, 0).squeeze())) for image in images]


def cut(sheet: Image.Image, file: str, size: Size, places: Sequence[int]) -> dict[str, Any]:
    """A strip's `tiles` and `crops`: the pictures at `places` of a sheet, which count in reading order."""
    (width, height), columns = size, sheet.width // size.width
    cells = (divmod(place, columns) for place in places)
    crops = [Crop(file, y, x, columns) for y, x in cells if (y + 1) * height <= sheet.height]
    boxes = ((x * width, y * height, (x + 1) * width, (y + 1) * height) for _, y, x, _ in crops)
    return {"tiles": [_thumbnail(sheet.crop(box)) for box in boxes], "crops": crops}


def _thumbnail(picture: Image.Image) -> Image.Image:
    picture = picture.convert("RGB")
    picture.thumbnail((TILE, TILE), Image.Resampling.LANCZOS)
    return picture
