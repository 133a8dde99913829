"""Training and scoring from Python. The keywords are the scripts' flags, and are checked by the same code."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dnnlib import UserError, cli, program
from dnnlib.outputs import OPTIONS_FILE
from dnnlib.paths import set_torch_defaults
from frugan.inference.score_flags import score_options
from training.command import carry_out
from training.run import history
from training.settings import own_code
from training.settings.flags import TrainCommand

if TYPE_CHECKING:
    from frugan.model import Model

Method = str | type | partial[Any]  # A name, a class, or a class with its arguments.
Place = str | os.PathLike[str]


@dataclass(frozen=True)
class Run:
    """A run folder, finished or not. It serves wherever a path does."""

    path: Path

    def __post_init__(self) -> None:
        if not (Path(self.path) / OPTIONS_FILE).is_file():
            raise UserError(f"{self.path} is no run folder: it has no {OPTIONS_FILE}")

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    @property
    def stats(self) -> list[dict[str, float]]:
        """For each tick, the mean of each statistic of `stats.jsonl`."""
        return history.ticks(Path(self))

    @property
    def summary(self) -> dict[str, float]:
        """`kimg`, `sec_per_kimg`, `training_minutes`, `mean_p`, `mean_N`, and your own statistics' means."""
        return history.summary(Path(self))

    @property
    def scores(self) -> dict[str, dict[str, float]]:
        """For each scored snapshot, its latest results."""
        scores: dict[str, dict[str, float]] = {}
        for lines in history.metric_lines(Path(self)).values():
            for line in lines:
                scores.setdefault(line["snapshot_pkl"], {}).update(line["results"])
        return scores

    def load(self, device: str = "auto") -> "Model":
        from frugan.model import load

        return load(self, device)


class Stopped(KeyboardInterrupt):
    """A signal ended training early, with the state saved. `run` is None if there was no folder yet."""

    def __init__(self, run: Run | None) -> None:
        super().__init__(f"{run.path} is saved, and can be continued" if run else "nothing was unsaved")
        self.run = run


def train(
    data: Place | None = None,
    *,
    aug: Method | Sequence[Method] | None = None,
    loss: Method | Sequence[Method] | None = None,
    **flags: Any,
) -> Run:
    """Do what `train.py` does: `--run-dir=x --mirror=1` is `run_dir="x", mirror=True`.

    `aug` and `loss` take names, subclasses of `Pipe` and `GANLoss`, and `functools.partial`s of those.
    Bad input raises `UserError`, and an interrupt raises `Stopped` once the state is saved.
    """
    set_torch_defaults()
    from training.run.stopping import Unfinished  # Imports torch.

    with own_code.forgetting_classes(), program.called_from_python():
        methods = {
            flag: [own_code.name_of(each) for each in (value if isinstance(value, list | tuple) else [value])]
            for flag, value in (("aug", aug), ("loss", loss))
            if value is not None
        }
        try:
            folder = carry_out(_checked(TrainCommand("train"), {"data": data} | methods | flags))
        except Unfinished as stop:
            raise Stopped(Run(stop.run_dir.absolute()) if stop.run_dir else None) from None
    assert folder is not None
    return Run(folder.absolute())


def score(network: Place | None = None, **flags: Any) -> dict[str, float]:
    """Do what `calc_metrics.py` does, and return every result by its name, as in `{"fd_dinov2": 512.3}`."""
    from frugan.inference import scoring

    command = click.command()(score_options(lambda **_: None))
    checked = _checked(command, {"network": network} | flags)
    del checked["dry_run"]
    lines = scoring.score(scoring.ScoreOptions(**checked, prints_results=False))
    return {name: value for line in lines for name, value in line["results"].items()}


def _checked(command: click.Command, flags: Mapping[str, Any]) -> dict[str, Any]:
    return cli.parsed(command, list(_arguments(command, flags)))


def _arguments(command: click.Command, flags: Mapping[str, Any]) -> Iterator[str]:
    options: dict[str, Any] = {
        spelling.lstrip("-").replace("-", "_").lower(): option
        for option in command.get_params(click.Context(command))
        for spelling in option.opts
    }
    for name, value in flags.items():
        option = options.get(name.lower())
        if name in ("dry_run", "n", "prefetch", "help", "version"):
            raise UserError(f"{name} is a flag of the script alone")
        if option and option.is_flag:
            yield from option.opts[-1:] if value else ()
        elif value is not None:
            yield f"{option.opts[-1] if option else '--' + name.replace('_', '-')}={_text(value)}"


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_text, value)) or "none"
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
