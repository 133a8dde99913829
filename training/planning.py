"""From the command line to a checked plan. Nothing is written to a run folder here."""

import filecmp
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dnnlib import UserError, outputs
from dnnlib.cluster import launched_place
from dnnlib.util import is_url, set_torch_defaults, user_path, without_secrets
from training import demo, options, presets, training_set
from training.config import OPTIONS_FILE, Config, Kwargs
from training.data.depth import NO_DEEP_IMAGES
from training.dataset import ImageFolderDataset
from training.flags import EXPERIMENT, SPELLING, spelled
from training.scorer import Scorer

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


def carry_out(flags: dict[str, Any], scorer: type[Scorer]) -> None:
    dry_run, prefetch = flags.pop("dry_run"), flags.pop("prefetch")
    if dry_run and prefetch:
        raise UserError("--dry-run conflicts with --prefetch")
    set_torch_defaults()
    plan = make_plan(flags, scorer, verify=not (dry_run or prefetch))
    if dry_run:
        print(plan.config.to_json())
        print(*plan.dataset.describe(), sep="\n")
        folder = plan.run_dir or plan.outdir / f"NNNNN-{plan.config.experiment.description}"
        print(f"Dry run: would {'continue' if plan.continues else 'start'} {folder}")
        return

    from training import startup  # Imports torch.

    if prefetch:
        startup.prefetch(plan, scorer)
    else:
        startup.start(plan, scorer)


def make_plan(flags: dict[str, Any], scorer: type[Scorer], verify: bool = True) -> Plan:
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
        config, dataset = _continue(source, stored, _inherited(source, stored, given) | given, scorer, verify)
        return Plan(config, dataset, source, source.parent, continues=True)
    if run_dir and (run_dir / OPTIONS_FILE).exists():
        config, dataset = _continue(run_dir, Config.read(run_dir), given, scorer, verify)
        return Plan(config, dataset, run_dir, run_dir.parent, continues=True)
    if verify and run_dir and _is_first_rank():
        outputs.claim_run_folder(run_dir)
    return Plan(*_start(given, scorer, verify), run_dir, outdir or Path(DEFAULT_OUTDIR), continues=False)


def _plain(name: str, value: Any) -> Any:
    """As it will come back from JSON, and valid from any working directory."""
    if value == "" and isinstance(value, str):
        raise UserError(f"{SPELLING[name]} is empty")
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


def _start(given: Kwargs, scorer: type[Scorer], verify: bool) -> tuple[Config, ImageFolderDataset]:
    kwargs = {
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
        from training import finetune  # Imports torch.

        source = finetune.Source(location, given)
        kwargs.update(resolution=kwargs["resolution"] or source.resolution, num_channels=source.channels)

    def configure(dataset: ImageFolderDataset, content_hash: str) -> Config:
        shape = {"resolution": dataset.resolution, "num_channels": dataset.num_channels}
        data = options.DataFacts(
            dataset.name,
            kwargs | shape | {"value_range": dataset.value_range},
            content_hash,
            len(dataset),
            dataset.resolution,
            dataset.num_channels,
            dataset.label_dim,
        )
        execution = options.resolve_execution(given, dataset.resolution, _ranks(given))
        experiment = options.resolve_experiment(given, data, execution)
        scorer.check(execution)
        return Config(source.adopt(experiment) if source else experiment, execution, given)

    # A glance is enough to check the flags, which should not wait for every image to be decoded.
    dataset = ImageFolderDataset(**kwargs, verify=False)
    config = configure(dataset, "")
    if verify:
        dataset = ImageFolderDataset(**kwargs)
        if "range" in given and not dataset.has_deep_images:
            raise UserError(NO_DEEP_IMAGES)
        config = configure(dataset, dataset.content_hash)
    return config, dataset


def _inherited(run_dir: Path, stored: Config, given: Kwargs) -> Kwargs:
    """The run's last flags, less those that cannot hold for the processes it now has."""
    flags = dict(stored.flags)
    if "data" in flags:
        flags["data"] = training_set.locate(run_dir, flags["data"])
    if launched_place():
        flags.pop("gpus", None)
    if (stored.experiment.batch_size // _ranks(flags | given)) % flags.get("batch_gpu", 1):
        del flags["batch_gpu"]
    if "metrics" in given:
        for name in ("metrics_data", "num_gen", "dinov2"):
            if not given["metrics"] or (
                name == "dinov2" and not presets.DINOV2_METRICS & set(given["metrics"])
            ):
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


def _continue(
    run_dir: Path, stored: Config, given: Kwargs, scorer: type[Scorer], verify: bool
) -> tuple[Config, ImageFolderDataset]:
    changes, experiment = [], stored.experiment
    neutral = NEUTRAL | ({} if experiment.ema_rampup else {"ema_kimg": experiment.ema_kimg})
    for name in (str(option.name) for option in EXPERIMENT):
        before, now = stored.flags.get(name, neutral.get(name)), given.get(name, neutral.get(name))
        moved = name in PATH_FLAGS and before and now  # The data is compared by content below.
        if before != now and not moved and not (name == "resume" and _same_model(before, now)):
            before, now = (without_secrets(spelled(value)) for value in (before, now))
            changes.append(f"{SPELLING[name]} was {before} and is now {now}")
    if changes:
        raise UserError(f"this run cannot continue with other settings: {'; '.join(changes)}")

    kwargs: Kwargs = experiment.training_set_kwargs | {"path": given.get("data") or str(demo.pictures())}
    execution = options.resolve_execution(given, kwargs["resolution"], _ranks(given), experiment.batch_size)
    scorer.check(execution)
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
        features_weights=given.get("features_weights"),
        finetune_from=options.finetune_source(given),
    )
    return Config(experiment, execution, given), dataset
