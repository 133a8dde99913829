"""What `style_mixing.py` does."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dnnlib import UserError, outputs
from dnnlib.sizes import size_of
from frugan.inference import files
from frugan.inference.renderer import Renderer
from torch_utils.abilities import require
from torch_utils.pictures import save_grid
from training.models.opening import open_model

DEFAULT_STYLES = range(7)


def mix_styles(
    network: str,
    outdir: Path,
    rows: Sequence[int],
    cols: Sequence[int],
    styles: Sequence[int] | None,
    **rendering: Any,
) -> None:
    networks = open_model(network, ["G_ema"])
    require(networks.G_ema, "w_space", "style mixing")
    renderer = Renderer(networks, **rendering)
    G = renderer.G
    if styles is not None and max(styles) >= G.num_ws:
        raise UserError(f"--styles names layer {max(styles)}, and this model has layers 0 to {G.num_ws - 1}")
    chosen = set(styles or DEFAULT_STYLES)
    from_column = torch.tensor([[layer in chosen] for layer in range(G.num_ws)], device=renderer.device)
    grid = files.empty_grid(len(rows) + 1, len(cols) + 1, size_of(G), G.img_channels)

    # A seed mixed with itself is its own picture, which heads its row or column.
    cells: dict[tuple[int, int], list[tuple[int, int]]] = {}
    for (y, row), (x, col) in product(enumerate([None, *rows]), enumerate([None, *cols])):
        pair = [seed for seed in (row, col) if seed is not None]
        if pair:
            cells.setdefault((pair[0], pair[-1]), []).append((y, x))
    seeds = sorted({*rows, *cols})
    ws = dict(zip(seeds, renderer.seed_codes(seeds), strict=True))
    mixed = (torch.where(from_column, ws[col], ws[row]) for row, col in cells)

    planned: list[tuple[Path, outputs.Kind]] = [(outdir / f"{row}-{col}.png", "sample") for row, col in cells]
    files.claim_all([*planned, (outdir / "grid.png", "sheet")], label := renderer.chosen.name)

    settings = renderer.settings | {"styles": sorted(chosen)}

    def named_pictures() -> Iterator[tuple[Path, np.ndarray, dict[str, Any]]]:
        pictures = renderer.pictures(mixed, len(cells), "Mixing")
        for (row, col), picture in zip(cells, pictures, strict=True):
            for y, x in cells[row, col]:
                grid[y, :, x] = picture
            yield outdir / f"{row}-{col}.png", picture, settings | {"row_seed": row, "column_seed": col}

    files.make_folder(outdir)
    files.save_samples(named_pictures(), label)
    save_grid(outdir / "grid.png", grid, label, settings)
    print(f"Wrote {len(cells):,} pictures and grid.png to {outdir}")
