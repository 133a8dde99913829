"""Frugan from Python: `train`, `load` and `score`, and the classes that your own methods subclass."""

import importlib
from typing import TYPE_CHECKING, Any

from frugan.hiding import require_nothing_hidden

require_nothing_hidden()

from dnnlib import UserError  # noqa: E402
from dnnlib.program import VERSION  # noqa: E402

if TYPE_CHECKING:
    from frugan.api import Run, Stopped, score, train
    from frugan.model import Model, load
    from frugan_core.loss import Batch, GANLoss, Learner, Phase
    from frugan_core.pipe import Pipe

__version__ = VERSION
__all__ = [
    "Batch",
    "GANLoss",
    "Learner",
    "Model",
    "Phase",
    "Pipe",
    "Run",
    "Stopped",
    "UserError",
    "load",
    "score",
    "train",
]

#: Imported at their first use, since the scripts' `--help` passes through here and must not wait for torch.
_HOMES = {
    "frugan.api": ("Run", "Stopped", "score", "train"),
    "frugan.model": ("Model", "load"),
    "frugan_core.loss": ("Batch", "GANLoss", "Learner", "Phase"),
    "frugan_core.pipe": ("Pipe",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'frugan' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
