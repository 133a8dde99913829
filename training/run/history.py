"""Read what a run has logged. No torch here, and NVIDIA's run folders read alike."""

import json
import math
import re
import statistics
from pathlib import Path
from typing import Any

from dnnlib import UserError
from training.run.run_files import BEST_FILE, STATUS_FILE

STATS = "stats.jsonl"
UNRANKED = ("memorization", "ppl")  # An untrained or a collapsed generator is best by these.

#: The statistics that Frugan's log and report have a place for. Any other is shown under its own name.
USUAL = re.compile(
    r"(Timing|Resources|Metrics)/.*|Loss/((scores|signs)/(real|fake|holdout|gap)|(r1|pl)_penalty)"
    r"|Loss/[GD]/(loss|reg|contrastive\w*|anchor|patches|repulsion|labels)"
    r"|Progress/(tick|kimg|augment|overfit_p|eta|(dani|diffusion)_T|(mean_)?reject_N|nonfinite_steps)"
)

Tick = dict[str, float]  # The mean of each statistic.
Line = dict[str, Any]


def is_extra(statistic: str) -> bool:
    return not USUAL.fullmatch(statistic)


def ticks(run_dir: Path) -> list[Tick]:
    return [
        {name: value["mean"] for name, value in line.items() if isinstance(value, dict) and "mean" in value}
        for line in _json_lines(run_dir / STATS)
    ]


def metric_lines(folder: Path) -> dict[str, list[Line]]:
    """The results in each `metric-NAME.jsonl`, oldest first."""
    found = {path.stem.removeprefix("metric-"): _json_lines(path) for path in folder.glob("metric-*.jsonl")}
    return {name: lines for name, lines in sorted(found.items()) if lines}


def status(run_dir: Path) -> dict[str, Any]:
    """How far the run was at its last refresh, and what its samples showed."""
    return read_json(run_dir / STATUS_FILE) if (run_dir / STATUS_FILE).exists() else {}


def best(run_dir: Path) -> dict[str, Any] | None:
    """The best `snapshot` by its `metric` and `value`, of those up to `scored_up_to`."""
    if not (path := run_dir / BEST_FILE).exists():
        return None
    record = read_json(path)
    try:
        record |= {
            "value": float(record["value"]),
            **{key: str(record[key]) for key in ("snapshot", "metric")},
        }
        if record["metric"].startswith(UNRANKED):  # The first release ranked by any metric.
            return None
        return record | {"scored_up_to": str(record.get("scored_up_to") or _last_rival(run_dir, record))}
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({error!r}); delete it, or name a snapshot file") from error


def _last_rival(run_dir: Path, best: Line) -> str:
    """The first release did not record the last snapshot that lost to the best, but its scores show it."""
    lines = metric_lines(run_dir).get(best["metric"], [])
    own = next((line for line in lines if line["snapshot_pkl"] == best["snapshot"]), {})
    rivals = [
        line["snapshot_pkl"]
        for line in lines
        if all(line.get(key) == own.get(key) for key in ("detector", "num_gen", "reference_hash", "seed"))
        and line["results"].get(best["metric"], best["value"]) >= best["value"]
    ]
    return max(filter(None, rivals), default=best["snapshot"])


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"cannot read {path}: {error}") from error


def summary(run_dir: Path) -> dict[str, float]:
    """A run's length, speed, and its p, N and further statistics averaged over the images shown."""
    if not (log := ticks(run_dir)):
        raise UserError(f"{run_dir} has not trained yet")
    ends = [tick["Progress/kimg"] for tick in log]
    lengths = [end - start for start, end in zip([0, *ends], ends, strict=False)]
    speed = statistics.median(tick["Timing/sec_per_kimg"] for tick in log[1:] or log)  # Tick 0 is one step.
    extras = {
        name: statistics.fmean([tick.get(name, 0) for tick in log], lengths)
        for name in filter(is_extra, log[-1])
    }
    if gaps := [
        tick["Loss/scores/gap"] for tick in log[-math.ceil(len(log) / 4) :] if "Loss/scores/gap" in tick
    ]:
        extras["holdout_gap"] = statistics.fmean(gaps)  # Over the last quarter.
    return extras | {
        "kimg": ends[-1],
        "sec_per_kimg": speed,
        "training_minutes": sum(tick["Timing/sec_per_tick"] for tick in log) / 60,
        "mean_p": statistics.fmean([tick["Progress/overfit_p"] for tick in log], lengths),
        "mean_N": statistics.fmean([tick.get("Progress/mean_reject_N", 0) for tick in log], lengths),
    }


def _json_lines(path: Path) -> list[Line]:
    """A run may be writing, so a last line that is cut short is left out."""
    try:
        rows = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    lines = []
    for number, row in enumerate(rows, 1):
        try:
            lines += [dict(json.loads(row))] if row.strip() else []
        except (ValueError, TypeError) as error:
            if row.endswith(b"\n"):
                raise UserError(f"line {number} of {path} is not a JSON object: {error}") from error
    return lines
