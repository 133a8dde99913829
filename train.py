"""Train a GAN from few images."""

from typing import Any

import click

from training.settings.flags import TrainCommand


@click.command(cls=TrainCommand)
def main(**flags: Any) -> None:
    """Train a GAN from few images, with DANI and QADDRS if asked.

    \b
    The built-in demo:
      python train.py --aug=dani --reject=qaddrs
    \b
    Five minutes on a folder of photos, in a run that the same command continues after any interruption:
      python train.py --data=photos --mirror=1 --cfg=quick --run-dir=runs/photos
    """
    from training.command import carry_out

    carry_out(flags)


if __name__ == "__main__":
    main()
