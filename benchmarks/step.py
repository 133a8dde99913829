"""Time whole training iterations: `python -m benchmarks.step CASE...`."""

import json
import resource
import sys
import time
from typing import Any

import click
import torch

from benchmarks.synthetic import build_trainer, config_for, random_batch
from dnnlib.cli import Command
from training.acceleration import accelerate, tune_backend
from training.loss.stylegan2 import D_REG_INTERVAL

_HALF_ADA = {"aug": ["fixed"], "p": 0.5}
_SMALL = {"resolution": 64, "batch": 8, "cbase": 4096, "cmax": 128}
CASES: dict[str, dict[str, Any]] = {
    "stylegan2-64": _SMALL | _HALF_ADA,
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
    "projected-dani-b64": {"cfg": "fastgan", "resolution": 256, "batch": 64, "aug": ["dani"]},
}


def time_case(name: str, device: str, cycles: int, **flags: Any) -> dict[str, Any]:
    """A cycle is 16 iterations, which holds each lazy regulariser its usual number of times."""
    config = config_for(**CASES[name], **flags)
    tune_backend(config.execution, torch.device(device))
    trainer, notes = build_trainer(config, device), list[str]()
    batch = random_batch(trainer)

    def clock() -> float:
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    start = clock()
    trainer.begin(*batch)
    accelerate(trainer, notes.append)
    trainer.step(*batch)
    marks = [clock()]
    for _ in range(cycles):
        for _ in range(D_REG_INTERVAL):
            trainer.step(*batch)
        marks.append(clock())
    kimg_per_cycle = D_REG_INTERVAL * config.experiment.batch_size / 1000
    host_peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "case": name,
        "precision": trainer.precision,
        "compile": config.execution.compile,
        "sec_per_kimg": round((marks[-1] - marks[0]) / cycles / kimg_per_cycle, 2),
        "start_sec": round(marks[0] - start, 1),
        "peak_gb": round((torch.cuda.max_memory_reserved() if device == "cuda" else host_peak) / 2**30, 2),
        "phase_ms": {phase.name: round(phase.last_milliseconds() or 0, 1) for phase in trainer.phases},
        "fallbacks": [note for note in notes if not note.startswith("Compiling")],
    }


@click.command(cls=Command)
@click.argument("cases", nargs=-1, required=True, type=click.Choice(list(CASES)))
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True)
@click.option("--compile", type=click.Choice(["on", "off"]), default="on", show_default=True)
@click.option("--precision", type=click.Choice(["auto", "fp32", "bf16", "fp16"]), default="auto")
@click.option("--cycles", type=click.IntRange(1), default=3, show_default=True, help="Of 16 iterations")
def main(cases: tuple[str, ...], device: str, cycles: int, **flags: Any) -> None:
    """Print one JSON line for each case. Peak memory is the process's, so give one case to measure it."""
    for name in cases:
        print(json.dumps(time_case(name, device, cycles, **flags)))
        sys.stdout.flush()


if __name__ == "__main__":
    main()
