"""The command line of `calc_metrics.py`. Nothing here imports torch."""

from collections.abc import Callable

import click

from dnnlib.flags import PROCESSES, SAMPLES, CommaList, UserPath, ValueRange
from frugan.inference import options
from metrics.registry import BATCH_SIZE, DINOV2_SIZES

OPTIONS = [
    click.option("--network", help=options.NETWORK_HELP),
    click.option("--generated", metavar="DIR|ZIP", help="Images to score, in place of a network."),
    click.option("--data", metavar="DIR|ZIP", help="The reference set.  [default: the whole training set]"),
    click.option(
        "--metrics", type=CommaList(), default="fid50k_full", show_default=True, help="As in a,b,c."
    ),
    click.option("--num-gen", type=SAMPLES, help="Samples to score.  [default: the metric's own]"),
    click.option(
        "--repeats", type=click.IntRange(1, 1000), default=1, help="Give mean and deviation over N seeds."
    ),
    click.option("--seed", type=click.IntRange(0, 2**31), default=0, show_default=True),
    click.option(
        "--dinov2",
        type=click.Choice(DINOV2_SIZES),
        help="The model behind memorization and the *_dinov2 metrics.  [default: large]",
    ),
    click.option(
        "--mirror",
        type=bool,
        help="Add mirror images to the reference of fid50k, kid50k and pr50k3.  [default: as in training]",
    ),
    click.option(
        "--resize", is_flag=True, help="Crop and resize --data to the generated size, as training does."
    ),
    click.option(
        "--range",
        "value_range",
        type=ValueRange(),
        help="Black and white in --data of more than 8 bits.  [default: as in training, or from the values]",
    ),
    click.option("--drs", is_flag=True, help="Score only samples that the discriminator accepts."),
    options.drs_percentile,
    options.drs_burn_in,
    click.option(
        "--outdir",
        type=UserPath(file_okay=False),
        help="Folder for metric-NAME.jsonl and the closest pairs.  [default: the snapshot's run]",
    ),
    click.option("--prefetch", is_flag=True, help="Only download the weights of --metrics, for use offline."),
    click.option("--gpus", type=PROCESSES, default=1, show_default=True, help="Processes to start."),
    options.device,
    click.option(
        "--batch",
        type=click.IntRange(1, 4096),
        default=BATCH_SIZE,
        show_default=True,
        help="Images that a detector sees at once.",
    ),
    click.option(
        "--verbose", type=bool, default=True, show_default=True, help="Progress, on standard error."
    ),
    click.option("-n", "--dry-run", is_flag=True, help="Check the flags and stop."),
]


def score_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(OPTIONS):
        command = option(command)
    return command
