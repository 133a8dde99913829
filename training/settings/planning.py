"""From the command line to a checked plan. Nothing is written to a run folder here."""

import filecmp
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dnnlib import UserError, outputs, program
from dnnlib.addresses import is_url, without_secrets
from dnnlib.cluster import launched_place
from dnnlib.flags import Kwargs
from dnnlib.paths import user_path
from training import families
from training.augment.catalogue import PIPES
from training.data import demo, holdout
from training.data.depth import NO_DEEP_IMAGES
from training.dataset import ImageFolderDataset
from training.families.family import DataFacts, Machine, Source
from training.settings import defaults, options, own_code, own_source, training_set
from training.settings.config import OPTIONS_FILE, Config, Experiment
from training.settings.flags import REJECTIONS, experiment_options, spelled, spelling

DEFAULT_OUTDIR = "training-runs"
PATH_FLAGS = ("data", "metrics_data", "features_weights")

#: Giving one of these is the same as leaving the flag out.
NEUTRAL = {"cond": False, "mirror": False, "seed": 0, "fp32": False, "reject": "none", "resume": "noresume"}


@dataclass(frozen=True)
class Plan:
    config: Config
    dataset: ImageFolderDataset
    run_dir: Path | None  # None for a new numbered folder in `outdir`.
    outdir: Path
    continues: bool
    began: float = field(default_factory=time.time)


def make_plan(
    flags: dict[str, Any],
    read_source: Callable[[str], Source],
    machine: Callable[[], Machine],
    verify: bool = True,
) -> Plan:
    """The two functions need torch, so they are called only if need be. `verify` reads every image."""
    given = {name: _plain(name, value) for name, value in flags.items() if value is not None}
    outdir, run_dir = (user_path(given.pop(n)) if n in given else None for n in ("outdir", "run_dir"))
    if outdir and run_dir:
        raise UserError("--outdir conflicts with --run-dir, which names the run folder itself")

    source = user_path(without_secrets(given.get("resume", os.devnull)))
    if source.is_dir() and (run_dir is None or source.resolve() == run_dir.resolve()):
        if outdir and outdir.resolve() != source.resolve().parent:
            raise UserError(
                f"--resume={source} continues that run in place, so --outdir would have no effect; "
                "to fine-tune from it, name one of its snapshots"
            )
        del given["resume"]
        stored = Config.read(source)
        config, dataset = _continue(source, stored, _inherited(source, stored, given) | given, verify)
        return Plan(config, dataset, source, source.parent, continues=True)
    if run_dir and (run_dir / OPTIONS_FILE).exists():
        stored = Config.read(run_dir)
        config, dataset = _continue(run_dir, stored, stored.chosen | given, verify)
        return Plan(config, dataset, run_dir, run_dir.parent, continues=True)
    if verify and run_dir and _is_first_rank():
        outputs.claim_run_folder(run_dir)
    return Plan(
        *_start(given, read_source, machine, verify), run_dir, outdir or Path(DEFAULT_OUTDIR), continues=False
    )


def _plain(name: str, value: Any) -> Any:
    """As it will come back from JSON, and valid from any working directory."""
    if value == "" and isinstance(value, str):
        raise UserError(f"{spelling(name)} is empty")
    if name in PATH_FLAGS or (name == "resume" and not is_url(value) and user_path(value).exists()):
        return str(user_path(value).absolute())
    if name == "aug" and not value:
        return ["noaug"]
    return list(value) if isinstance(value, tuple) else value


def _is_first_rank() -> bool:
    place = launched_place()
    return place is None or place.rank == 0


def _ranks(given: Kwargs) -> int:
    place = launched_place()
    if place is None or place.world_size == 1:
        return given.get("gpus", 1)
    if given.get("gpus", place.world_size) != place.world_size:
        raise UserError(f"--gpus={given['gpus']}, but {place.launcher} started {place.world_size} processes")
    return place.world_size


def _start(
    given: Kwargs, read_source: Callable[[str], Source], machine: Callable[[], Machine], verify: bool
) -> tuple[Config, ImageFolderDataset]:
    chosen = defaults.preset_for_machine(given, machine)
    kwargs: Kwargs = {
        "path": given.get("data") or str(demo.pictures()),
        "resolution": given.get("resolution"),
        "use_labels": given.get("cond", False),
        "max_size": given.get("subset"),
        "xflip": given.get("mirror", False),
        "random_seed": given.get("seed", 0),
        "num_channels": None,
        "value_range": given.get("range"),
    }
    source = None
    if location := options.finetune_source(given):
        source = read_source(location)
        G = source.architecture.G
        kwargs.update(resolution=kwargs["resolution"] or G["img_resolution"], num_channels=G["img_channels"])

    def configure(dataset: ImageFolderDataset, content_hash: str) -> Config:
        shape = {"resolution": dataset.resolution, "num_channels": dataset.num_channels}
        data = DataFacts(
            dataset.name,
            kwargs | shape | {"value_range": dataset.value_range},
            content_hash,
            len(dataset),
            dataset.resolution,
            dataset.num_channels,
            dataset.label_dim,
        )
        execution = options.resolve_execution(given, dataset.resolution, _ranks(given))
        return Config(options.resolve_experiment(given, data, execution, source), execution, given, chosen)

    # A glance is enough to check the flags, which should not wait for every image to be decoded.
    dataset = ImageFolderDataset(**kwargs, verify=False)
    if source is None:
        chosen |= defaults.resolution_for_machine(given | chosen, dataset.resolution, machine)
    given = given | chosen
    if "resolution" in chosen:
        kwargs["resolution"] = chosen["resolution"]
        dataset = ImageFolderDataset(**kwargs, verify=False)
    if count := given.get("holdout"):  # Any will do until the images have been read.
        if count >= len(dataset.whole()):
            raise UserError(
                f"--holdout={count} would leave none of the {len(dataset.whole())} images to train on"
            )
        dataset = ImageFolderDataset(**kwargs, verify=False, held_out=range(count))
    try:
        config = configure(dataset, "")
    except UserError as error:
        if "cfg" not in chosen:
            raise
        raise UserError(
            f"{error}. On a CPU the default is --cfg={chosen['cfg']}; NVIDIA's is --cfg=auto"
        ) from error
    if verify:
        if count:  # At one size, so that runs of any size hold out the same images.
            small: Kwargs = kwargs | {"resolution": holdout.RESOLUTION}
            every = ImageFolderDataset(**small).whole()
            kwargs["held_out"] = holdout.choose(every.image, len(every), count)
        dataset = ImageFolderDataset(**kwargs)
        if "range" in given and not dataset.has_deep_images:
            raise UserError(NO_DEEP_IMAGES)
        config = configure(dataset, dataset.content_hash)
    return config, dataset


def own_flags(flags: Kwargs) -> dict[str, str]:
    """Those that name the user's own code, as they are typed. A command that continues must repeat them."""
    return {
        name: spelled(flags[name])
        for name in ("aug", "loss")
        if options.own_classes({name: flags.get(name, ())})
    }


def _inherited(run_dir: Path, stored: Config, given: Kwargs) -> Kwargs:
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
    if (stored.experiment.batch_size // _ranks(flags | given)) % flags.get("batch_gpu", 1):
        del flags["batch_gpu"]
    if "metrics" in given:
        for name in ("metrics_data", "num_gen", "dinov2"):
            if not given["metrics"] or (name == "dinov2" and not options.uses_dinov2(given["metrics"])):
                flags.pop(name, None)
    return flags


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


def _continue(
    run_dir: Path, stored: Config, given: Kwargs, verify: bool
) -> tuple[Config, ImageFolderDataset]:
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
    execution = options.resolve_execution(given, kwargs["resolution"], _ranks(given), experiment.batch_size)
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
