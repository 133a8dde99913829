"""Whether a command may continue a run, and with which settings."""

import filecmp
from dataclasses import replace
from pathlib import Path

from dnnlib import UserError, program
from dnnlib.addresses import is_url, without_secrets
from dnnlib.cluster import launched_place
from dnnlib.flags import Kwargs
from dnnlib.paths import user_path
from dnnlib.program import spelling
from training import families
from training.augment.catalogue import PIPES
from training.data import demo
from training.dataset import ImageFolderDataset
from training.settings import options, own_code, own_source, training_set
from training.settings.config import OPTIONS_FILE, Config, Experiment
from training.settings.flags import PATH_FLAGS, REJECTIONS, experiment_options, spelled

#: Giving one of these is the same as leaving the flag out.
NEUTRAL = {"cond": False, "mirror": False, "seed": 0, "fp32": False, "reject": "none", "resume": "noresume"}


def own_flags(flags: Kwargs) -> dict[str, str]:
    """Those that name the user's own code, as they are typed. A command that continues must repeat them."""
    return {
        name: spelled(flags[name])
        for name in ("aug", "loss")
        if options.own_classes({name: flags.get(name, ())})
    }


def inherited(run_dir: Path, stored: Config, given: Kwargs) -> Kwargs:
    """The run's last flags, less those that cannot hold for the processes it now has."""
    flags = dict(stored.flags)
    if unnamed := [name for name, value in own_flags(flags).items() if name not in given]:
        command = program.train_command(resume=str(run_dir), **own_flags(flags))
        raise UserError(
            f"this run has code of its own in --{unnamed[0]}, and Frugan imports only what the command "
            f"names. If you trust that code, continue with: {command}"
        )
    if (
        not isinstance(flags.get("cfg", "auto"), str)
        or options.preset_name(flags) not in families.by_preset()
    ):
        raise UserError(f"{run_dir} has --cfg={flags['cfg']!r:.60}, which this Frugan does not know")
    if "data" in flags:
        flags["data"] = training_set.locate(run_dir, flags["data"])
    if given.keys() & {"kimg", "minutes"}:
        flags = {name: value for name, value in flags.items() if name not in ("kimg", "minutes")}
    if launched_place():
        flags.pop("gpus", None)
    if (stored.experiment.batch_size // options.ranks_of(flags | given)) % flags.get("batch_gpu", 1):
        del flags["batch_gpu"]
    if "metrics" in given:
        for name in ("metrics_data", "num_gen", "dinov2"):
            if not given["metrics"] or (name == "dinov2" and not options.uses_dinov2(given["metrics"])):
                flags.pop(name, None)
    return flags


def checked(run_dir: Path, stored: Config, given: Kwargs, verify: bool) -> tuple[Config, ImageFolderDataset]:
    changes, experiment = [], stored.experiment
    neutral = (
        NEUTRAL
        | {"cfg": "auto" if "data" in stored.flags else "demo"}
        | ({} if experiment.ema_rampup else {"ema_kimg": experiment.ema_kimg})
    )
    for name in (str(option.name) for option in experiment_options()):
        before, now = stored.flags.get(name, neutral.get(name)), given.get(name, neutral.get(name))
        moved = name in PATH_FLAGS and before and now  # The data is compared by content below.
        if before != now and not moved and not (name == "resume" and _same_model(before, now)):
            before, now = (without_secrets(spelled(value)) for value in (before, now))
            changes.append(f"{spelling(name)} was {before} and is now {now}")
    if changes:
        raise UserError(f"this run cannot continue with other settings: {'; '.join(changes)}")
    _require_same_code(run_dir, experiment, given)

    kwargs: Kwargs = experiment.training_set_kwargs | {"path": given.get("data") or str(demo.pictures())}
    execution = options.resolve_execution(
        given, kwargs["resolution"], options.ranks_of(given), experiment.batch_size
    )
    if execution.minutes and execution.minutes == stored.execution.minutes:
        execution = replace(execution, total_kimg=stored.execution.total_kimg)
    experiment = options.with_ranking(experiment, given, execution)
    try:
        if verify:
            dataset, kwargs = training_set.reopen(kwargs, experiment.training_set_hash, run_dir)
        else:
            dataset = ImageFolderDataset(**kwargs, verify=False)
    except training_set.Changed as error:
        raise UserError(
            f"this run cannot continue, since the data set changed ({error}); put it back as it was, or "
            "fine-tune on it by giving --resume one of the run's snapshots"
        ) from error
    experiment = replace(
        experiment,
        training_set_kwargs=kwargs,
        finetune_from=options.finetune_source(given),
    )
    return Config(experiment, execution, given, stored.chosen), dataset


def _same_model(before: str | None, now: str | None) -> bool:
    """Whether two `--resume` values name one model. It may have moved or gone, or have a new token."""
    before, now = (without_secrets(source or "noresume") for source in (before, now))
    if before == now or is_url(before) or is_url(now):
        return before == now
    first, second = user_path(before), user_path(now)
    if first.is_file() and second.is_file():
        return filecmp.cmp(first, second, shallow=False)
    return first.name == second.name


def _require_same_code(run_dir: Path, experiment: Experiment, given: Kwargs) -> None:
    """The run's file may ask only for classes that Frugan has or the command names."""
    family, named = options.family_of(given), options.own_classes(given)
    allowed = [*PIPES.values(), *REJECTIONS.values(), family.loss, *named]
    classes = [*experiment.loss_classes, *(pipe.get("class_name") for pipe in experiment.augment_kwargs)]
    if strangers := [name for name in classes if name not in allowed]:
        raise UserError(
            f"{run_dir / OPTIONS_FILE} asks for {strangers[0]!r:.100}, which this command does not name; "
            "nothing was imported"
        )
    if experiment.family != family.name:
        raise UserError(f"{run_dir / OPTIONS_FILE} is damaged: its family is not that of its --cfg")
    for name in named:
        if modules := own_source.changed(experiment.own_sources.get(name, {}), own_code.sources(name)):
            raise UserError(
                f"this run cannot continue, since {name} changed (in {', '.join(modules)}). Put it back as "
                f"own_sources in {run_dir / OPTIONS_FILE} has it, or start a new run"
            )
