"""A video of a grid of pictures, with the flags of stylegan3's and Projected GAN's command."""

from typing import Any

import click

from dnnlib.cli import Command
from dnnlib.flags import Resolution, UserPath
from dnnlib.sizes import Size
from frugan.inference import options

FPS = 60


@click.command(cls=Command)
@options.network
@click.option("--output", required=True, type=UserPath(dir_okay=False), help="An .mp4 or .gif file.")
@click.option("--seeds", required=True, type=options.NumberList(), help="They fill one cell after another.")
@click.option("--grid", type=Resolution(), default="1x1", show_default=True, help="Columns and rows.")
@click.option(
    "--w-frames", "frames", type=click.IntRange(1), default=120, show_default=True, help="To the next seed."
)
@options.truncation
@options.class_name
@options.device
def main(grid: int | str, **flags: Any) -> None:
    """Write a looping video in which each cell of a grid glides through its share of the seeds.

    \b
    python gen_video.py --network=runs/00000-photos --seeds=0-31 --grid=4x2 --output=lerp.mp4
    """
    from frugan.inference import grid_video

    grid_video.write(cells=Size.of(grid), fps=FPS, **flags)


if __name__ == "__main__":
    main()
