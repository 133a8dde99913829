"""Which model a run folder stands for, and what the folder knows that an older snapshot does not."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from dnnlib import EasyDict, UserError
from torch_utils import persistence
from training import checkpoints, history, model_info, run_files
from training.config import Config
from training.snapshots import network_from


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
    found.sort(key=lambda candidate: -_kimg(candidate[0]))  # Stable, so a snapshot precedes its state.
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
        info |= model_info.from_experiment(experiment, float(tensors["loss.controller.p"]))
    networks = model_info.checked(info, path)
    G, D = (experiment.G_kind, experiment.G_kwargs), (experiment.D_kind, experiment.D_kwargs)
    layout = {"G": (*G, "loss.G."), "D": (*D, "loss.D."), "G_ema": (*G, "G_ema.")}
    networks.update({name: network_from(tensors, *layout[name]) for name in names})
    return networks


def complete_format_1(networks: EasyDict, path: Path) -> None:
    """Such a snapshot lacks its data's hash and DANI's p. A folder whose log shows it has both."""
    with suppress(UserError):
        experiment = Config.read(path.parent).experiment
        for tick in history.ticks(path.parent):
            same_moment = (tick.get("Progress/kimg"), tick.get("Progress/augment"))
            if same_moment == (networks.kimg, networks.augment_p):
                networks.update(model_info.from_experiment(experiment, tick["Progress/overfit_p"]))


def _kimg(path: Path) -> float:
    """A snapshot's name may give whole kimg only."""
    header: dict[str, Any] = {}
    with suppress(OSError, UserError):
        header = persistence.read_header(path) if path.suffix == run_files.SUFFIX else {}
    with suppress(LookupError, TypeError, ValueError):
        return float(header["info"]["kimg"])
    return run_files.kimg_of(path.name) or 0
