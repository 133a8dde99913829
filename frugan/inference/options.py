"""Command-line options that several commands share. Nothing here imports torch."""

import re
from typing import Any

import click

from dnnlib.flags import SAMPLES, Number, UserPath

MAX_NUMBERS = 1_000_000
SEED_LIMIT = 2**32  # NumPy's.
NOISE_MODES = ("const", "random", "none")


class NumberList(click.ParamType):
    """`1,5,10-12` as a tuple of integers."""

    name = "list"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[int, ...]:
        numbers: list[int] = []
        for part in value.split(","):
            match = re.fullmatch(r"\s*([0-9]{1,20})(?:-([0-9]{1,20}))?\s*", part)
            if match is None:
                self.fail(f"{part!r} is not a number or a range, as in 1,5,10-12", param, ctx)
            first, last = int(match[1]), int(match[2] or match[1])
            if not first <= last < SEED_LIMIT:
                self.fail(f"{part!r} must run upwards and stay below {SEED_LIMIT}", param, ctx)
            if len(numbers) + last - first >= MAX_NUMBERS:
                self.fail(f"at most {MAX_NUMBERS:,} numbers fit in one call", param, ctx)
            numbers.extend(range(first, last + 1))
        return tuple(numbers)


NETWORK_HELP = "Snapshot, run folder, .pkl or .pt file, URL or short name such as ffhq256."
network = click.option("--network", required=True, help=NETWORK_HELP)
outdir = click.option(
    "--outdir",
    required=True,
    type=UserPath(file_okay=False),
    help="Folder for the results.",
)
truncation = click.option(
    "--trunc",
    "truncation_psi",
    default=1.0,
    type=Number(-1000, 1000),
    metavar="X",
    show_default=True,
    help="Truncation ψ: below 1, pictures are more typical and less varied.",
)
class_name = click.option(
    "--class",
    "class_name",
    metavar="CLASS",
    help="Class, by name or by index; or a label vector, as in 0.5,-1.",
)
noise_mode = click.option(
    "--noise-mode",
    type=click.Choice(NOISE_MODES),
    default="const",
    show_default=True,
    help="Per-pixel noise: the model's stored maps, new ones for each picture, or none.",
)
device = click.option(
    "--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", show_default=True
)
batch = click.option(
    "--batch", type=click.IntRange(1, 4096), help="Pictures computed at once.  [default: suits the model]"
)
drs_percentile = click.option(
    "--drs-percentile",
    type=Number(0, 100),
    help="Higher is stricter.  [default: 80]",
)
drs_burn_in = click.option("--drs-burn-in", type=SAMPLES, help="Samples scored beforehand.  [default: 12800]")
