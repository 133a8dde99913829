"""Runs that differ only in their seed, named by what sets them apart from the other groups."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dnnlib import UserError
from dnnlib.addresses import without_secrets
from dnnlib.program import spelling
from training.report.runs import Run
from training.settings.flags import spelled

MOST_GROUPS = 30
#: Besides the seed, where a run lies and what it was run on.
UNCOMPARED = {"seed", "random_seed", "run_dir", "outdir", "device", "workers", "keep"}


@dataclass(frozen=True)
class Group:
    name: str
    runs: list[Run]

    @property
    def label(self) -> str:
        return self.name + (f" ({len(self.runs)} seeds)" if len(self.runs) > 1 else "")


def group_runs(runs: Sequence[Run]) -> list[Group]:
    members: dict[tuple[str, int], list[Run]] = {}
    repeats = Counter[tuple[str, str]]()
    for run in runs:
        settings = json.dumps(_settings(run), sort_keys=True)
        # Two runs with one seed differ in something that no flag shows, such as the code.
        repeats[twin := (settings, str(run.options.get("random_seed")))] += 1
        members.setdefault((settings, repeats[twin]), []).append(run)
    if len(members) > MOST_GROUPS:
        raise UserError(
            f"those runs make {len(members)} groups, and a report can compare {MOST_GROUPS}; name fewer"
        )
    flags = [shown_flags(first) for first, *_ in members.values()]
    differing = {name for each in flags for name in each if len({other.get(name) for other in flags}) > 1}
    names = [" ".join(each[name] for name in each if name in differing - {"seed"}) for each in flags]
    return [
        Group(name if name and names.count(name) == 1 else _plain_name(name, names, group), group)
        for name, group in zip(names, members.values(), strict=True)
    ]


def shown_flags(run: Run) -> dict[str, str]:
    """Each as it was typed, by its name."""
    flags = run.options.get("flags", {})
    return {name: f"{spelling(name)}={last_part(spelled(value))}" for name, value in flags.items()}


def last_part(value: str) -> str:
    """People share a report, so it gives only the name of a file, a folder or a download."""
    return re.split(r"[/\\]", without_secrets(value).rstrip("/\\"))[-1]


def _plain_name(name: str, names: Sequence[str], runs: Sequence[Run]) -> str:
    """Where no flag of its own tells a group apart."""
    if len(runs) > 1 and names.count(name) == 1:
        return "The other flags only" if len(names) > 1 else "All runs"
    return runs[0].name


def _settings(run: Run) -> Any:
    def compared(record: Any) -> Any:
        if not isinstance(record, dict):
            return record
        return {name: compared(value) for name, value in record.items() if name not in UNCOMPARED}

    # NVIDIA's runs record no flags.
    return compared(run.options.get("flags") or run.options), run.options.get("own_sources")
