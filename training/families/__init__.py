"""The families of models, one record each. Nothing else asks which family a run has. No torch here."""

from typing import Any

from dnnlib import UserError, get_obj_by_name
from training.families.family import Family
from training.families.insgen import InsGen
from training.families.projected import Projected
from training.families.quick import Quick
from training.families.stylegan2 import StyleGAN2

FAMILIES: dict[str, Family[Any]] = {
    family.name: family for family in (StyleGAN2(), InsGen(), Projected(), Quick())
}


def by_preset() -> dict[str, Family[Any]]:
    """For each `--cfg`."""
    return {name: family for family in FAMILIES.values() for name in family.presets}


def network_class(kind: str) -> Any:
    if kind not in (known := known_networks()):
        raise UserError(f"unknown network type {kind!r:.60}; Frugan has {', '.join(known)}")
    return get_obj_by_name(known[kind])


def network_kind(network: object) -> str:
    path = f"{type(network).__module__}.{type(network).__name__}"
    return next(kind for kind, known in known_networks().items() if known == path)


def known_networks() -> dict[str, str]:
    """The class of each kind."""
    return dict(network for family in FAMILIES.values() for network in (family.G, family.D))
