"""Mix the styles of two lists of seeds."""

from typing import Any

import click

from dnnlib.cli import Command
from frugan.inference import options


@click.command(cls=Command)
@options.network
@options.outdir
@click.option("--rows", type=options.NumberList(), required=True, help="Seeds of the rows.")
@click.option("--cols", type=options.NumberList(), required=True, help="Seeds of the columns.")
@click.option(
    "--styles",
    type=options.NumberList(),
    help="Layers that take the column's style, 0 being the coarsest.  [default: 0-6]",
)
@options.truncation
@options.class_name
@options.noise_mode
@options.batch
@options.device
def main(**flags: Any) -> None:
    """Write ROW-COL.png for each pair of seeds, and grid.png with the unmixed pictures along its edges.

    \b
    python style_mixing.py --network=ffhq256 --rows=1-4 --cols=10-14 --styles=0-3 --outdir=out
    """
    from frugan.inference.mixing import mix_styles

    mix_styles(**flags)


if __name__ == "__main__":
    main()
