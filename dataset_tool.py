"""Convert images to the dataset format of NVIDIA's StyleGAN2-ADA."""

import click

from dnnlib.cli import Command
from dnnlib.flags import LARGEST, PROCESSES, Resolution, ValueRange
from dnnlib.sizes import Size

POSITIVE = click.IntRange(1, LARGEST)


@click.command(cls=Command)
@click.option("--source", required=True, metavar="PATH", help="Images to read.")
@click.option("--dest", required=True, metavar="PATH", help="A name that ends in .zip, or an empty folder.")
@click.option("--max-images", type=POSITIVE, metavar="N", help="Read only the first N images.")
@click.option(
    "--transform",
    type=click.Choice(["center-crop", "center-crop-wide"]),
    help="Crop before resizing. Without it, images are stretched to the size.",
)
@click.option("--resolution", type=Resolution(), help="Output size, as in 256 or 384x256.")
@click.option("--width", type=POSITIVE, metavar="N", help="Output width.  [default: that of the source]")
@click.option("--height", type=POSITIVE, metavar="N", help="Output height.  [default: that of the source]")
@click.option(
    "--resize-filter",
    type=click.Choice(["box", "lanczos"]),
    default="lanczos",
    show_default=True,
    help="Published FFHQ-256 scores used box.",
)
@click.option(
    "--range",
    "value_range",
    type=ValueRange(),
    help="Black and white in images of more than 8 bits.  [default: from the set's values]",
)
@click.option("--workers", type=PROCESSES, metavar="N", help="Threads.  [default: one a core, up to 16]")
def main(
    source: str,
    dest: str,
    max_images: int | None,
    transform: str | None,
    resolution: int | str | None,
    width: int | None,
    height: int | None,
    resize_filter: str,
    value_range: list[float] | None,
    workers: int | None,
) -> None:
    """Convert images to a set of equal, uncompressed PNGs, with their labels.

    train.py reads a folder or zip of photos as it is. Convert a set to follow a published recipe, to make a
    large one quick to read, or when it comes in one of the last three forms:

    \b
      --source=photos/ or photos.zip
      --source=cat_lmdb/                    LSUN
      --source=cifar-10-python.tar.gz       CIFAR-10
      --source=train-images-idx3-ubyte.gz   MNIST, with its labels file beside it

    \b
    Example:
      python dataset_tool.py --source=cats --dest=cats.zip --transform=center-crop --resolution=256
    """
    from training.data.convert import Recipe, convert_dataset

    if resolution is not None:
        if width or height:
            raise click.UsageError("give either --resolution, or --width and --height")
        width, height = Size.of(resolution)
    recipe = Recipe(transform, width, height, resize_filter)
    convert_dataset(source, dest, recipe, max_images, workers, value_range)


if __name__ == "__main__":
    main()
