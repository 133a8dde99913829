"""Result lines, in the shape of NVIDIA's `metric-NAME.jsonl`."""

import json
import os
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dnnlib import UserError
from dnnlib.console import format_time
from dnnlib.outputs import SNAPSHOT_PREFIX
from frugan_core.ranks import world_size

Scores = dict[str, float]
Line = dict[str, Any]


def result_line(
    name: str, repeats: Sequence[Scores], seconds: float, snapshot: str | None, protocol: Mapping[str, Any]
) -> Line:
    values = {key: [scores[key] for scores in repeats] for key in repeats[0]}
    line: Line = {"results": {key: statistics.fmean(each) for key, each in values.items()}}
    if len(repeats) > 1:
        line.update(results_std={key: statistics.stdev(each) for key, each in values.items()})
        line.update(results_each=values)
    return line | {
        "metric": name,
        "total_time": seconds,
        "total_time_str": format_time(seconds),
        "num_gpus": world_size(),
        "snapshot_pkl": snapshot,
        "timestamp": time.time(),
        **protocol,
    }


def snapshot_name(snapshot: str | Path | None, run_dir: Path | None) -> str | None:
    """Relative to the run's folder if it lies there, so that the folder can be moved."""
    if snapshot is None:
        return None
    in_run = run_dir is not None and Path(snapshot).parent.resolve() == run_dir.resolve()
    return Path(snapshot).name if in_run else str(snapshot)


def picture_name(source: str | Path) -> str:
    """The file of closest pairs for a snapshot or a set of images."""
    name = Path(source).name.removesuffix(".safetensors").removesuffix(".pkl").removesuffix(".zip")
    return f"memorization-{name.removeprefix(SNAPSHOT_PREFIX)}.png"


def append_lines(run_dir: Path, lines: Sequence[Line]) -> None:
    for line in lines:
        _append(run_dir / f"metric-{line['metric']}.jsonl", f"{json.dumps(line)}\n".encode())


def _append(path: Path, text: bytes) -> None:
    """Adds the whole text or nothing: half a line would spoil the next one too."""
    try:
        with path.open("ab", buffering=0) as file:
            if (written := file.write(text)) < len(text):
                os.ftruncate(file.fileno(), file.tell() - written)
                raise UserError(f"cannot write {path}: the disk is full")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error
