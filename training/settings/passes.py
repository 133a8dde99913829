"""The pass sizes to which a run could turn when memory is short."""

from dataclasses import replace

from dnnlib import UserError, program
from dnnlib.addresses import without_secrets
from training.settings import options
from training.settings.config import Config
from training.settings.continuing import own_flags
from training.settings.flags import spelled
from training.settings.planning import Plan


def possible(config: Config) -> list[int]:
    """In rising order, up to the run's own."""
    experiment, execution = config.experiment, config.execution

    def allowed(size: int) -> bool:
        try:
            options.with_ranking(experiment, config.flags, replace(execution, batch_gpu=size))
        except UserError:
            return False
        return True

    largest = execution.batch_gpu
    return [size for size in range(1, largest + 1) if largest % size == 0 and allowed(size)]


def trains_alike(config: Config, size: int) -> bool:
    """Samples act on each other within a BatchNorm batch, a deviation group and QADDRS's ranking."""
    experiment, execution, family = config.experiment, config.execution, options.family_of(config.flags)
    preset, rejection = options.preset_of(config), experiment.loss_kwargs.get("rejection")
    same_ranking = not rejection or rejection["group"] or size == execution.batch_gpu
    return bool(same_ranking) and family.coupled(preset, size) == family.coupled(preset, execution.batch_gpu)


def remedy(plan: Plan, size: int | None) -> str:
    """What to do about too little memory, given the largest pass that may fit."""
    if size is None:
        return "use a lower --resolution or a narrower network"
    flags = plan.config.flags
    if plan.continues:
        typed = {"resume": str(plan.run_dir)} | own_flags(flags)
    else:
        typed = {name: spelled(value) for name, value in flags.items()}
        typed |= {"resume": without_secrets(flags["resume"])} if "resume" in flags else {}
        typed |= {"run_dir": str(plan.run_dir)} if plan.run_dir else {"outdir": str(plan.outdir)}
    caveat = "" if trains_alike(plan.config, size) else ", though fewer samples then act on each other"
    return f"this needs less{caveat}: {program.train_command(**typed | {'batch_gpu': str(size)})}"
