"""Which model a run folder stands for."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dnnlib import UserError
from torch_utils import persistence
from training.run import history, run_files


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


def exact_kimg(path: Path) -> float:
    """Of a run's snapshot or state. The name alone may give whole kimg only."""
    with suppress(OSError, UserError, LookupError, TypeError, ValueError):
        if path.suffix == run_files.SUFFIX:
            return float(persistence.read_header(path)["info"]["kimg"])
    return run_files.kimg_of(path.name) or 0
