"""Which model a run folder stands for, and what the folder knows that an older snapshot does not."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from dnnlib import EasyDict, UserError
from torch_utils import persistence
from training import checkpoints, history, model_info, run_files
from training.config import Config, Experiment
from training.dataset import ImageFolderDataset
from training.snapshots import exact_kimg, network_from

MOST_REREAD = 10_000  # Images. A larger set would hold up every command.


def candidates(folder: Path) -> Iterator[tuple[Path, str]]:
    """The files that hold the run's model, each with the reason. The later ones serve if it is damaged."""
    snapshots = run_files.snapshots(folder, f"{run_files.SUFFIX}|.pkl")
    states = [path for path in reversed(run_files.states(folder)) if run_files.kimg_of(path.name)]
    if not snapshots and not states:
        runs = sorted(path.parent for path in folder.glob(f"*/{run_files.SNAPSHOT_PREFIX}*"))
        hint = f"; name one run, such as {runs[-1]}" if runs else ""
        raise UserError(f"{folder} holds no {run_files.SNAPSHOT_PREFIX}* file{hint}")
    found = [(path, "the newest snapshot") for path in snapshots[-1:]]
    found += [(path, "the last saved state") for path in states]
    found.sort(key=lambda candidate: -exact_kimg(candidate[0]))  # Stable, so a snapshot precedes its state.
    newest, reason = found[0]
    if best := history.best(folder):
        score = f"{best['metric']} {best['value']:.4g}"
        if folder / best["snapshot"] not in snapshots:
            found[0] = newest, f"{reason}, since the best, {best['snapshot']}, is gone"
        elif newest.name == best["scored_up_to"]:
            yield folder / best["snapshot"], f"the best snapshot ({score})"
        else:
            found[0] = newest, f"{reason}, which was not scored against {best['snapshot']} ({score})"
    yield from found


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
