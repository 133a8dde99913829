"""The command line of `train.py`. A flag that is not given is None, so the preset decides."""

from typing import Any

import click

from dnnlib.cli import Command
from dnnlib.flags import (
    BELOW_ONE,
    COUNT,
    POSITIVE,
    PROCESSES,
    SAMPLES,
    SHARE,
    CommaList,
    Number,
    Resolution,
    ValueRange,
    option,
)
from training import families
from training.augment.catalogue import AUGPIPES, PIPES
from training.settings.own_names import NameList

PATH_FLAGS = ("data", "metrics_data", "features_weights")
REJECTIONS = {"qaddrs": "qaddrs.loss.QADDRSLoss"}

#: Where the run lives, and what this call does.
PLACE = [
    option("--outdir", str, "Start a numbered run folder in here [default: training-runs]", "DIR"),
    option("--run-dir", str, "Start a run in this very folder, or continue the one there", "DIR"),
    click.Option(["-n", "--dry-run"], is_flag=True, help="Print the resolved options and stop"),
    click.Option(["--prefetch"], is_flag=True, help="Download every weight that the run needs and stop"),
]

_EXPERIMENT = [
    option(
        "--data", str, "Folder, zip or address of images, or a video [default: the built-in demo]", "PATH"
    ),
    option(
        "--resolution",
        Resolution(),
        "Crop and resize to this, as in 256 or 384x256 [default: suits the data]",
    ),
    option(
        "--range", ValueRange(), "Black and white in images of more than 8 bits [default: from their values]"
    ),
    option("--cond", bool, "Condition on the labels [default: 0]"),
    option("--subset", COUNT, "Train on this many of the images [default: all]"),
    option(
        "--holdout", click.IntRange(2, 10_000), "Keep this many images out of training, to score against", "N"
    ),
    option("--mirror", bool, "Add a mirrored copy of each image [default: 0]"),
    option("--seed", click.IntRange(0, 2**32 - 1), "Random seed [default: 0]", "N"),
    option("--batch", SAMPLES, "Total batch, over all devices", "N"),
    option("--cbase", COUNT, "Width: StyleGAN2 has cbase / resolution channels; 32768 is full width"),
    option("--cmax", COUNT, "Most channels in any layer"),
    option("--glr", POSITIVE, "G's learning rate"),
    option("--dlr", POSITIVE, "D's learning rate"),
    option("--ema-kimg", POSITIVE, "Half-life of the averaged generator"),
    option("--fp32", bool, "No low precision and no clamping [default: 0]"),
    option(
        "--resume", str, "A run folder to continue; or a model file, URL or short name to fine-tune", "FROM"
    ),
    option(
        "--aug",
        NameList(),
        f"One or more of noaug, {', '.join(PIPES)}, or MODULE:CLASS [default: the preset's]",
    ),
    option("--loss", NameList(), "Your own changes to the loss, each as MODULE:CLASS"),
    option("--p", SHARE, "ADA's probability, with --aug=fixed"),
    option("--augpipe", tuple(AUGPIPES), "ADA's transforms [default: bgc]"),
    option("--DiffAugment", CommaList(), "DiffAugment's policy [default: color,translation,cutout]"),
    option("--target", SHARE, "The mean sign of real logits that the controller aims at"),
    option("--ada-kimg", POSITIVE, "The kimg in which p can go from 0 to 1; lower it for short runs"),
    option("--gauss-sd", POSITIVE, "σ of gauss"),
    option("--noise-sd", POSITIVE, "σ of DANI or diffusion"),
    option("--beta-end", Number(0, 1, min_open=True, max_open=True), "β_T of DANI or diffusion", "X"),
    option("--ts-dist", ("priority", "uniform"), "Distribution of t in DANI or diffusion"),
    option("--dani-p", SHARE, "Ablation: a fixed p in DANI's gate and multiplier"),
    option("--dani-t", COUNT, "Ablation: a fixed T in DANI"),
    option("--reject", ("none", *REJECTIONS), "Reject samples from D's loss [default: none]"),
    option("--reject-lambda", BELOW_ONE, "The largest share of the batch to reject [default: 0.25]"),
    option("--reject-fixed", bool, "Ablation: always reject that share [default: 0]"),
    option("--reject-order", ("score", "arbitrary"), "Ablation: which samples to reject [default: score]"),
]

#: These may differ each time a run continues.
EXECUTION = [
    option("--kimg", POSITIVE, "Length, in thousands of real images shown"),
    option("--minutes", POSITIVE, "Length as a time, from which the run works out its kimg"),
    option("--tick", POSITIVE, "kimg between log lines [default: 4]"),
    option("--snap", COUNT, "Ticks between snapshots [default: 50]"),
    option("--keep", COUNT, "Snapshots to keep; the best and the last always stay [default: all]"),
    option(
        "--metrics", CommaList(), "Metrics at each snapshot, or none [default: fid50k_full; none for quick]"
    ),
    option("--metrics-data", str, "Reference images for the metrics [default: all of --data]", "PATH"),
    option("--num-gen", SAMPLES, "Samples that the metrics generate [default: each metric's own]", "N"),
    option("--dinov2", ("small", "large"), "DINOv2 size for the metrics that use it [default: large]"),
    option("--device", ("auto", "cpu", "cuda"), "[default: auto, a GPU if there is one]"),
    option("--gpus", PROCESSES, "Processes on this machine, one per GPU [default: 1]", "N"),
    option("--batch-gpu", COUNT, "Samples per pass on each device; gradients accumulate"),
    option(
        "--reject-group", COUNT, "Samples that QADDRS ranks together [default: one pass of all processes]"
    ),
    option("--precision", ("auto", "fp32", "bf16", "fp16"), "[default: auto, which follows the preset]"),
    option("--compile", ("auto", "on", "off"), "[default: auto, when the run is long enough to repay it]"),
    option("--workers", PROCESSES, "Decoders for a set too large for memory [default: 3]", "N"),
    option("--nobench", bool, "Do not let cuDNN time its kernels [default: 0]"),
    option("--allow-tf32", bool, "Use TF32 in float32 layers on a GPU [default: follows the preset]"),
    option("--nhwc", bool, "A hint that changes nothing: channels-last is always on"),
]


def experiment_options() -> list[click.Option]:
    """These define the experiment, and a continued run must not change them."""
    own = {each.name: each for family in families.FAMILIES.values() for each in family.flags}
    return [
        option(
            "--cfg",
            tuple(families.by_preset()),
            "Preset [default: auto; quick on a CPU, if no flag says which model or how long]",
        ),
        *_EXPERIMENT,
        *own.values(),
    ]


def spelled(value: Any) -> str:
    """A flag's stored value, as a user would type it."""
    if value is None:
        return "not given"
    if isinstance(value, list):
        return ",".join(map(spelled, value)) or "none"
    return str(value) if isinstance(value, str) else f"{value:.12g}"


class TrainCommand(Command):
    """Its flags are gathered when it is called, since each family brings its own."""

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        if "train_options" not in ctx.meta:
            ctx.meta["train_options"] = [*PLACE, *experiment_options(), *EXECUTION]
        return [*ctx.meta["train_options"], *super().get_params(ctx)]
