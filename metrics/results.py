"""Result lines, in the shape of NVIDIA's `metric-NAME.jsonl`."""

import json
import os
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dnnlib import UserError
from dnnlib.util import format_time
from torch_utils import distributed

Scores = dict[str, float]


def result_line(
    name: str, repeats: Sequence[Scores], seconds: float, snapshot: str | None, protocol: Mapping[str, Any]
) -> dict[str, Any]:
    values = {key: [scores[key] for scores in repeats] for key in repeats[0]}
    line: dict[str, Any] = {"results": {key: statistics.fmean(each) for key, each in values.items()}}
    if len(repeats) > 1:
        line.update(results_std={key: statistics.stdev(each) for key, each in values.items()})
        line.update(results_each=values)
    return line | {
        "metric": name,
        "total_time": seconds,
        "total_time_str": format_time(seconds),
        "num_gpus": distributed.world_size(),
        "snapshot_pkl": snapshot,
        "timestamp": time.time(),
        **protocol,
    }


def append_line(run_dir: Path, line: Mapping[str, Any]) -> None:
    """Adds the whole line or nothing, also while another process appends to the file."""
    path = run_dir / f"metric-{line['metric']}.jsonl"
    text = f"{json.dumps(line)}\n".encode()
    try:
        with path.open("ab", buffering=0) as file:
            if (written := file.write(text)) < len(text):
                os.ftruncate(file.fileno(), file.tell() - written)
                raise UserError(f"cannot write {path}: the disk is full")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error
