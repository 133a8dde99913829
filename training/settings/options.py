"""From a preset and flags to validated settings. Every flag is either used or refused."""

import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

import click

from dnnlib import UserError
from dnnlib.cluster import launched_place
from dnnlib.flags import Flags, Kwargs
from dnnlib.program import spelling
from dnnlib.sizes import Resolution, Size
from metrics.registry import check_names
from training import families
from training.families.family import DataFacts, Family, Request, Source, ema_kimg_for, largest_divisor
from training.settings import augmentations, own_code, own_names
from training.settings.config import Config, Execution, Experiment
from training.settings.flags import EXECUTION, REJECTIONS, experiment_options

EMA_RAMPUP = 0.05  # The half-life is at most this share of the images shown.
FAST_ADA_KIMG = 100  # With diffusion, and when fine-tuning.
REJECT_LAMBDA = 0.25

#: Planning reads the first of these, and `with_ranking` the last. `--nhwc` is a hint that changes nothing.
READ_ELSEWHERE = {
    "data",
    "resolution",
    "range",
    "cond",
    "subset",
    "holdout",
    "mirror",
    "cfg",
    "resume",
    "fp32",
    "gpus",
    "nhwc",
    "reject_group",
}

_NOISE = "it needs dani or diffusion in --aug"
_CONTROLLER = "nothing here follows the overfitting controller (ada, dani, diffusion or --reject would)"
WHY_UNUSED = {
    "gauss_sd": "it needs gauss in --aug",
    "p": "it needs --aug=fixed",
    "augpipe": "it needs ada, fixed or linear in --aug",
    "diffaugment": "it needs diffaug in --aug",
    **dict.fromkeys(("target", "ada_kimg"), _CONTROLLER),
    **dict.fromkeys(("noise_sd", "beta_end", "ts_dist"), _NOISE),
    **dict.fromkeys(("dani_p", "dani_t"), "it needs dani in --aug"),
    **dict.fromkeys(("reject_lambda", "reject_fixed", "reject_order"), "it needs --reject=qaddrs"),
    **dict.fromkeys(("metrics_data", "num_gen"), "no metric is asked for"),
    "dinov2": "no metric here uses DINOv2",
}


def preset_name(given: Mapping[str, Any]) -> str:
    return given.get("cfg", "auto" if "data" in given else "demo")


def family_of(given: Mapping[str, Any]) -> Family[Any]:
    return families.by_preset()[preset_name(given)]


def preset_of(config: Config) -> Any:
    resolution, flags = config.experiment.G_kwargs["img_resolution"], config.flags
    return family_of(flags).preset(preset_name(flags), resolution, config.execution.num_gpus)


def own_classes(given: Mapping[str, Any]) -> list[str]:
    return [name for flag in ("aug", "loss") for name in given.get(flag, ()) if own_names.is_own(name)]


def finetune_source(given: Mapping[str, Any]) -> str | None:
    return None if given.get("resume") == "noresume" else given.get("resume")


def resolve_execution(
    given: Mapping[str, Any], resolution: Resolution, ranks: int, batch: int | None = None
) -> Execution:
    """`batch` is that of a run that continues."""
    flag, family = Flags(given), family_of(given)
    preset = family.preset(preset_name(given), Size.of(resolution).level, ranks)
    batch = batch or flag("batch", preset.batch)
    if batch % ranks:
        raise UserError(
            f"a batch of {batch} cannot be split over {ranks} processes; change --batch or --gpus"
        )
    share = batch // ranks
    whole = preset.batch_gpu is None or ("batch" in given and not family.keeps_pass_size)
    batch_gpu = flag("batch_gpu", largest_divisor(share, share if whole else preset.batch_gpu or share))
    if share % batch_gpu:
        raise UserError(
            f"--batch-gpu={batch_gpu} does not divide each process's {share} samples of the batch"
        )

    precision = flag("precision", "auto")
    if flag("fp32"):
        if precision not in ("auto", "fp32"):
            raise UserError(f"--fp32 conflicts with --precision={precision}")
        precision = "fp32"
    if precision == "fp16" and family.why_no_fp16:
        raise UserError(f"{family.why_no_fp16}; use --precision=bf16")

    metrics = list(flag("metrics", preset.metrics if "data" in given else []))
    metrics_kwargs = {"num_gen": flag("num_gen")} if metrics else {}
    if uses_dinov2(metrics):
        metrics_kwargs["dinov2"] = flag("dinov2", "large")
    if "kimg" in given and "minutes" in given:
        raise UserError("--kimg conflicts with --minutes; give one of them")
    minutes = None if "kimg" in given else flag("minutes", preset.minutes)
    execution = Execution(
        total_kimg=None if minutes else flag("kimg", preset.kimg),
        minutes=minutes,
        kimg_per_tick=flag("tick", preset.tick),
        snapshot_ticks=flag("snap", preset.snap),
        keep=flag("keep"),
        metrics=metrics,
        metrics_data=flag("metrics_data") if metrics else None,
        metrics_kwargs=metrics_kwargs,
        num_gpus=ranks,
        batch_gpu=batch_gpu,
        device=flag("device", "auto"),
        precision=precision,
        compile=flag("compile", "auto"),
        workers=flag("workers", 3),
        cudnn_benchmark=not flag("nobench"),
        allow_tf32=flag("allow_tf32", False),
    )
    _refuse_unread(flag, EXECUTION, family)
    return execution


def uses_dinov2(metrics: list[str]) -> bool:
    return any(metric.detector == "dinov2" for metric in check_names(metrics))


def resolve_experiment(
    given: Mapping[str, Any], data: DataFacts, execution: Execution, source: Source | None = None
) -> Experiment:
    flag, family, cfg = Flags(given), family_of(given), preset_name(given)
    preset = family.preset(cfg, data.picture.level, execution.num_gpus)
    batch, (lowest, highest) = flag("batch", preset.batch), family.sizes
    if not lowest <= min(data.picture) <= highest:
        zoom = min(max(min(data.picture), lowest), highest) / min(data.picture)
        nearest = Size(*(round(zoom * side) for side in data.picture)).nearest_allowed()[0]
        raise UserError(
            f"--cfg={cfg} trains at {lowest} to {highest} px, not {data.picture.resolution}; "
            f"try --resolution={nearest.resolution}"
        )

    augs = augmentations.names_in(flag("aug"), preset, family)
    request = Request(flag, preset, data, augs, execution.batch_gpu)
    loss_classes, loss_kwargs = [*_own_losses(flag), family.loss], family.loss_arguments(request)
    rejects = flag("reject", "none") != "none"
    if rejects:
        loss_classes.insert(0, REJECTIONS[flag("reject")])
        loss_kwargs["rejection"] = _rejection(flag, batch)
    adaptive = (
        bool({"ada", "diffusion"} & set(augs) or own_classes(given))
        or ("dani" in augs and None in (flag("dani_p"), flag("dani_t")))
        or (rejects and not flag("reject_fixed"))
        or family.follows_controller(loss_kwargs)
    )
    ada_kimg = min(preset.ada_kimg, FAST_ADA_KIMG) if source or "diffusion" in augs else preset.ada_kimg
    architecture = family.architecture(request)
    if source:
        _require_same_kind(source, cfg)
        architecture = family.adopt(source, architecture, given)
    starts_good = source is not None and family.finetuning_keeps_samples
    experiment = Experiment(
        description=_describe(given, data.name, execution.num_gpus),
        training_set_kwargs=data.kwargs,
        training_set_hash=data.content_hash,
        family=family.name,
        G_kind=family.G.kind,
        G_kwargs=architecture.G,
        D_kind=family.D.kind,
        D_kwargs=architecture.D,
        loss_classes=loss_classes,
        loss_kwargs=loss_kwargs,
        augment_kwargs=augmentations.pipes(family, request),
        own_sources={name: own_code.sources(name) for name in own_classes(given)},
        batch_size=batch,
        G_lr=flag("glr", preset.lr),
        D_lr=flag("dlr", preset.d_lr or preset.lr),
        ema_kimg=flag("ema_kimg", preset.ema_kimg or ema_kimg_for(batch)),
        ema_rampup=None if starts_good or ("ema_kimg" in given and not preset.always_ramps) else EMA_RAMPUP,
        ada_target=flag("target", preset.target) if adaptive else preset.target,
        ada_kimg=flag("ada_kimg", ada_kimg) if adaptive else ada_kimg,
        adaptive=adaptive,
        random_seed=flag("seed", 0),
        finetune_from=finetune_source(given),
    )
    _refuse_unread(flag, experiment_options(), family)
    return with_ranking(experiment, given, execution)


def _refuse_unread(flag: Flags, options: list[click.Option], family: Family[Any]) -> None:
    for name in (str(each.name) for each in options):
        if name in flag.given and name not in flag.read | READ_ELSEWHERE:
            takers = [
                f"--cfg={cfg}"
                for cfg, other in families.by_preset().items()
                if other is not family and name in (each.name for each in other.flags)
            ]
            otherwise = f"it needs {' or '.join(takers)}" if takers else "this --cfg does not use it"
            why = family.why_unused.get(name) or WHY_UNUSED.get(name, otherwise)
            raise UserError(f"{spelling(name)} would have no effect: {why}")


def _own_losses(flag: Flags) -> list[str]:
    names = flag("loss", [])
    classes = [own_names.parse(name).bare for name in names]
    if len(set(classes)) < len(classes):
        raise UserError("--loss names one class twice")
    return names


def _require_same_kind(source: Source, cfg: str) -> None:
    fitting = [
        name
        for family in families.FAMILIES.values()
        if family.G.kind == source.G_kind
        for name in family.presets_for(source.architecture.G)
    ]
    if cfg not in fitting:
        needed = " or ".join(f"--cfg={name}" for name in fitting)
        raise UserError(f"{source.location} holds another kind of generator; fine-tune it with {needed}")


def with_ranking(experiment: Experiment, given: Mapping[str, Any], execution: Execution) -> Experiment:
    """Which samples QADDRS ranks together follows the passes, and so is settled each time a run starts."""
    rejection, group = experiment.loss_kwargs.get("rejection"), given.get("reject_group")
    if rejection is None:
        if group:
            raise UserError("--reject-group would have no effect: it needs --reject=qaddrs")
        return experiment
    at_once = execution.batch_gpu * execution.num_gpus
    if at_once % (group or at_once):
        raise UserError(f"--reject-group={group} does not divide the {at_once} samples of one pass")
    if not can_rank(rejection, group or at_once):
        flag = f"--reject-group={group}" if group else f"--batch-gpu={execution.batch_gpu}"
        raise UserError(
            f"with {flag}, QADDRS ranks {group or at_once} of the {experiment.batch_size} samples at a time "
            "and may reject all of them, whatever their scores; raise it"
        )
    return replace(
        experiment, loss_kwargs=experiment.loss_kwargs | {"rejection": rejection | {"group": group}}
    )


def can_rank(rejection: Kwargs, group: int) -> bool:
    """Whether every group keeps a sample, however many are rejected."""
    batch = rejection["batch_size"]
    most = math.floor(Fraction(str(rejection["ratio"])) * batch)
    return not rejection["by_score"] or math.ceil(most / (batch // group)) < group


def _rejection(flag: Flags, batch: int) -> Kwargs:
    ratio = flag("reject_lambda", REJECT_LAMBDA)
    if 0 < Fraction(str(ratio)) * batch < 1:
        raise UserError(
            f"--reject-lambda={ratio:g} of a batch of {batch} is less than one sample, so nothing would "
            "be rejected; raise it or --batch"
        )
    by_score = flag("reject_order", "score") == "score"
    return {"batch_size": batch, "ratio": ratio, "fixed": flag("reject_fixed", False), "by_score": by_score}


def _describe(given: Mapping[str, Any], data_name: str, ranks: int) -> str:
    """The run folder's name after its number, in the pattern of NVIDIA's tool."""

    def valued(*names: str) -> list[str]:
        return [f"{name}{given[name]:g}" for name in names if name in given]

    def switched(name: str) -> list[str]:
        return [name] if given.get(name) else []

    cfg, source = preset_name(given), given.get("resume")
    methods = [*given.get("aug", ()), *given.get("loss", ())]
    parts = [data_name, *switched("cond"), *valued("subset", "holdout"), *switched("mirror")]
    parts += [f"auto{ranks}" if cfg == "auto" else cfg, *valued("gamma", "kimg", "minutes", "batch")]
    parts += [own_names.parse(name).attribute if own_names.is_own(name) else name for name in methods]
    parts += valued("p", "target")
    parts += [given[name] for name in ("augpipe", "reject") if given.get(name, "none") != "none"]
    if source:
        parts.append(source if source == "noresume" else f"resume{source if source.isalnum() else 'custom'}")
    return "-".join(parts + valued("freezed"))


def ranks_of(given: Kwargs) -> int:
    place = launched_place()
    if place is None or place.world_size == 1:
        return given.get("gpus", 1)
    if given.get("gpus", place.world_size) != place.world_size:
        raise UserError(f"--gpus={given['gpus']}, but {place.launcher} started {place.world_size} processes")
    return place.world_size
