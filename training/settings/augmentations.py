"""From `--aug` and its flags to a list of pipes with their arguments."""

from typing import Any

from dnnlib import UserError
from dnnlib.flags import Kwargs
from training.augment.catalogue import (
    ADA_SCHEDULES,
    DIFFAUGMENT_POLICY,
    DIFFUSION_CUTOUT_RATIO,
    NOISE_METHODS,
    PIPES,
    ada_arguments,
)
from training.families.family import Family, Preset, Request
from training.settings.own_names import is_own


def names_in(names: list[str] | None, preset: Preset, family: Family[Any]) -> list[str]:
    """The pipes that `--aug` stands for, in order."""
    if names is None:
        return list(preset.aug)
    spelled, built_in = f"--aug={','.join(names)}", [name for name in names if not is_own(name)]
    for name in built_in:
        if name != "noaug" and name not in PIPES:
            raise UserError(
                f"--aug has no {name!r}; choose from noaug, {', '.join(PIPES)}, or give MODULE:CLASS"
            )
    if len(set(names)) < len(names) or len(set(names) & set(ADA_SCHEDULES)) > 1:
        raise UserError(f"{spelled} names one augmentation twice (ada, fixed and linear are all ADA)")
    if "noaug" in names and set(built_in) - {"noaug", *NOISE_METHODS}:
        raise UserError(f"{spelled} conflicts with itself: only dani or diffusion can follow noaug")
    if len(names) == 1 and names[0] in NOISE_METHODS:
        return [*preset.aug, *names]
    names = [name for name in names if name != "noaug"]
    if names != sorted(names, key=lambda name: name in family.noise and family.noise[name]["on_features"]):
        raise UserError(f"{spelled}: this --cfg adds noise to feature maps, so that must come last")
    return names


def pipes(family: Family[Any], request: Request[Any]) -> list[Kwargs]:
    """Each with its `class_name`. That of the user's own holds the arguments too."""
    return [
        {"class_name": name}
        if is_own(name)
        else {"class_name": PIPES[name]}
        | _arguments(name, family, request)
        | family.pipe_arguments(name, request)
        for name in request.augs
    ]


def _arguments(name: str, family: Family[Any], request: Request[Any]) -> Kwargs:
    flag = request.flag
    if name in ADA_SCHEDULES:
        return ada_arguments(flag, ADA_SCHEDULES[name])
    if name == "diffaug":
        policy = flag("diffaugment", DIFFAUGMENT_POLICY)
        if not policy or set(policy) - set(DIFFAUGMENT_POLICY):
            raise UserError(f"--DiffAugment takes one or more of {', '.join(DIFFAUGMENT_POLICY)}")
        cutout = DIFFUSION_CUTOUT_RATIO if "diffusion" in request.augs else request.preset.cutout_ratio
        return {"policy": ",".join(policy), "cutout_ratio": cutout}
    kwargs = dict(family.noise[name])
    if name == "gauss":
        return kwargs | {"sigma": flag("gauss_sd", kwargs["sigma"])}
    kwargs.update(sigma=flag("noise_sd", kwargs["sigma"]), beta_end=flag("beta_end", kwargs["beta_end"]))
    if flag("ts_dist"):
        kwargs["priority"] = flag("ts_dist") == "priority"
    if name == "dani":
        kwargs.update(fixed_p=flag("dani_p"), fixed_steps=flag("dani_t"))
        if flag("dani_t", 0) > kwargs["t_max"]:
            raise UserError(f"--dani-t can be at most {kwargs['t_max']} with this --cfg")
    return kwargs
