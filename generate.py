"""Generate pictures, a grid or a video from a trained model."""

from typing import Any

import click

from dnnlib.cli import Command
from dnnlib.flags import UserPath
from frugan.inference import options


@click.command(cls=Command)
@options.network
@options.outdir
@click.option("--seeds", type=options.NumberList(), help="Seeds, as in 1,5,10-12. Each gives seedNNNN.png.")
@click.option(
    "--count", type=click.IntRange(1, options.MAX_NUMBERS), help="Instead, the first N seeds.", metavar="N"
)
@click.option(
    "--projected-w",
    type=UserPath(exists=True, dir_okay=False),
    help="Instead of seeds, the codes that projector.py saved. Each gives projNN.png.",
)
@options.truncation
@options.class_name
@options.noise_mode
@click.option(
    "--grid",
    type=click.IntRange(0),
    is_flag=False,
    flag_value=0,
    metavar="[COLUMNS]",
    help="Also write grid.png, about square unless the columns are given.",
)
@click.option("--show-seeds", is_flag=True, help="Write each seed on its picture in the grid.")
@click.option(
    "--video",
    is_flag=False,
    flag_value="mp4",
    metavar="[mp4|gif|FILE]",
    help="Also write a video that glides through the pictures and loops.",
)
@click.option(
    "--frames", type=click.IntRange(1), help="Video frames from one picture to the next.  [default: 50]"
)
@click.option("--fps", type=click.IntRange(1, 120), help="Video frames a second.  [default: 25]")
@click.option("--no-copies", is_flag=True, help="Replace the seeds that give near copies with later ones.")
@click.option("--data", metavar="PATH", help="For --no-copies, the training images.  [default: the run's]")
@click.option("--drs", is_flag=True, help="Replace the seeds that the discriminator rejects with later ones.")
@options.drs_percentile
@options.drs_burn_in
@options.batch
@options.device
@click.option(
    "--precision",
    type=click.Choice(["fp32", "auto"]),
    default="fp32",
    show_default=True,
    help="auto is faster where the hardware has 16-bit arithmetic, and less exact.",
)
def main(**flags: Any) -> None:
    """Generate pictures from a trained model. A seed gives the picture that NVIDIA's code gives.

    \b
    python generate.py --network=runs/00000-photos --seeds=0-63 --grid --outdir=out
    python generate.py --network=ffhq256 --seeds=1,5,9 --trunc=0.7 --video=gif --outdir=out
    python generate.py --network=runs/00001-scans --class=all --count=1000 --no-copies --outdir=set
    """
    from frugan.inference.generation import GenerateOptions, generate

    generate(GenerateOptions(**flags))


if __name__ == "__main__":
    main()
