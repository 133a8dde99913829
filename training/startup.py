"""What each rank does around the loop: build and check everything, open the run folder, and report."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor

from dnnlib import UserError, outputs
from dnnlib.util import without_secrets
from torch_utils import distributed
from torch_utils.launch import launch
from training import checkpoints, demo, disk, finetune, history, options, run_files, training_set
from training.acceleration import accelerate, tune_backend
from training.checkpoints import Ledger
from training.config import OPTIONS_FILE, Config
from training.loader import BatchLoader
from training.planning import Plan
from training.report import page
from training.report.keeper import ReportKeeper
from training.run_folder import RunFolder, create_numbered
from training.scorer import Scorer
from training.snapshot_keeper import SnapshotKeeper
from training.stopping import StopRequest, leave_unfinished
from training.trainer import Trainer, build_networks
from training.training_loop import training_loop


def start(plan: Plan, scorer: type[Scorer]) -> None:
    execution = plan.config.execution
    launch(_run_rank, plan, scorer, processes=execution.num_gpus, device=execution.device)


def prefetch(plan: Plan, scorer: type[Scorer]) -> None:
    """A model to fine-tune is in the cache already: planning opened it."""
    experiment = plan.config.experiment
    paths = scorer.prefetch(plan.config.execution) if plan.config.execution.metrics else []
    if "features" in experiment.D_kwargs and not (experiment.features_weights or experiment.finetune_from):
        from training.networks.backbone import prefetch_features  # Imports timm.

        paths.append(prefetch_features(experiment.D_kwargs["features"]))
    print(*[f"Ready: {path}" for path in paths], "This run needs no network from here on.", sep="\n")


def _run_rank(device: torch.device, plan: Plan, scorer_class: type[Scorer]) -> None:
    config, dataset, stop = plan.config, plan.dataset, StopRequest()
    experiment, execution = config.experiment, config.execution
    tune_backend(execution)

    def draw_labels(count: int) -> Tensor:
        return torch.from_numpy(dataset.labels(torch.randint(len(dataset), (count,)).numpy()))

    with stop.listening(), _explaining_memory(config):
        # All that can refuse the run comes before the run folder exists.
        networks = build_networks(experiment)
        has_state = plan.run_dir is not None and bool(run_files.states(plan.run_dir))
        notes = [] if distributed.broadcast_object(has_state) else _initialise(config, networks)
        trainer = Trainer(config, networks, device, draw_labels)
        scorer = scorer_class(config, dataset, device) if execution.metrics else None
        share = {"rank": distributed.rank(), "world_size": distributed.world_size()}
        loader = BatchLoader(
            dataset,
            experiment.batch_size,
            **share,
            seed=experiment.random_seed,
            device=device,
            workers=execution.workers,
        )
        with loader, _open_folder(plan, trainer) as folder:
            with stop.deferred():
                ledger = checkpoints.restore(trainer, folder)
                fresh, ledger = ledger is None, ledger or Ledger()
                if folder.writer and trainer.images_shown < execution.total_images:
                    notes.append(disk.require_room(trainer, folder.path))
                folder.replace(OPTIONS_FILE, config.to_json())  # First, since it makes the folder a run's.
                if folder.writer:
                    folder.replace(training_set.FILE, training_set.record(dataset, folder.path))
                folder.rewind(ledger.log_lengths, trainer.images_shown, ledger.is_settled)
                for line in [*_introduction(plan, trainer, folder, fresh), *notes]:
                    folder.say(line)
                snapshots = SnapshotKeeper(trainer, dataset, folder, ledger, scorer)
                if fresh:
                    snapshots.write_first_pictures()
                    checkpoints.save(trainer, ledger, folder, snapshots.info())
            finished = False
            if not stop.agreed():
                if trainer.images_shown < execution.total_images:
                    trainer.begin(*loader.batch(trainer.images_shown))
                    accelerate(trainer, folder.say)
                report = ReportKeeper(trainer, dataset, folder, ledger, snapshots.grid)
                try:
                    finished = training_loop(trainer, loader, folder, ledger, snapshots, report, stop)
                except checkpoints.Diverged as error:
                    report.write_failure(str(error))
                    raise
            for line in _farewell(plan, trainer, folder, ledger, finished):
                folder.say(line)
            stop.agreed()  # No rank leaves before the state is saved, since a launcher would kill the rest.
    if not finished:
        leave_unfinished()


def _initialise(config: Config, networks: dict[str, torch.nn.Module]) -> list[str]:
    """Load what a new run starts from, and return log lines about it."""
    experiment = config.experiment
    if config.flags.get("freezed", 0) > (layers := getattr(networks["D"], "num_conv_layers", 0)):
        raise UserError(f"--freezed={config.flags['freezed']}, but D has {layers} layers that can be frozen")
    if experiment.finetune_from:
        notes = list(finetune.load_weights(experiment.finetune_from, networks))
        return [
            f"Fine-tuning from {without_secrets(experiment.finetune_from)}: kimg, p and Adam start afresh",
            *notes,
        ]
    if load_features := getattr(networks["D"], "load_features", None):
        load_features(Path(experiment.features_weights) if experiment.features_weights else None)
    return []


@contextmanager
def _open_folder(plan: Plan, trainer: Trainer) -> Iterator[RunFolder]:
    writer, path = distributed.rank() == 0, plan.run_dir
    if writer and not plan.continues:
        disk.require_room(trainer, path or plan.outdir / "new")
    if writer and path is None:
        path = create_numbered(plan.outdir, plan.config.experiment.description)
    with RunFolder(Path(distributed.broadcast_object(str(path))), writer) as folder:
        if writer and not plan.continues:
            outputs.claim_run_folder(folder.path)  # Again, now that no other job can write there.
        try:
            yield folder
        except UserError as error:
            with suppress(UserError):  # The error may be a full disk.
                if (folder.path / OPTIONS_FILE).exists():
                    folder.log(f"Error: {error}")
            raise


@contextmanager
def _explaining_memory(config: Config) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "allocate memory" not in str(
            error
        ):
            raise
        smaller = options.smaller_pass(config.experiment, config.execution)
        remedy = f"--batch-gpu={smaller}" if smaller else "a lower --resolution or --cbase"
        raise UserError(f"out of memory at --batch-gpu={config.execution.batch_gpu}; try {remedy}") from error


def _introduction(plan: Plan, trainer: Trainer, folder: RunFolder, fresh: bool) -> Iterator[str]:
    experiment, execution = trainer.experiment, trainer.execution
    if "data" not in plan.config.flags:
        yield f"No --data given, so this is the built-in demo: {demo.COUNT} faces that Frugan draws itself"
    kimg = trainer.images_shown / 1000
    yield f"Starting {folder.path}" if fresh else f"Continuing {folder.path} from {kimg:g} kimg"
    yield from plan.dataset.describe()
    sizes = {name: sum(p.numel() for p in trainer.networks[name].parameters()) for name in "GD"}
    yield (
        f"G has {sizes['G']:,} parameters and D {sizes['D']:,}; batch {experiment.batch_size} as "
        f"{execution.batch_gpu} per pass on {execution.num_gpus} {trainer.device.type} "
        f"process{'es' * (execution.num_gpus > 1)}, in {trainer.precision}, to {execution.total_kimg:g} kimg"
    )


def _farewell(
    plan: Plan, trainer: Trainer, folder: RunFolder, ledger: Ledger, finished: bool
) -> Iterator[str]:
    kimg, resume = trainer.images_shown / 1000, shlex.quote(f"--resume={folder.path}")
    program = "frugan-train" if Path(sys.argv[0]).name == "frugan-train" else "python train.py"
    status = history.status(folder.path) if folder.writer else {}
    trouble = status.get("trouble") or ""
    if not finished:
        yield f"Stopped at {kimg:g} kimg, with the state saved. To continue: {program} {resume}"
    elif "diverged" in trouble:
        yield f"Ended at {kimg:g} kimg, with a model of no use"
    else:
        yield f"Finished at {kimg:g} kimg. To train longer: {program} {resume} --kimg={2 * kimg:g}"
    newest = ledger.newest_snapshot
    if folder.writer and (best := history.best(folder.path)) and best["scored_up_to"] == newest:
        yield f"Best by {best['metric']}: {folder.path / best['snapshot']}"
    if newest and (folder.path / run_files.samples_name(newest)).exists():
        if ledger.interim_is_newest:
            yield f"Snapshot, until the next one replaces it: {folder.path / newest}"
        yield f"Samples: {folder.path / run_files.samples_name(newest)}"
        yield f"Report: {folder.path / page.FILE}"
    if finished and "data" not in plan.config.flags:
        yield f"For your own photos: {program} --data=PHOTOS --mirror=1 --aug=dani --reject=qaddrs"
    if trouble:
        yield trouble
