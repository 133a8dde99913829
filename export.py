"""Export a model for other programs."""

from typing import Any

import click

from dnnlib.cli import Command
from dnnlib.flags import UserPath
from frugan.inference import options


@click.command(cls=Command)
@options.network
@click.option("--out", required=True, type=UserPath(dir_okay=False), help="File to write.")
@click.option(
    "--format",
    "file_format",
    type=click.Choice(["pkl", "pt", "onnx"]),
    help="StyleGAN2 for NVIDIA's code (pkl) or rosinality's (pt), or any generator (onnx).  "
    "[default: the suffix of --out]",
)
@options.truncation
@options.noise_mode
def main(**flags: Any) -> None:
    """Export a model, and check that the file gives the same pictures.

    An ONNX file has --trunc and --noise-mode built in.

    \b
    python export.py --network=runs/00000-photos --out=model.pkl
    python export.py --network=runs/00000-photos --out=model.onnx --trunc=0.7
    """
    from frugan.inference.exporting import export

    export(**flags)


if __name__ == "__main__":
    main()
