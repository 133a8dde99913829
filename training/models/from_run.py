"""A model from a run's state, and what the run folder knows that an older snapshot does not."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from dnnlib import EasyDict, UserError
from torch_utils import persistence
from training.dataset import ImageFolderDataset
from training.models import model_info
from training.models.snapshots import network_from
from training.run import checkpoints, history, run_files
from training.settings.config import Config, Experiment

MOST_REREAD = 10_000  # Images. A larger set would hold up every command.


def load_state(path: Path, names: Iterable[str]) -> EasyDict:
    """As `load_snapshot`, from a training state in its run folder."""
    experiment = Config.read(path.parent).experiment
    tensors, header = persistence.load(path, checkpoints.KIND, checkpoints.FORMAT_VERSION)
    info = header.get("info")
    if info is None:  # Format 1 has the classes in the snapshots only.
        snapshot = run_files.snapshots(path.parent)[-1]
        info = persistence.read_header(snapshot)["info"] | {"kimg": run_files.kimg_of(path.name)}
        info |= _missing_from_format_1(experiment, float(tensors["loss.controller.p"]))
    networks = model_info.checked(info, path)
    G, D = (experiment.G_kind, experiment.G_kwargs), (experiment.D_kind, experiment.D_kwargs)
    layout = {"G": (*G, "loss.G."), "D": (*D, "loss.D."), "G_ema": (*G, "G_ema.")}
    networks.update({name: network_from(tensors, *layout[name]) for name in names})
    return networks


def complete_format_1(networks: EasyDict, path: Path) -> None:
    """Such a snapshot lacks its data's hash, its classes in use and DANI's p. Its own run folder has them."""
    with suppress(UserError):
        experiment = Config.read(path.parent).experiment
        for tick in history.ticks(path.parent):
            same_moment = (tick.get("Progress/kimg"), tick.get("Progress/augment"))
            if same_moment == (networks.kimg, networks.augment_p):
                networks.update(_missing_from_format_1(experiment, tick["Progress/overfit_p"]))


def _missing_from_format_1(experiment: Experiment, overfit_p: float) -> dict[str, Any]:
    info = model_info.from_experiment(experiment, overfit_p)
    if experiment.G_kwargs["c_dim"]:
        with suppress(UserError, OSError, ValueError):
            dataset = ImageFolderDataset(**experiment.training_set_kwargs, verify=False)
            if dataset.num_originals <= MOST_REREAD and dataset.content_hash == experiment.training_set_hash:
                info |= model_info.from_labels(dataset)
    return info
