"""Everything that needs a GPU, in parts, the most important first. It needs no network."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import click

from benchmarks.features import ROOT
from dnnlib import UserError, atomic_path
from dnnlib.cli import Command
from dnnlib.flags import UserPath

PART_SECONDS = 520


def _tests(selection: str, *arguments: str) -> list[str]:
    return [
        "pytest",
        "-q",
        "-rA",
        "--show-capture=no",
        "--tb=short",
        "-m",
        "gpu",
        "-k",
        selection,
        *arguments,
    ]


def _timing(*arguments: str) -> list[str]:
    return ["benchmarks.step", "--device=cuda", *arguments]


PARTS = {
    "families": _tests("as_users_get_it", "-n", "4"),
    "kernels": _tests("test_kernels"),
    "step": _tests("not (test_kernels or as_users_get_it or two_gpus)", "-n", "4"),
    "two-gpus": _tests("two_gpus"),
    "low-shot": _timing("low-shot-qaddrs"),
    "stylegan2": _timing("stylegan2-256-b32"),
    "projected": _timing("projected-dani-b64"),
    "insgen": _timing("insgen-256"),
    "quick": _timing("quick-256"),
    "stylegan2-no-triton": _timing("--no-triton", "stylegan2-256-b32"),
    "graphs-only": _timing(
        "--compile=auto", "low-shot-qaddrs", "stylegan2-256-b32", "insgen-256", "projected-dani-b64"
    ),
}


def run_part(name: str) -> dict[str, Any]:
    """In a process of its own, so that a crash or a hang costs only this part."""
    start = time.monotonic()
    command = [sys.executable, "-m", *PARTS[name]]
    try:
        done = subprocess.run(
            command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=PART_SECONDS
        )
        outcome, printed = "failed" if done.returncode else "passed", done.stdout
    except subprocess.TimeoutExpired as error:
        outcome, printed = "timed out", error.stdout or b""
    output = printed.decode(errors="replace")
    print(output)
    if outcome == "passed" and " skipped" in output and " passed" not in output:
        outcome = "skipped"
    timings = [json.loads(line) for line in output.splitlines() if line.startswith('{"case"')]
    if outcome == "passed" and any(timing["fallbacks"] for timing in timings):
        outcome = "fell back"
    return {
        "outcome": outcome,
        "seconds": round(time.monotonic() - start),
        "timings": timings,
        "output": output,
    }


def table(parts: dict[str, Any]) -> str:
    columns = ("case", "precision", "compile", "sec_per_kimg", "conv_share", "start_sec", "held_gb")
    rows = [("part", "outcome", *columns), ("---",) * (2 + len(columns))]
    for name, part in parts.items():
        for timing in part["timings"] or [{}]:
            rows.append((name, part["outcome"], *(str(timing.get(column, "")) for column in columns)))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


@click.command(cls=Command)
@click.option("--part", "names", type=click.Choice(list(PARTS)), multiple=True, help="[default: all]")
@click.option("--out", type=UserPath(), default="gpu_check.json", show_default=True)
def main(names: tuple[str, ...], out: Path) -> None:
    """Run the GPU tests and then the timings. Each part ends within 9 minutes, and is added to --out."""
    import torch

    if not torch.cuda.is_available():
        raise UserError("PyTorch finds no GPU")
    report = json.loads(out.read_bytes()) if out.exists() else {"parts": {}}
    report.update(gpu=torch.cuda.get_device_name(), torch=torch.__version__)
    for name in names or PARTS:
        report["parts"][name] = run_part(name)
        with atomic_path(out) as partial:
            partial.write_text(json.dumps(report, indent=2))
    print(table(report["parts"]))
    if failed := [
        name for name in names or PARTS if report["parts"][name]["outcome"] not in ("passed", "skipped")
    ]:
        raise UserError(f"these parts did not pass: {', '.join(failed)}")


if __name__ == "__main__":
    main()
