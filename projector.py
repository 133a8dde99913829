"""Find the latent code of a picture."""

from typing import Any

import click

from dnnlib.cli import Command
from dnnlib.flags import UserPath
from frugan.inference import options


@click.command(cls=Command)
@options.network
@options.outdir
@click.option(
    "--target",
    required=True,
    type=UserPath(exists=True, dir_okay=False),
    help="The picture to match. It is centre-cropped and resized.",
)
@click.option("--num-steps", type=click.IntRange(2, 100_000), default=1000, show_default=True)
@click.option("--seed", type=click.IntRange(0, options.SEED_LIMIT - 1), default=303, show_default=True)
@click.option(
    "--save-video", type=bool, default=True, show_default=True, help="Write the search as proj.mp4."
)
@options.class_name
@options.device
def main(**flags: Any) -> None:
    """Search a model for a picture. Writes target.png, proj.png and projected_w.npz.

    \b
    python projector.py --network=ffhq256 --target=me.jpg --outdir=out
    python generate.py --network=ffhq256 --projected-w=out/projected_w.npz --outdir=out
    """
    from frugan.inference.projection import project_file

    project_file(**flags)


if __name__ == "__main__":
    main()
