"""What a model file says besides its networks. People share these files, so none of it is private."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dnnlib import EasyDict, UserError
from training.augment.catalogue import PIPES
from training.data.labels import MAX_CLASSES
from training.dataset import ImageFolderDataset
from training.settings.config import Experiment

MAX_TEXT = 4096
MAX_NAMES_LENGTH = 10_000_000  # Of all class names together.
MAX_SETTINGS = 100


def describe(
    experiment: Experiment, dataset: ImageFolderDataset, kimg: float, status: Mapping[str, float]
) -> dict[str, Any]:
    return {
        "kimg": kimg,
        "augment_p": status["Progress/augment"],
        **from_labels(dataset),
        **from_experiment(experiment, status["Progress/overfit_p"]),
    }


def from_labels(dataset: ImageFolderDataset) -> dict[str, Any]:
    in_use = dataset.classes_in_use
    return {"class_names": dataset.class_names, "classes_in_use": in_use, "label_vectors": in_use is None}


def from_experiment(experiment: Experiment, overfit_p: float) -> dict[str, Any]:
    """At t = 0, DANI shows D (1 + p) x: `input_gains` are that factor on pixels and on features."""
    gains = [1.0, 1.0]
    for pipe in experiment.augment_kwargs:
        if pipe["class_name"] == PIPES["dani"]:
            gains[pipe["on_features"]] = 1 + (overfit_p if pipe["fixed_p"] is None else pipe["fixed_p"])
    return {
        "training_set_kwargs": without_path(experiment.training_set_kwargs),
        "training_set_hash": experiment.training_set_hash,
        "input_gains": gains,
    }


def without_path(training_set_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in training_set_kwargs.items() if name != "path"}


def checked(content: Mapping[str, Any], path: Path) -> EasyDict:
    """Each of `ENTRIES` from a file's content: None if it is absent, but for `class_names`."""
    info = EasyDict({name: content.get(name) for name in ENTRIES})
    if isinstance(settings := info.training_set_kwargs, dict) and len(settings) <= MAX_SETTINGS:
        # A fork's own settings may be anything, and are of no use here.
        info.training_set_kwargs = {
            name: value for name, value in settings.items() if name in SETTINGS or _is_scalar(value)
        }
    for name, is_valid in ENTRIES.items():
        if info[name] is not None and not is_valid(info[name]):
            raise UserError(f"{path} is not a valid model: its `{name}` has the wrong form or size")
    info.class_names = list(info.class_names or [])
    return info


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e39


def _is_whole(value: Any) -> bool:
    return isinstance(value, int) and 0 <= value < 2**63


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and len(value) <= MAX_TEXT


def _is_scalar(value: Any) -> bool:
    return value is None or _is_number(value) or _is_text(value)


def _is_list(value: Any, of: Callable[[Any], bool]) -> bool:
    return isinstance(value, list | tuple) and len(value) <= MAX_CLASSES and all(map(of, value))


def _is_pair(value: Any) -> bool:
    return _is_list(value, _is_number) and len(value) == 2


def _are_settings(value: Any) -> bool:
    if not (isinstance(value, dict) and len(value) <= MAX_SETTINGS):
        return False
    return all(value.get(name) is None or is_valid(value[name]) for name, is_valid in SETTINGS.items())


SETTINGS: dict[str, Callable[[Any], bool]] = {
    "path": _is_text,
    "max_size": _is_whole,
    "random_seed": _is_whole,
    "held_out": lambda places: _is_list(places, _is_whole),
    "value_range": lambda value: value == "full" or (_is_pair(value) and value[0] < value[1]),
}
ENTRIES: dict[str, Callable[[Any], bool]] = {
    "kimg": _is_number,
    "augment_p": _is_number,
    "class_names": lambda names: _is_list(names, _is_text) and sum(map(len, names)) <= MAX_NAMES_LENGTH,
    "classes_in_use": lambda classes: _is_list(classes, _is_whole),
    "label_vectors": _is_whole,
    "training_set_kwargs": _are_settings,
    "training_set_hash": _is_text,
    "input_gains": _is_pair,
}
