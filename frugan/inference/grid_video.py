"""Videos in which each cell of a grid glides through pictures of its own."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from dnnlib import UserError, outputs
from dnnlib.sizes import Size, size_of
from frugan.inference import files
from frugan.inference.renderer import Renderer, batches
from frugan.inference.spline import MAX_FRAMES, closed_curve
from training.models.opening import open_model


def write(
    network: str,
    output: Path,
    seeds: Sequence[int],
    cells: Size,
    frames: int,
    fps: int,
    rest: int = 0,
    width: int | None = None,
    **rendering: Any,
) -> None:
    """The seeds fill one cell after another. Each picture stays for `rest` frames, `width` pixels wide."""
    if output.suffix.lower() not in files.FFMPEG_OUTPUTS:
        raise UserError("--output must end in .mp4 or .gif")
    if not cells.pixels or len(seeds) % cells.pixels:
        raise UserError(f"{len(seeds)} seeds cannot be shared evenly by a grid of {cells}")
    keys = len(seeds) // cells.pixels
    if keys * (frames + rest) > MAX_FRAMES:
        raise UserError(f"a video has at most {MAX_FRAMES:,} frames")
    outputs.claim(output, "video")
    renderer = Renderer(open_model(network, ["G_ema"]), **rendering)
    size = size_of(renderer.G)
    shown = size if width is None else Size(width, 2 * max(round(size.height * width / size.width / 2), 1))
    grid = files.empty_grid(cells.height, cells.width, shown, renderer.G.img_channels)
    curves = [closed_curve(renderer.seed_codes(own), frames) for own in batches(seeds, keys)]

    def sheets() -> Iterator[np.ndarray]:
        codes: Iterator[Tensor] = (code for frame in zip(*curves, strict=True) for code in frame)
        pictures = renderer.pictures(codes, len(seeds) * frames, "Video")
        for index, frame in enumerate(batches(pictures, cells.pixels)):
            for place, picture in enumerate(frame):
                tile = Image.fromarray(picture.squeeze()).resize(shown, Image.Resampling.LANCZOS)
                grid[place // cells.width, :, place % cells.width] = np.atleast_3d(np.asarray(tile))
            for _ in range(1 if index % frames else 1 + rest):
                yield grid.reshape(cells.height * shown.height, cells.width * shown.width, -1)

    files.make_folder(output.parent)
    files.save_video(output, sheets(), fps, renderer.chosen.name)
    print(f"Wrote {output}")
