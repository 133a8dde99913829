"""Time whole training iterations: `python -m benchmarks.step CASE...`."""

import gc
import json
import sys
import time
from typing import Any

import click
import psutil
import torch

from benchmarks import arithmetic
from benchmarks.synthetic import build_trainer, config_for, random_batch
from dnnlib.cli import Command
from torch_utils.ops import kernels
from training.step.acceleration import accelerate, tune_backend

_HALF_ADA = {"aug": ["fixed"], "p": 0.5}
_SMALL = {"resolution": 64, "batch": 8, "cbase": 4096, "cmax": 128}
CASES: dict[str, dict[str, Any]] = {
    "stylegan2-64": _SMALL | _HALF_ADA,
    "stylegan2-128": {"resolution": 128, "batch": 4, "cbase": 8192, "cmax": 192} | _HALF_ADA,
    "stylegan2-256": {"resolution": 256, "batch": 4} | _HALF_ADA,
    "stylegan2-256-b32": {"resolution": 256, "batch": 32} | _HALF_ADA,
    "low-shot-qaddrs": {
        "cfg": "low_shot",
        "resolution": 256,
        "batch": 4,
        "aug": ["diffaug", "ada"],
        "reject": "qaddrs",
    },
    "insgen-64": _SMALL | _HALF_ADA | {"cfg": "insgen"},
    "insgen-256": {"cfg": "insgen", "resolution": 256, "batch": 32} | _HALF_ADA,
    "projected-dani": {"cfg": "fastgan", "resolution": 256, "batch": 4, "aug": ["dani"]},
    "quick-64": {"cfg": "quick", "resolution": 64, "without": ["warmup"]},
    "quick-256": {"cfg": "quick", "resolution": 256, "without": ["warmup"]},
    "projected-dani-b64": {"cfg": "fastgan", "resolution": 256, "batch": 64, "aug": ["dani"]},
}


def time_case(name: str, device: str, seconds: float, triton: bool, **flags: Any) -> dict[str, Any]:
    """Whole cycles, so that each lazy regulariser runs as often as it does in training."""
    config = config_for(**CASES[name], **flags, kimg=1)  # So short a run gets only CUDA graphs by itself.
    tune_backend(config)
    kernels.allowed &= triton
    if device == "cuda":
        torch.cuda.empty_cache()
    trainer, notes = build_trainer(config, device), list[str]()
    batch, cycle = random_batch(trainer), max(phase.interval for phase in trainer.phases)

    def clock() -> float:
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    start = clock()
    trainer.begin(*batch)
    accelerate(trainer, notes.append)
    trainer.step(*batch)
    marks = [clock()]
    while marks[-1] - marks[0] < seconds:
        for _ in range(cycle):
            trainer.step(*batch)
        marks.append(clock())
    sec_per_image = (marks[-1] - marks[0]) / ((len(marks) - 1) * cycle * config.experiment.batch_size)
    held = torch.cuda.memory_reserved() if device == "cuda" else psutil.Process().memory_info().rss
    flops = arithmetic.flops_per_image(config)
    rate = arithmetic.convolution_rate(device, trainer.precision)
    return {
        "case": name,
        "precision": trainer.precision,
        "compile": config.execution.compile,
        "sec_per_kimg": round(1000 * sec_per_image, 3),
        "start_sec": round(marks[0] - start, 1),
        "held_gb": round(held / 2**30, 2),
        "gflop_per_image": round(flops / 1e9, 1),
        "conv_gflop_per_sec": round(rate / 1e9),
        "conv_share": round(flops / sec_per_image / rate, 2),
        "phase_ms": {phase.name: round(phase.last_milliseconds() or 0, 1) for phase in trainer.phases},
        "fallbacks": [note for note in notes if not note.startswith("Compiling")] + kernels.failures,
    }


@click.command(cls=Command)
@click.argument("cases", nargs=-1, required=True, type=click.Choice(list(CASES)))
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True)
@click.option("--compile", type=click.Choice(["on", "auto", "off"]), default="on", show_default=True)
@click.option("--precision", type=click.Choice(["auto", "fp32", "bf16", "fp16"]), default="auto")
@click.option("--allow-tf32", type=bool, help="[default: follows the preset]")
@click.option("--triton/--no-triton", default=True, help="Use our own GPU kernels, or compiled PyTorch.")
@click.option("--seconds", type=click.FloatRange(0, min_open=True), default=20, help="Time at least so long.")
def main(cases: tuple[str, ...], device: str, seconds: float, triton: bool, **flags: Any) -> None:
    """Print one JSON line for each case. Memory is what the steady state holds.

    On a CPU it is the process's, so give one case to measure it.
    """
    for name in cases:
        print(json.dumps(time_case(name, device, seconds, triton, **flags)))
        sys.stdout.flush()
        gc.collect()  # A trainer holds itself, and the next case needs its memory.


if __name__ == "__main__":
    main()
