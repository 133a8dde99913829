"""What each rank does around the loop: build and check everything, open the run folder, and report."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor

from dnnlib import UserError
from torch_utils import distributed
from torch_utils.launch import launch
from training import checkpoints, demo, finetune, options
from training.acceleration import accelerate, tune_backend
from training.checkpoints import Ledger
from training.config import OPTIONS_FILE, Config
from training.loader import BatchLoader
from training.planning import Plan
from training.report import page
from training.report.keeper import ReportKeeper
from training.run_folder import RunFolder, create_numbered
from training.scorer import Scorer
from training.snapshot_keeper import SnapshotKeeper, stamp_of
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
        has_state = plan.run_dir is not None and any(plan.run_dir.glob(checkpoints.PATTERN))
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
        with loader, _open_folder(plan) as folder:
            with stop.deferred():
                ledger = checkpoints.restore(trainer, folder)
                fresh, ledger = ledger is None, ledger or Ledger()
                folder.rewind(ledger.log_lengths, trainer.images_shown, ledger.is_settled)
                folder.replace(OPTIONS_FILE, config.to_json())
                for line in [*_introduction(plan, trainer, folder, fresh), *notes]:
                    folder.say(line)
                snapshots = SnapshotKeeper(trainer, dataset, folder, ledger, scorer)
                if fresh:
                    snapshots.write_first_pictures()
                    checkpoints.save(trainer, ledger, folder)
            finished = False
            if not stop.agreed():
                if trainer.images_shown < execution.total_images:
                    trainer.begin(*loader.batch(trainer.images_shown))
                    accelerate(trainer, folder.say)
                finished = training_loop(
                    trainer, loader, folder, ledger, snapshots, ReportKeeper(trainer, dataset, folder), stop
                )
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
        return [f"Fine-tuning from {experiment.finetune_from}: kimg, p and Adam start afresh", *notes]
    if load_features := getattr(networks["D"], "load_features", None):
        load_features(Path(experiment.features_weights) if experiment.features_weights else None)
    return []


@contextmanager
def _open_folder(plan: Plan) -> Iterator[RunFolder]:
    writer, path = distributed.rank() == 0, plan.run_dir
    if writer and path is None:
        path = create_numbered(plan.outdir, plan.config.experiment.description)
    with RunFolder(Path(distributed.broadcast_object(str(path))), writer) as folder:
        taken = (folder.path / OPTIONS_FILE).exists() or checkpoints.has_progress(folder)
        if writer and taken and not plan.continues:
            raise UserError(f"{folder.path} holds another run's files; name another folder")
        try:
            yield folder
        except UserError as error:
            with suppress(UserError):  # The error may be a full disk.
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
        now = config.execution.batch_gpu
        remedy = (
            f"--batch-gpu={options.largest_divisor(now, now // 2)}" if now > 1 else "a lower --resolution"
        )
        raise UserError(f"out of memory at --batch-gpu={now}; try {remedy}") from error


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
    if not finished:
        yield f"Stopped at {kimg:g} kimg, with the state saved. To continue: {program} {resume}"
        return
    yield f"Finished at {kimg:g} kimg. To train longer: {program} {resume} --kimg={2 * kimg:g}"
    if ledger.best:
        yield f"Best by {ledger.best['metric']}: {folder.path / ledger.best['snapshot']}"
    if ledger.last_snapshot:
        yield f"Samples: {folder.path / f'fakes{stamp_of(ledger.last_snapshot)}.png'}"
        yield f"Report: {folder.path / page.FILE}"
    if "data" not in plan.config.flags:
        yield f"For your own photos: {program} --data=PHOTOS --mirror=1 --aug=dani --reject=qaddrs"
