"""What `train.py` and `frugan.train` do. torch is imported late, so that a dry run is instant."""

import time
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
    if prefetch:
        plans = _plans_to_prefetch(flags)
        from training import startup

        startup.prefetch(plans)
        return None
    began = time.time()
    plan = replace(make_plan(flags, _read_source, partial(_machine, flags), verify=not dry_run), began=began)
    _check_own_code(plan)
    if dry_run:
        print(plan.config.to_json())
        print(*plan.dataset.describe(), sep="\n")
        folder = plan.run_dir or plan.outdir / f"NNNNN-{plan.config.experiment.description}"
        print(f"Dry run: would {'continue' if plan.continues else 'start'} {folder}")
        return None

    from training import startup

    return startup.start(plan)


def _plans_to_prefetch(flags: dict[str, Any]) -> list[Plan]:
    """This may be a cluster's login node, so also the run that the command would start with a GPU."""
    plans = []
    for has_gpu in (False, True) if flags["device"] in (None, "auto") else (flags["device"] == "cuda",):
        try:
            plans.append(
                make_plan(flags, _read_source, partial(Machine, has_gpu, default_threads()), verify=False)
            )
        except UserError as error:
            fault = error
    if not plans:
        raise fault
    _check_own_code(plans[0])
    return plans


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
