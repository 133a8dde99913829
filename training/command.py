"""What `train.py` and `frugan.train` do. torch is imported late, so that a dry run is instant."""

import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dnnlib import UserError
from dnnlib.paths import set_torch_defaults
from training.data.parallel import default_threads
from training.families.family import Machine, Source
from training.settings import options, own_code
from training.settings.planning import Plan, make_plan


def carry_out(flags: dict[str, Any]) -> Path | None:
    """Returns the run folder, if there was a run."""
    dry_run, prefetch = flags.pop("dry_run"), flags.pop("prefetch")
    if dry_run and prefetch:
        raise UserError("--dry-run conflicts with --prefetch")
    set_torch_defaults()
    began = time.time()
    plan = replace(
        make_plan(flags, _read_source, partial(_machine, flags), not (dry_run or prefetch)), began=began
    )
    _check_own_code(plan)
    if dry_run:
        print(plan.config.to_json())
        print(*plan.dataset.describe(), sep="\n")
        folder = plan.run_dir or plan.outdir / f"NNNNN-{plan.config.experiment.description}"
        print(f"Dry run: would {'continue' if plan.continues else 'start'} {folder}")
        return None

    from training import startup

    if prefetch:
        plans = [plan]
        if "cfg" in plan.config.chosen and flags["device"] != "cpu":  # This may be a cluster's login node.
            with suppress(UserError):
                plans.append(
                    make_plan(flags, _read_source, lambda: Machine(has_gpu=True, cores=1), verify=False)
                )
        startup.prefetch(plans)
        return None
    return startup.start(plan)


def _machine(flags: dict[str, Any]) -> Machine:
    if flags["device"] in ("cpu", "cuda") or (flags["gpus"] or 1) > 1:
        return Machine(flags["device"] != "cpu", default_threads())
    import torch

    return Machine(torch.cuda.is_available(), default_threads())


def _read_source(location: str) -> Source:
    from training.models.finetune import read_source

    return read_source(location)


def _check_own_code(plan: Plan) -> None:
    for name in options.own_classes(plan.config.flags):
        if plan.config.flags.get("gpus", 1) > 1 and not own_code.is_importable(name):
            raise UserError(f"the other processes cannot import {name}; put it at the top level of a module")
    if plan.config.experiment.own_sources:
        from training.step.assembly import import_own_code

        import_own_code(plan.config.experiment)
