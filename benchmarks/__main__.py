"""Time each feature through its command: `python -m benchmarks`."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from benchmarks.features import FEATURES, ROOT, Workshop
from dnnlib import UserError
from dnnlib.cli import Command

HELP = "help"
GROWTH = 10
COLUMNS = ("Feature", "Small input", "Seconds", "Ten times as large", "ms for each more", "Peak GB")


def measure(command: list[str], folder: Path) -> tuple[float, float]:
    """Wall seconds and peak gigabytes of host memory."""
    start = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        assert process.stdout is not None
        output = process.stdout.read().decode(errors="replace")
        _, status, usage = os.wait4(process.pid, 0)  # Popen's own wait does not tell the memory.
    if status:
        raise UserError(f"{shlex.join(command)} failed:\n{output}")
    return time.perf_counter() - start, usage.ru_maxrss / 2**20


def rows(names: Sequence[str], shop: Workshop) -> Iterator[tuple[str, ...]]:
    for name in names:
        if name == HELP:
            scripts = [path.stem for path in ROOT.glob("*.py") if "__main__" in path.read_text("utf-8")]
            (seconds, peak), script = max(
                (measure(shop.command(f"{script} --help"), shop.folder), script) for script in scripts
            )
            yield name, f"{script}.py, the slowest", f"{seconds:.1f}", "", "", f"{peak:.2f}"
            continue
        feature, found = FEATURES[name], []
        if name == "metrics":  # The first call downloads the detector and caches the reference.
            shop.run(shop.command(feature.line(shop, feature.small, "first")))
        for amount in (feature.small, GROWTH * feature.small):
            found.append(measure(shop.command(feature.line(shop, amount, f"{name}{amount}")), shop.folder))
        (small, _), (large, peak) = found
        each = 1000 * (large - small) / ((GROWTH - 1) * feature.small)
        yield (
            name,
            f"{feature.small} {feature.unit}",
            f"{small:.1f}",
            f"{large:.1f}",
            f"{each:.1f}",
            f"{peak:.2f}",
        )


@click.command(cls=Command)
@click.argument("names", nargs=-1, type=click.Choice([HELP, *FEATURES]))
@click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", show_default=True)
def main(names: tuple[str, ...], device: str) -> None:
    """Time whole commands on a small input and on one ten times as large, and print a Markdown table.

    With no names it times everything. `python -m benchmarks.step` times the compiled step at full size.
    """
    with tempfile.TemporaryDirectory() as scratch:
        shop = Workshop(Path(scratch), device, lambda command: measure(command, Path(scratch)))
        print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
        for row in rows(names or [HELP, *FEATURES], shop):
            print(f"| {' | '.join(row)} |")
            sys.stdout.flush()


if __name__ == "__main__":
    main()
