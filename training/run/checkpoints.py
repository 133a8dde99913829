"""The training state: all that is needed to continue exactly. The newest two are kept."""

from typing import Any

import torch

from dnnlib import UserError
from torch_utils import distributed, persistence
from training.run import history, run_files
from training.run.choice import exact_kimg
from training.run.ledger import Ledger
from training.run.run_folder import RunFolder
from training.step.trainer import Trainer

KIND = "Frugan training state"
FORMAT_VERSION = 2
KEPT = 2


class Diverged(UserError):
    """A weight is not finite."""


def require_finite(trainer: Trainer) -> None:
    """All ranks hold the same weights, so all reach the same verdict."""
    weights = {name: tensor for name, tensor in trainer.tensors().items() if not name.startswith("adam.")}
    buffers = dict(trainer.loss.named_buffers("loss"))  # A running minimum may start at infinity.
    checks = (~each.isnan() if name in buffers else each.isfinite() for name, each in weights.items())
    finite = torch.stack([each.all() for each in checks]).tolist()
    if not all(finite):
        raise Diverged(
            f"training diverged by {trainer.images_shown / 1000:g} kimg: "
            f"{list(weights)[finite.index(False)].removeprefix('loss.')} is not finite. The last good state "
            "is intact; continue with --precision=fp32, or start again with a lower --glr and --dlr"
        )


def save(trainer: Trainer, ledger: Ledger, folder: RunFolder, info: dict[str, Any]) -> None:
    """All ranks call this together. With a snapshot's `info`, the state can stand in for one."""
    trainer.stats.synchronise()
    require_finite(trainer)
    if not folder.writer:
        return
    header = {"iteration": trainer.iteration, "ledger": ledger.to_header(), "stats": trainer.stats.totals}
    path = folder.path / run_files.state_name(trainer.images_shown)
    persistence.save(path, KIND, FORMAT_VERSION, trainer.tensors(), header | {"info": info})
    for old in [other for other in run_files.states(folder.path) if other <= path][:-KEPT]:
        old.unlink()


def restore(trainer: Trainer, folder: RunFolder) -> Ledger | None:
    """Load the newest whole state into `trainer`. None if the run never took a step that counted.

    Rank 0 reads and the others receive, so only its machine needs the run folder's latest files.
    """
    header = distributed.broadcast_object(_read_newest(trainer, folder) if folder.writer else None)
    if header is None:
        return None
    distributed.broadcast_(trainer.tensors().values())
    trainer.iteration, trainer.stats.totals = header["iteration"], header["stats"]
    return Ledger.from_header(header["ledger"])


def _read_newest(trainer: Trainer, folder: RunFolder) -> dict[str, Any] | None:
    paths = run_files.states(folder.path)[::-1]
    for index, path in enumerate(paths):
        try:
            tensors, header = persistence.load(path, KIND, FORMAT_VERSION)
        except persistence.DamagedFile:
            continue
        for damaged in paths[:index]:
            folder.say(f"{damaged.name} is truncated or damaged; falling back to {path.name}")
            damaged.rename(damaged.with_suffix(".damaged"))
        if index:
            _set_aside_later_snapshots(folder, run_files.kimg_of(path.name) or 0)
        trainer.load_tensors(tensors)
        return header
    if paths or run_files.snapshots(folder.path) or (folder.path / history.STATS).exists():
        cause = "every training state is truncated or damaged" if paths else "there is no training state"
        raise UserError(
            f"{folder.path} cannot continue: {cause}. To fine-tune in a new run, give --resume a snapshot"
        )
    return None


def _set_aside_later_snapshots(folder: RunFolder, kimg: float) -> None:
    """They would pass for the run's model, though it is now an earlier one."""
    for snapshot in run_files.snapshots(folder.path):
        if exact_kimg(snapshot) > kimg:
            snapshot.replace(aside := snapshot.with_stem(f"{snapshot.stem}-abandoned"))
            (folder.path / run_files.samples_name(snapshot.name)).unlink(missing_ok=True)
            folder.say(f"{snapshot.name} is later than that, and is now {aside.name}")
