"""The pictures of the built-in demo: cartoon faces that the program draws itself."""

import colorsys
import io
import random
import zipfile
from pathlib import Path

from PIL import Image, ImageDraw

from dnnlib import UserError, atomic_path, cache_dir

COUNT = 36
SIZE = 32
CANVAS = 256  # Drawn large and shrunk, for smooth edges.
INK = (35, 25, 40)


def pictures(cast: int = 0) -> Path:
    """A zip of the faces, drawn on first use. Each `cast` has other faces."""
    path = cache_dir("demo", f"faces{cast or ''}.zip")
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"cannot create {path.parent}: {error.strerror}; set FRUGAN_CACHE_DIR") from error
        with atomic_path(path) as partial, zipfile.ZipFile(partial, "w") as archive:
            for index in range(COUNT):
                encoded = io.BytesIO()
                _face(random.Random(cast * COUNT + index)).save(encoded, "PNG")
                archive.writestr(f"{index:02}.png", encoded.getvalue())
    return path


def _face(dice: random.Random) -> Image.Image:
    def colour(hue: float, saturation: float, value: float) -> tuple[int, ...]:
        return tuple(round(255 * level) for level in colorsys.hsv_to_rgb(hue, saturation, value))

    def oval(x: float, y: float, across: float, down: float) -> tuple[float, ...]:
        return tuple(CANVAS * edge for edge in (x - across, y - down, x + across, y + down))

    image = Image.new("RGB", (CANVAS, CANVAS), colour(dice.uniform(0.35, 0.8), 0.6, dice.uniform(0.35, 0.75)))
    draw = ImageDraw.Draw(image)
    x, y, radius = dice.uniform(0.46, 0.54), dice.uniform(0.46, 0.54), dice.uniform(0.36, 0.42)
    draw.ellipse(oval(x, y, radius, radius), colour(dice.uniform(0.04, 0.16), dice.uniform(0.5, 0.9), 1))
    spread, eye = dice.uniform(0.13, 0.16), dice.uniform(0.06, 0.09)
    for side in (-1, 1):
        draw.ellipse(oval(x + side * spread, y - 0.11, 0.055, eye), INK)
    draw.chord(oval(x, y + 0.08, dice.uniform(0.14, 0.22), dice.uniform(0.1, 0.2)), 0, 180, INK)
    return image.resize((SIZE, SIZE), Image.Resampling.LANCZOS)
