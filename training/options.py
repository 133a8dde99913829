"""From a preset and flags to validated settings. Every flag is either used or refused."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from dnnlib import UserError
from training import presets
from training.config import Execution, Experiment, Kwargs
from training.flags import EXECUTION, EXPERIMENT, SPELLING
from training.presets import Preset

_PROJECTED = "it needs --cfg=fastgan or --cfg=fastgan_lite"
_NOISE = "it needs dani or diffusion in --aug"
_CONTROLLER = "nothing here follows the overfitting controller (ada, dani, diffusion or --reject would)"

#: Why a flag can be left without effect. The builders below read a flag only where it acts.
WHY_UNUSED = {
    "gamma": "Projected GAN's hinge loss has no R1 penalty",
    "freezed": "Projected GAN's feature network is frozen already",
    "p": "it needs --aug=fixed",
    "augpipe": "it needs ada, fixed or linear in --aug",
    "diffaugment": "it needs diffaug in --aug",
    "d_pos": "it needs dani or diffusion on Projected GAN's feature maps",
    **dict.fromkeys(("target", "ada_kimg"), _CONTROLLER),
    **dict.fromkeys(("noise_sd", "beta_end", "ts_dist"), _NOISE),
    **dict.fromkeys(("dani_p", "dani_t"), "it needs dani in --aug"),
    **dict.fromkeys(("reject_lambda", "reject_fixed", "reject_order"), "it needs --reject=qaddrs"),
    **dict.fromkeys(("features", "features_weights", "features_res"), _PROJECTED),
    **dict.fromkeys(("rqs", "fqs"), "it needs --cfg=insgen"),
    **dict.fromkeys(("metrics_data", "num_gen"), "no metric is asked for"),
    "dinov2": "no metric here uses DINOv2",
}


class Flags:
    """The flags given, with a record of which were read."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given, self._read = given, set[str]()

    def __call__(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return self.given.get(name, default)

    def refuse_unread(self, names: list[Any]) -> None:
        for name in names:
            if name in WHY_UNUSED and name in self.given and name not in self._read:
                raise UserError(f"{SPELLING[name]} would have no effect: {WHY_UNUSED[name]}")


@dataclass(frozen=True)
class DataFacts:
    """What the settings need to know about the training set."""

    name: str
    kwargs: Kwargs
    content_hash: str
    size: int  # Mirrored copies included.
    resolution: int
    channels: int
    label_dim: int


def preset_name(given: Mapping[str, Any]) -> str:
    return given.get("cfg", "auto" if "data" in given else "demo")


def finetune_source(given: Mapping[str, Any]) -> str | None:
    return None if given.get("resume") == "noresume" else given.get("resume")


def largest_divisor(number: int, limit: int) -> int:
    return max(n for n in range(1, min(number, limit) + 1) if number % n == 0)


def resolve_execution(
    given: Mapping[str, Any], resolution: int, ranks: int, batch: int | None = None
) -> Execution:
    """`batch` is that of a run that continues."""
    flag, preset = Flags(given), presets.preset_for(preset_name(given), resolution, ranks)
    batch = batch or flag("batch", preset.batch)
    if batch % ranks:
        raise UserError(
            f"a batch of {batch} cannot be split over {ranks} processes; change --batch or --gpus"
        )
    share = batch // ranks
    # As in NVIDIA's tool, --batch drops StyleGAN2's preset pass size. BatchNorm keeps Projected GAN's.
    whole = preset.batch_gpu is None or ("batch" in given and preset.backbone != "projected")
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
    if precision == "fp16" and preset.backbone == "projected":
        raise UserError("Projected GAN's values are not bounded, and overflow fp16; use --precision=bf16")

    metrics = list(flag("metrics", ["fid50k_full"] if "data" in given else []))
    metrics_kwargs = {"num_gen": flag("num_gen")} if metrics else {}
    if presets.DINOV2_METRICS & set(metrics):
        metrics_kwargs["dinov2"] = flag("dinov2", "large")
    execution = Execution(
        total_kimg=flag("kimg", preset.kimg),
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
    flag.refuse_unread([option.name for option in EXECUTION])
    return execution


def resolve_experiment(given: Mapping[str, Any], data: DataFacts, execution: Execution) -> Experiment:
    flag = Flags(given)
    preset = presets.preset_for(preset_name(given), data.resolution, execution.num_gpus)
    batch = flag("batch", preset.batch)
    projected = preset.backbone == "projected"
    lowest, highest = (32, 1024) if projected else (8, 4096)
    if not lowest <= data.resolution <= highest:
        raise UserError(
            f"--cfg={preset_name(given)} trains at {lowest} to {highest} px, not {data.resolution}; "
            "set --resolution"
        )

    augs = _augmentations(flag("aug"), preset)
    loss_classes, loss_kwargs = [presets.LOSSES[preset.backbone]], _loss(flag, preset, data, augs)
    rejects = flag("reject", "none") != "none"
    if rejects:
        loss_classes.insert(0, presets.REJECTIONS[flag("reject")])
        loss_kwargs["rejection"] = _rejection(flag, batch)
    adaptive = (
        bool({"ada", "diffusion"} & set(augs))
        or ("dani" in augs and None in (flag("dani_p"), flag("dani_t")))
        or (rejects and not flag("reject_fixed"))
        or loss_kwargs.get("views", {}).get("schedule") == "adaptive"
    )
    finetunes = finetune_source(given) is not None
    if finetunes or "diffusion" in augs:
        preset = replace(preset, ada_kimg=min(preset.ada_kimg, presets.FAST_ADA_KIMG))

    if projected:
        G, D = _projected_networks(flag, preset, data, augs)
    else:
        G, D = _stylegan2_networks(flag, preset, data, augs, execution.batch_gpu)
    experiment = Experiment(
        description=_describe(given, data.name, execution.num_gpus),
        training_set_kwargs=data.kwargs,
        training_set_hash=data.content_hash,
        G_kind="fastgan.Generator" if projected else "stylegan2.Generator",
        G_kwargs=G,
        D_kind="projected.Discriminator" if projected else "stylegan2.Discriminator",
        D_kwargs=D,
        features_weights=flag("features_weights") if projected else None,
        loss_classes=loss_classes,
        loss_kwargs=loss_kwargs,
        augment_kwargs=[
            {"class_name": presets.PIPES[name]} | _pipe(name, flag, preset, augs) for name in augs
        ],
        batch_size=batch,
        G_lr=flag("glr", preset.lr),
        D_lr=flag("dlr", preset.lr),
        ema_kimg=flag("ema_kimg", preset.ema_kimg or presets.ema_kimg_for(batch)),
        ema_rampup=None
        if finetunes or ("ema_kimg" in given and not preset.always_ramps)
        else presets.EMA_RAMPUP,
        ada_target=flag("target", preset.target) if adaptive else preset.target,
        ada_kimg=flag("ada_kimg", preset.ada_kimg) if adaptive else preset.ada_kimg,
        adaptive=adaptive,
        random_seed=flag("seed", 0),
        finetune_from=finetune_source(given),
    )
    flag.refuse_unread([option.name for option in EXPERIMENT])
    return with_ranking(experiment, given, execution)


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


def smaller_pass(experiment: Experiment, execution: Execution) -> int | None:
    """The next `--batch-gpu` to try when memory runs out."""
    if execution.batch_gpu == 1:
        return None
    size, rejection = (
        largest_divisor(execution.batch_gpu, execution.batch_gpu // 2),
        experiment.loss_kwargs.get("rejection"),
    )
    at_once = size * execution.num_gpus
    if rejection and (at_once % (rejection["group"] or at_once) or not can_rank(rejection, at_once)):
        return None
    return size


def _augmentations(names: list[str] | None, preset: Preset) -> list[str]:
    """The pipes that `--aug` stands for, in order."""
    if names is None:
        return list(preset.aug)
    spelled = f"--aug={','.join(names)}"
    for name in names:
        if name != "noaug" and name not in presets.PIPES:
            raise UserError(f"--aug has no {name!r}; choose from noaug, {', '.join(presets.PIPES)}")
    if len(set(names)) < len(names) or len(set(names) & set(presets.ADA_SCHEDULES)) > 1:
        raise UserError(f"{spelled} names one augmentation twice (ada, fixed and linear are all ADA)")
    if "noaug" in names and set(names) - {"noaug", *presets.NOISE_METHODS}:
        raise UserError(f"{spelled} conflicts with itself: only dani or diffusion can follow noaug")
    if len(names) == 1 and names[0] in presets.NOISE_METHODS:
        return [*preset.aug, *names]
    names = [name for name in names if name != "noaug"]
    if preset.backbone == "projected" and names != sorted(names, key=presets.NOISE_METHODS.__contains__):
        raise UserError(f"{spelled}: Projected GAN adds noise to feature maps, so that must come last")
    return names


def _pipe(name: str, flag: Flags, preset: Preset, augs: list[str]) -> Kwargs:
    if name in presets.ADA_SCHEDULES:
        kwargs = _ada(flag, presets.ADA_SCHEDULES[name])
        if name == "ada" and "diffusion" in augs and preset.backbone == "stylegan2":
            kwargs["max_p"] = presets.DIFFUSION_MAX_ADA_P
        return kwargs
    if name == "diffaug":
        policy = flag("diffaugment", preset.policy)
        if not policy or set(policy) - set(presets.DIFFAUGMENT_POLICY):
            raise UserError(f"--DiffAugment takes one or more of {', '.join(presets.DIFFAUGMENT_POLICY)}")
        cutout = presets.DIFFUSION_CUTOUT_RATIO if "diffusion" in augs else preset.cutout_ratio
        return {"policy": ",".join(policy), "cutout_ratio": cutout}
    kwargs = dict(presets.NOISE_PROCESSES[name, preset.backbone])
    kwargs.update(sigma=flag("noise_sd", kwargs["sigma"]), beta_end=flag("beta_end", kwargs["beta_end"]))
    if flag("ts_dist"):
        kwargs["priority"] = flag("ts_dist") == "priority"
    if name == "dani":
        kwargs.update(fixed_p=flag("dani_p"), fixed_steps=flag("dani_t"))
        if flag("dani_t", 0) > kwargs["t_max"]:
            raise UserError(f"--dani-t can be at most {kwargs['t_max']} on this backbone")
    return kwargs


def _ada(flag: Flags, schedule: str) -> Kwargs:
    kwargs = {"transforms": list(presets.AUGPIPES[flag("augpipe", "bgc")]), "schedule": schedule}
    if schedule != "fixed":
        return kwargs
    if flag("p") is None:
        raise UserError("--aug=fixed needs --p")
    return kwargs | {"p": flag("p")}


def _loss(flag: Flags, preset: Preset, data: DataFacts, augs: list[str]) -> Kwargs:
    if preset.backbone == "projected":
        return {}
    kwargs = {
        "r1_gamma": flag("gamma", preset.gamma),
        "pl_weight": preset.pl_weight,
        "style_mixing_prob": preset.style_mixing_prob,
    }
    if preset.backbone == "insgen":
        views = _ada(
            flag, next((presets.ADA_SCHEDULES[n] for n in augs if n in presets.ADA_SCHEDULES), "adaptive")
        )
        if "diffusion" in augs:
            views.update(schedule="fixed", p=presets.DIFFUSION_VIEW_P)
        queue = max(data.size // presets.INSGEN_QUEUE_DIVISOR, 1)
        kwargs.update(views=views, real_queue=flag("rqs", queue), fake_queue=flag("fqs", queue))
    return kwargs


def _rejection(flag: Flags, batch: int) -> Kwargs:
    ratio = flag("reject_lambda", presets.REJECT_LAMBDA)
    if 0 < Fraction(str(ratio)) * batch < 1:
        raise UserError(
            f"--reject-lambda={ratio:g} of a batch of {batch} is less than one sample, so nothing would "
            "be rejected; raise it or --batch"
        )
    by_score = flag("reject_order", "score") == "score"
    return {"batch_size": batch, "ratio": ratio, "fixed": flag("reject_fixed", False), "by_score": by_score}


def _image_shape(data: DataFacts) -> Kwargs:
    return {"c_dim": data.label_dim, "img_resolution": data.resolution, "img_channels": data.channels}


def _stylegan2_networks(
    flag: Flags, preset: Preset, data: DataFacts, augs: list[str], batch_gpu: int
) -> tuple[Kwargs, Kwargs]:
    common = {
        "channel_base": flag("cbase", preset.cbase),
        "channel_max": flag("cmax", preset.cmax),
        "num_fp16_res": 0 if flag("fp32") else 4,
        "conv_clamp": None if flag("fp32") else 256,
    }
    if common["channel_base"] < data.resolution:
        raise UserError(f"--cbase={common['channel_base']} leaves no channel at {data.resolution} px")
    G = _image_shape(data) | {
        "z_dim": preset.latent_dim,
        "w_dim": preset.latent_dim,
        "mapping_kwargs": {"num_layers": preset.mapping_layers},
        "synthesis_kwargs": common,
    }
    D = _image_shape(data) | common
    D.update(
        c_dim=data.label_dim + ("diffusion" in augs),  # The timestep follows the label.
        architecture=preset.d_architecture,
        block_kwargs={"freeze_layers": flag("freezed", 0)},
        mapping_kwargs={"num_layers": 0} if preset.backbone == "insgen" else {},
        epilogue_kwargs={"mbstd_group_size": largest_divisor(batch_gpu, preset.deviation_group)},
    )
    return G, D


def _projected_networks(
    flag: Flags, preset: Preset, data: DataFacts, augs: list[str]
) -> tuple[Kwargs, Kwargs]:
    common = _image_shape(data) | {"channel_base": flag("cbase", preset.cbase), "channel_max": flag("cmax")}
    noisy = set(augs) & set(presets.NOISE_METHODS)
    D = {
        "features": flag("features", presets.FEATURES),
        "min_resolution": flag("features_res", presets.FEATURES_RESOLUTION),
        "noise_position": flag("d_pos", "first") if noisy else "first",
    }
    return common | {"lite": preset.lite}, common | D


def _describe(given: Mapping[str, Any], data_name: str, ranks: int) -> str:
    """The run folder's name after its number, in the pattern of NVIDIA's tool."""

    def valued(*names: str) -> list[str]:
        return [f"{name}{given[name]:g}" for name in names if name in given]

    cfg, source = preset_name(given), given.get("resume")
    parts = [data_name, *["cond"] * bool(given.get("cond")), *valued("subset")]
    parts += [*["mirror"] * bool(given.get("mirror")), f"auto{ranks}" if cfg == "auto" else cfg]
    parts += [*valued("gamma", "kimg", "batch"), *given.get("aug", ()), *valued("p", "target")]
    parts += [given[name] for name in ("augpipe", "reject") if given.get(name, "none") != "none"]
    if source:
        parts.append(source if source == "noresume" else f"resume{source if source.isalnum() else 'custom'}")
    return "-".join(parts + valued("freezed"))
