"""From the command line to a checked plan. Nothing is written to a run folder here."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dnnlib import UserError, outputs
from dnnlib.addresses import is_url, without_secrets
from dnnlib.cluster import launched_place
from dnnlib.flags import Kwargs
from dnnlib.paths import user_path
from dnnlib.program import spelling
from dnnlib.sizes import size_in
from training.data import demo, holdout
from training.data.depth import NO_DEEP_IMAGES
from training.data.files import local_data
from training.dataset import ImageFolderDataset
from training.families.family import DataFacts, Machine, Source
from training.settings import continuing, defaults, options
from training.settings.config import OPTIONS_FILE, Config
from training.settings.flags import PATH_FLAGS

DEFAULT_OUTDIR = "training-runs"


@dataclass(frozen=True)
class Plan:
    config: Config
    dataset: ImageFolderDataset
    run_dir: Path | None  # None for a new numbered folder in `outdir`.
    outdir: Path
    continues: bool
    began: float = field(default_factory=time.time)


def make_plan(
    flags: dict[str, Any],
    read_source: Callable[[str], Source],
    machine: Callable[[], Machine],
    verify: bool = True,
) -> Plan:
    """The two functions need torch, so they are called only if need be. `verify` reads every image."""
    given = {name: _plain(name, value) for name, value in flags.items() if value is not None}
    outdir, run_dir = (user_path(given.pop(n)) if n in given else None for n in ("outdir", "run_dir"))
    if outdir and run_dir:
        raise UserError("--outdir conflicts with --run-dir, which names the run folder itself")

    source = user_path(without_secrets(given.get("resume", os.devnull)))
    if source.is_dir() and (run_dir is None or source.resolve() == run_dir.resolve()):
        if outdir and outdir.resolve() != source.resolve().parent:
            raise UserError(
                f"--resume={source} continues that run in place, so --outdir would have no effect; "
                "to fine-tune from it, name one of its snapshots"
            )
        del given["resume"]
        stored = Config.read(source)
        config, dataset = continuing.checked(
            source, stored, continuing.inherited(source, stored, given) | given, verify
        )
        return Plan(config, dataset, source, source.parent, continues=True)
    if run_dir and (run_dir / OPTIONS_FILE).exists():
        stored = Config.read(run_dir)
        config, dataset = continuing.checked(run_dir, stored, stored.chosen | given, verify)
        return Plan(config, dataset, run_dir, run_dir.parent, continues=True)
    if verify and run_dir and _is_first_rank():
        outputs.claim_run_folder(run_dir)
    return Plan(
        *_start(given, read_source, machine, verify), run_dir, outdir or Path(DEFAULT_OUTDIR), continues=False
    )


def _plain(name: str, value: Any) -> Any:
    """As it will come back from JSON, and valid from any working directory."""
    if value == "" and isinstance(value, str):
        raise UserError(f"{spelling(name)} is empty")
    if name in ("data", "metrics_data"):
        return str(local_data(value))
    if name in PATH_FLAGS or (name == "resume" and not is_url(value) and user_path(value).exists()):
        return str(user_path(value).absolute())
    if name == "aug" and not value:
        return ["noaug"]
    return list(value) if isinstance(value, tuple) else value


def _is_first_rank() -> bool:
    place = launched_place()
    return place is None or place.rank == 0


def _start(
    given: Kwargs, read_source: Callable[[str], Source], machine: Callable[[], Machine], verify: bool
) -> tuple[Config, ImageFolderDataset]:
    chosen = defaults.preset_for_machine(given, machine)
    kwargs: Kwargs = {
        "path": given.get("data") or str(demo.pictures()),
        "resolution": given.get("resolution"),
        "use_labels": given.get("cond", False),
        "max_size": given.get("subset"),
        "xflip": given.get("mirror", False),
        "random_seed": given.get("seed", 0),
        "num_channels": None,
        "value_range": given.get("range"),
    }
    source = None
    if location := options.finetune_source(given):
        source = read_source(location)
        G = source.architecture.G
        kwargs.update(
            resolution=kwargs["resolution"] or size_in(G).resolution, num_channels=G["img_channels"]
        )

    def configure(dataset: ImageFolderDataset, content_hash: str) -> Config:
        shape = {"resolution": dataset.resolution, "num_channels": dataset.num_channels}
        data = DataFacts(
            dataset.name,
            kwargs | shape | {"value_range": dataset.value_range},
            content_hash,
            len(dataset),
            dataset.size,
            dataset.num_channels,
            dataset.label_dim,
        )
        execution = options.resolve_execution(given, dataset.resolution, options.ranks_of(given))
        return Config(options.resolve_experiment(given, data, execution, source), execution, given, chosen)

    # A glance is enough to check the flags, which should not wait for every image to be decoded.
    dataset = ImageFolderDataset(**kwargs, verify=False)
    if source is None:
        chosen |= defaults.resolution_for_machine(given | chosen, dataset, machine)
    given = given | chosen
    if "resolution" in chosen:
        kwargs["resolution"] = chosen["resolution"]
        dataset = ImageFolderDataset(**kwargs, verify=False)
    if count := given.get("holdout"):  # Any will do until the images have been read.
        if count >= len(dataset.whole()):
            raise UserError(
                f"--holdout={count} would leave none of the {len(dataset.whole())} images to train on"
            )
        dataset = ImageFolderDataset(**kwargs, verify=False, held_out=range(count))
    try:
        config = configure(dataset, "")
    except UserError as error:
        if "cfg" not in chosen:
            raise
        raise UserError(
            f"{error}. On a CPU the default is --cfg={chosen['cfg']}; NVIDIA's is --cfg=auto"
        ) from error
    if verify:
        if count:  # At one size, so that runs of any size hold out the same images.
            small: Kwargs = kwargs | {"resolution": holdout.RESOLUTION}
            every = ImageFolderDataset(**small).whole()
            kwargs["held_out"] = holdout.choose(every.image, len(every), count)
        dataset = ImageFolderDataset(**kwargs)
        if "range" in given and not dataset.has_deep_images:
            raise UserError(NO_DEEP_IMAGES)
        config = configure(dataset, dataset.content_hash)
    return config, dataset
