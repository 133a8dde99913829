"""A GIF of a grid of pictures, with the flags of DiffAugment's command."""

from typing import Any

import click

from dnnlib.cli import Command
from dnnlib.flags import UserPath
from dnnlib.sizes import Size
from frugan.inference import options

FPS = 20
FEW = click.IntRange(1, 100)


@click.command(cls=Command)
@options.network
@click.option("--output", required=True, type=UserPath(dir_okay=False), help="A .gif or .mp4 file.")
@click.option(
    "--seed", type=click.IntRange(0, 2**31), default=0, help="The first of the seeds.  [default: 0]"
)
@click.option("--num-rows", type=FEW, default=1, show_default=True)
@click.option("--num-cols", type=FEW, default=8, show_default=True)
@click.option("--resolution", "width", type=click.IntRange(2, 4096), default=128, show_default=True)
@click.option("--num-phases", type=FEW, default=5, show_default=True, help="Pictures in each cell.")
@click.option("--transition-frames", "frames", type=click.IntRange(1), default=20, show_default=True)
@click.option("--static-frames", "rest", type=click.IntRange(0), default=5, show_default=True)
@options.truncation
@options.class_name
@options.noise_mode
@options.device
def main(seed: int, num_rows: int, num_cols: int, num_phases: int, **flags: Any) -> None:
    """Write a looping GIF in which each cell of a grid rests on a picture and glides to the next.

    \b
    python generate_gif.py --network=runs/00000-photos --output=photos.gif
    """
    from frugan.inference import grid_video

    seeds = range(seed, seed + num_rows * num_cols * num_phases)
    grid_video.write(seeds=seeds, cells=Size(num_cols, num_rows), fps=FPS, **flags)


if __name__ == "__main__":
    main()
