"""Frugan keeps NVIDIA's package names, which are common ones. A user's own file can stand in their way."""

import sys
from importlib.util import find_spec
from pathlib import Path

PACKAGES = ("dnnlib", "torch_utils", "training", "metrics", "frugan_core", "dani", "qaddrs")


def require_nothing_hidden() -> None:
    root = Path(__file__).resolve().parents[1]
    for name in PACKAGES:
        spec = sys.modules[name].__spec__ if name in sys.modules else find_spec(name)
        if spec is None:
            continue
        place = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or name))
        if place.resolve() != root / name:
            raise ImportError(
                f"{place} hides Frugan's package `{name}`; rename it, or start Python in another folder"
            )
