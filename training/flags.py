"""The command line of `train.py`. A flag that is not given is None, so the preset decides."""

from collections.abc import Callable
from typing import Any

import click

from dnnlib.cli import LARGEST, PROCESSES, SAMPLES, CommaList, Number, ValueRange
from training import presets

COUNT, WHOLE = click.IntRange(1, LARGEST), click.IntRange(0, LARGEST)
POSITIVE, NON_NEGATIVE, SHARE = Number(1 / LARGEST, LARGEST), Number(0, LARGEST), Number(0, 1)
BELOW_ONE = Number(0, 1, max_open=True)
METAVARS = {bool: "BOOL", COUNT: "N", WHOLE: "N"} | dict.fromkeys(
    (POSITIVE, NON_NEGATIVE, SHARE, BELOW_ONE), "X"
)


def _flag(name: str, kind: Any, text: str, metavar: str | None = None) -> click.Option:
    kind = click.Choice(kind) if isinstance(kind, tuple) else kind
    key = name.removeprefix("--").replace("-", "_").lower()
    return click.Option([name, key], type=kind, help=text, metavar=metavar or METAVARS.get(kind))


#: Where the run lives, and what this call does.
PLACE = [
    _flag("--outdir", str, "Start a numbered run folder in here [default: training-runs]", "DIR"),
    _flag("--run-dir", str, "Start a run in this very folder, or continue the one there", "DIR"),
    click.Option(["-n", "--dry-run"], is_flag=True, help="Print the resolved options and stop"),
    click.Option(["--prefetch"], is_flag=True, help="Download every weight that the run needs and stop"),
]

#: These define the experiment, and a continued run must not change them.
EXPERIMENT = [
    _flag("--data", str, "Folder or zip of images [default: the built-in demo]", "PATH"),
    _flag("--resolution", COUNT, "Crop and resize to this side [default: what the data supports]"),
    _flag(
        "--range", ValueRange(), "Black and white in images of more than 8 bits [default: from their values]"
    ),
    _flag("--cond", bool, "Condition on the labels [default: 0]"),
    _flag("--subset", COUNT, "Train on this many of the images [default: all]"),
    _flag("--mirror", bool, "Add a mirrored copy of each image [default: 0]"),
    _flag("--seed", click.IntRange(0, 2**32 - 1), "Random seed [default: 0]", "N"),
    _flag("--cfg", tuple(presets.PRESETS), "Preset [default: auto]"),
    _flag("--batch", SAMPLES, "Total batch, over all devices", "N"),
    _flag("--cbase", COUNT, "Width: StyleGAN2 has cbase / resolution channels; 32768 is full width"),
    _flag("--cmax", COUNT, "Most channels in any layer"),
    _flag("--glr", POSITIVE, "G's learning rate"),
    _flag("--dlr", POSITIVE, "D's learning rate"),
    _flag("--ema-kimg", POSITIVE, "Half-life of the averaged generator"),
    _flag("--gamma", NON_NEGATIVE, "Weight of the R1 penalty"),
    _flag("--fp32", bool, "No low precision and no clamping [default: 0]"),
    _flag(
        "--resume", str, "A run folder to continue; or a model file, URL or short name to fine-tune", "FROM"
    ),
    _flag("--freezed", WHOLE, "Freeze this many of D's first layers [default: 0]"),
    _flag("--aug", CommaList(), f"One or more of noaug, {', '.join(presets.PIPES)} [default: the preset's]"),
    _flag("--p", SHARE, "ADA's probability, with --aug=fixed"),
    _flag("--augpipe", tuple(presets.AUGPIPES), "ADA's transforms [default: bgc]"),
    _flag("--DiffAugment", CommaList(), "DiffAugment's policy [default: color,translation,cutout]"),
    _flag("--target", SHARE, "The mean sign of real logits that the controller aims at"),
    _flag("--ada-kimg", POSITIVE, "The kimg in which p can go from 0 to 1; lower it for short runs"),
    _flag("--noise-sd", POSITIVE, "σ of DANI or diffusion"),
    _flag("--beta-end", Number(0, 1, min_open=True, max_open=True), "β_T of DANI or diffusion", "X"),
    _flag("--ts-dist", ("priority", "uniform"), "Distribution of t in DANI or diffusion"),
    _flag("--d-pos", ("first", "last"), "Projected GAN: noise before channel mixing, or after scale mixing"),
    _flag("--dani-p", SHARE, "Ablation: a fixed p in DANI's gate and multiplier"),
    _flag("--dani-t", COUNT, "Ablation: a fixed T in DANI"),
    _flag("--reject", ("none", *presets.REJECTIONS), "Reject samples from D's loss [default: none]"),
    _flag("--reject-lambda", BELOW_ONE, "The largest share of the batch to reject [default: 0.25]"),
    _flag("--reject-fixed", bool, "Ablation: always reject that share [default: 0]"),
    _flag("--reject-order", ("score", "arbitrary"), "Ablation: which samples to reject [default: score]"),
    _flag("--features", str, f"Projected GAN: a timm model [default: {presets.FEATURES}]", "NAME"),
    _flag("--features-weights", str, "Projected GAN: a local weights file for that model", "FILE"),
    _flag("--features-res", COUNT, "Projected GAN: enlarge smaller images to this side [default: 224]"),
    _flag("--rqs", COUNT, "InsGen: entries in the real queue [default: 5% of the data]"),
    _flag("--fqs", COUNT, "InsGen: entries in the fake queue [default: 5% of the data]"),
]

#: These may differ each time a run continues.
EXECUTION = [
    _flag("--kimg", POSITIVE, "Length, in thousands of real images shown"),
    _flag("--tick", POSITIVE, "kimg between log lines [default: 4]"),
    _flag("--snap", COUNT, "Ticks between snapshots [default: 50]"),
    _flag("--keep", COUNT, "Snapshots to keep; the best and the last always stay [default: all]"),
    _flag("--metrics", CommaList(), "Metrics at each snapshot, or none [default: fid50k_full]"),
    _flag("--metrics-data", str, "Reference images for the metrics [default: all of --data]", "PATH"),
    _flag("--num-gen", SAMPLES, "Samples that the metrics generate [default: each metric's own]", "N"),
    _flag("--dinov2", ("small", "large"), "DINOv2 size for the metrics that use it [default: large]"),
    _flag("--device", ("auto", "cpu", "cuda"), "[default: auto, a GPU if there is one]"),
    _flag("--gpus", PROCESSES, "Processes on this machine, one per GPU [default: 1]", "N"),
    _flag("--batch-gpu", COUNT, "Samples per pass on each device; gradients accumulate"),
    _flag("--reject-group", COUNT, "Samples that QADDRS ranks together [default: one pass of all processes]"),
    _flag("--precision", ("auto", "fp32", "bf16", "fp16"), "[default: auto, the fastest supported]"),
    _flag("--compile", ("auto", "on", "off"), "[default: auto, when the run is long enough to repay it]"),
    _flag("--workers", PROCESSES, "Decoders for a set too large for memory [default: 3]", "N"),
    _flag("--nobench", bool, "Do not let cuDNN time its kernels [default: 0]"),
    _flag("--allow-tf32", bool, "Use TF32 in float32 layers on a GPU [default: 0]"),
    _flag("--nhwc", bool, "A hint that changes nothing: channels-last is always on"),
]

SPELLING = {option.name: option.opts[-1] for option in (*PLACE, *EXPERIMENT, *EXECUTION)}


def spelled(value: Any) -> str:
    """A flag's stored value, as a user would type it."""
    if value is None:
        return "not given"
    if isinstance(value, list):
        return ",".join(map(spelled, value)) or "none"
    return str(value) if isinstance(value, str) else f"{value:.12g}"


def train_options(command: Callable[..., None]) -> Callable[..., None]:
    command.__click_params__ = [*PLACE, *EXPERIMENT, *EXECUTION][::-1]  # type: ignore[attr-defined]
    return command
