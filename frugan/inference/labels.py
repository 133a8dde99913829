"""From `--class` to the label that a generator takes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dnnlib import EasyDict, UserError, outputs


class Label(NamedTuple):
    vector: Tensor  # [1, c_dim]
    name: str  # Fit for a file's name.
    text: str = ""  # As `--class` takes it.
    class_index: int | None = None


NO_LABEL = Label(torch.zeros(1, 0), "")


def choose_label(text: str | None, networks: EasyDict) -> Label:
    """A class that is named like a number is found by its name first.

    A file that does not say what its labels were takes an index or a vector.
    """
    c_dim = networks.G_ema.c_dim
    if c_dim == 0:
        if text is not None:
            raise UserError("--class has no effect: this model is unconditional")
        return NO_LABEL
    names = networks.class_names[:c_dim]
    classes = {str(index): index for index in range(c_dim)} | {
        name: index for index, name in enumerate(names)
    }
    if text in classes and not networks.get("label_vectors"):
        return _of_class(classes[text], c_dim, names, networks.get("classes_in_use"))
    if not (networks.get("classes_in_use") or names) and (values := _numbers(text, c_dim)):
        spelled = ",".join(map("{:.9g}".format, values))
        return Label(torch.tensor([values]), outputs.label_of(spelled), spelled)
    if networks.get("label_vectors"):
        example = ",".join(["0.5"] * min(c_dim, 4) + ["…"] * (c_dim > 4))
        raise UserError(f"this model's labels are vectors of {c_dim}: give one as in --class={example}")
    problem = "this model is conditional" if text is None else f"there is no class {text!r}"
    raise UserError(f"{problem}: give --class {_choices(c_dim, names, networks.get('classes_in_use'))}")


def every_class(networks: EasyDict) -> list[Label]:
    """Those that some training image had."""
    c_dim, in_use = networks.G_ema.c_dim, networks.get("classes_in_use")
    if c_dim == 0 or networks.get("label_vectors"):
        lack = "its labels are vectors" if c_dim else "it is unconditional"
        raise UserError(f"--class=all needs a model with classes, and {lack}")
    return [_of_class(index, c_dim, networks.class_names, in_use) for index in in_use or range(c_dim)]


def _of_class(index: int, c_dim: int, names: list[str], in_use: list[int] | None) -> Label:
    name = names[index] if index < len(names) else f"class{index}"
    if in_use is not None and index not in in_use:
        shown = repr(name) if index < len(names) else index
        raise UserError(f"no training image had class {shown}: give --class {_choices(c_dim, names, in_use)}")
    vector = (torch.arange(c_dim) == index).float()[None]
    return Label(vector, outputs.label_of(name), name if index < len(names) else str(index), index)


def _numbers(text: str | None, count: int) -> list[float] | None:
    try:
        values = [float(part) for part in (text or "").split(",")]
    except ValueError:
        return None
    fits = len(values) == count and all(math.isfinite(value) and abs(value) < 1e38 for value in values)
    return values if fits else None


def _choices(c_dim: int, names: list[str], in_use: list[int] | None) -> str:
    def one_of(items: list[str]) -> str:
        return f"one of {', '.join(items[:20])}{', …' * (len(items) > 20)}"

    indices = range(c_dim) if in_use is None else in_use
    numbers = f"an index from 0 to {c_dim - 1}" if len(indices) == c_dim else one_of(list(map(str, indices)))
    named = [names[index] for index in indices if index < len(names)]
    return numbers + (f" or {one_of(named)}" if named else "")
