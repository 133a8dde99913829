"""A run's settings, after the preset and the flags are resolved, and their file."""

import json
import sys
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from dnnlib import UserError, program
from dnnlib.addresses import without_secrets
from dnnlib.flags import Kwargs
from dnnlib.outputs import OPTIONS_FILE
from training import families

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Experiment:
    """What is trained. None of it changes when a run continues."""

    description: str
    training_set_kwargs: Kwargs
    training_set_hash: str
    family: str
    G_kind: str
    G_kwargs: Kwargs
    D_kind: str
    D_kwargs: Kwargs
    loss_classes: list[str]  # Combined by inheritance, the first foremost.
    loss_kwargs: Kwargs
    augment_kwargs: list[Kwargs]  # Each with a `class_name`.
    own_sources: dict[str, dict[str, str]]  # For each class of the user's own, its source by module.
    batch_size: int
    G_lr: float
    D_lr: float
    ema_kimg: float
    ema_rampup: float | None
    ada_target: float
    ada_kimg: float
    adaptive: bool  # Whether anything follows the controller's p.
    random_seed: int
    finetune_from: str | None


@dataclass(frozen=True)
class Execution:
    """How long it trains, on what, and what it writes. A continued run may change any of it."""

    total_kimg: float | None  # None until `minutes` has been measured.
    minutes: float | None
    kimg_per_tick: float
    snapshot_ticks: int
    keep: int | None
    metrics: list[str]
    metrics_data: str | None
    metrics_kwargs: Kwargs
    num_gpus: int  # Ranks over all machines.
    batch_gpu: int
    device: str
    precision: str
    compile: str
    workers: int
    cudnn_benchmark: bool
    allow_tf32: bool

    @property
    def total_images(self) -> int:
        return sys.maxsize if self.total_kimg is None else max(round(self.total_kimg * 1000), 1)


@dataclass(frozen=True)
class Config:
    experiment: Experiment
    execution: Execution
    flags: Kwargs  # Those that the user gave, and those chosen to suit the machine.
    chosen: Kwargs = field(default_factory=dict)  # The latter.

    def to_json(self) -> str:
        flat: Kwargs = {"format_version": FORMAT_VERSION, "versions": program.versions()}
        flat |= asdict(self.experiment) | asdict(self.execution)
        flags = dict(self.flags)
        for table, name in ((flat, "finetune_from"), (flags, "resume")):
            if table.get(name):
                table[name] = without_secrets(table[name])
        return json.dumps(flat | {"flags": flags, "chosen": self.chosen}, indent=2) + "\n"

    @staticmethod
    def read(run_dir: Path) -> "Config":
        path = run_dir / OPTIONS_FILE
        try:
            flat = json.loads(path.read_bytes())
            if flat["format_version"] > FORMAT_VERSION:
                raise UserError(f"{path} was written by a later Frugan; upgrade to continue this run")
            if flat["format_version"] == 1:  # It scaled each image of more than 8 bits by its type.
                flat["training_set_kwargs"] = {"value_range": "full"} | flat["training_set_kwargs"]
            if "family" not in flat:
                by_loss = {family.loss: name for name, family in families.FAMILIES.items()}
                flat |= {"family": by_loss[flat["loss_classes"][-1]], "own_sources": {}}
            flat.setdefault("minutes", None)
            return Config(
                Experiment(**{each.name: flat[each.name] for each in fields(Experiment)}),
                Execution(**{each.name: flat[each.name] for each in fields(Execution)}),
                flat["flags"],
                dict(flat.get("chosen", {})),
            )
        except (OSError, ValueError, RecursionError) as error:
            raise UserError(f"cannot read {path}: {error}") from error
        except (LookupError, TypeError) as error:
            raise UserError(
                f"{path} is not from a Frugan run (it lacks {error}); "
                "to fine-tune, give --resume a model file"
            ) from error
