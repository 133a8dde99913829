"""What each rank does around the loop: build and check everything, and only then open the run folder."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from dnnlib import UserError, outputs
from dnnlib.addresses import without_secrets
from frugan_core.ranks import rank, world_size
from metrics import evaluator
from torch_utils import distributed
from torch_utils.launch import launch
from torch_utils.memory import is_shortage
from training import messages
from training.families import FAMILIES
from training.loader import BatchLoader
from training.models import finetune
from training.recorder import Recorder
from training.run import checkpoints, disk, length, run_files
from training.run.ledger import Ledger
from training.run.run_folder import RunFolder, create_numbered
from training.run.scorer import Scorer
from training.run.stopping import StopRequest, leave_unfinished
from training.settings import own_code, passes, training_set
from training.settings.config import OPTIONS_FILE, Config
from training.settings.planning import Plan
from training.step import fitting
from training.step.acceleration import accelerate, tune_backend, worth_compiling
from training.step.assembly import build_networks, import_own_code
from training.step.own_checks import check_own_code
from training.step.trainer import Trainer
from training.training_loop import training_loop


def start(plan: Plan) -> Path:
    """Returns the run folder."""
    execution = plan.config.execution
    return launch(_run_rank, plan, processes=execution.num_gpus, device=execution.device)


def prefetch(plans: list[Plan]) -> None:
    """A model to fine-tune is in the cache already: planning opened it."""
    paths = []
    for config in (plan.config for plan in plans):
        experiment, execution = config.experiment, config.execution
        paths += evaluator.prefetch(execution.metrics, execution.metrics_kwargs.get("dinov2", "large"))
        if not experiment.finetune_from:
            paths += FAMILIES[experiment.family].fetch_pretrained(experiment.D_kwargs, config.flags)
    print(
        *[f"Ready: {path}" for path in dict.fromkeys(paths)],
        "This run needs no network from here on.",
        sep="\n",
    )


def _run_rank(device: torch.device, plan: Plan) -> Path:
    config, dataset, stop = plan.config, plan.dataset, StopRequest()
    experiment, execution = config.experiment, config.execution
    tune_backend(config)

    def draw_labels(count: int) -> Tensor:
        return torch.from_numpy(dataset.labels(torch.randint(len(dataset), (count,)).numpy()))

    with stop.listening(), _explaining_memory(plan):
        # All that can refuse the run comes before the run folder exists.
        import_own_code(experiment)
        networks = build_networks(experiment)
        has_state = plan.run_dir is not None and bool(run_files.states(plan.run_dir))
        has_state = distributed.broadcast_object(has_state)
        notes = [] if has_state else _initialise(config, networks)
        trainer = Trainer(config, networks, device, draw_labels)
        scorer = Scorer(config, dataset, trainer.G_ema, device) if execution.metrics else None
        loader = BatchLoader(
            dataset,
            experiment.batch_size,
            rank=rank(),
            world_size=world_size(),
            seed=experiment.random_seed,
            device=device,
            workers=execution.workers,
        )
        with loader:
            if experiment.own_sources or device.type == "cuda":
                with torch.no_grad():
                    trainer.loss.attach(dataset)  # For the trials only, since the state is not yet restored.
                trainer.begin(*loader.batch(0))
                with own_code.blaming(list(experiment.own_sources)):
                    plan = _fit_the_card(plan, trainer, notes) if device.type == "cuda" else plan
            if experiment.own_sources:
                check_own_code(trainer)
            with _open_folder(plan, trainer) as folder:
                with stop.deferred():
                    recorder = _settle_in(plan, trainer, loader, folder, scorer, notes)
                finished = not stop.agreed() and _train(plan, trainer, loader, recorder, stop)
                for line in messages.farewell(plan, trainer, folder, recorder.snapshots.shelf, finished):
                    folder.say(line)
                # No rank leaves before the state is saved, since a launcher would kill the rest.
                stop.agreed()
    if not finished:
        leave_unfinished(folder.path)
    return folder.path


def _initialise(config: Config, networks: dict[str, torch.nn.Module]) -> list[str]:
    """Load what a new run starts from, and return log lines about it."""
    source, family = config.experiment.finetune_from, FAMILIES[config.experiment.family]
    family.check(networks, config.flags)
    if source is None:
        family.load_pretrained(networks, config.flags)
        return []
    return [
        f"Fine-tuning from {without_secrets(source)}: kimg, p and Adam start afresh",
        *finetune.load_weights(source, networks),
    ]


def _fit_the_card(plan: Plan, trainer: Trainer, notes: list[str]) -> Plan:
    wanted, size = trainer.execution.batch_gpu, fitting.largest_pass(trainer, passes.possible(plan.config))
    if size == wanted:
        return plan
    lack = f"too little of the GPU's memory is free for passes of {wanted}"
    if size is None or "batch_gpu" in plan.config.flags or not passes.trains_alike(plan.config, size):
        raise UserError(f"{lack}; {passes.remedy(plan, size)}")
    trainer.use_pass(size)
    notes.append(f"Passes of {size} train the same, and {lack}")
    return replace(plan, config=replace(plan.config, execution=trainer.execution))


def _settle_in(
    plan: Plan,
    trainer: Trainer,
    loader: BatchLoader,
    folder: RunFolder,
    scorer: Scorer | None,
    notes: list[str],
) -> Recorder:
    """Restore the run's state, or save its first."""
    restored = checkpoints.restore(trainer, folder)
    ledger, has_length = restored or Ledger(), trainer.execution.total_kimg is not None
    if folder.writer and not trainer.finished:
        room = disk.require_room(trainer, folder.path)
        notes = [*notes, room] if has_length else notes
    folder.replace(OPTIONS_FILE, plan.config.to_json())  # First, since it makes the folder a run's.
    if folder.writer:
        folder.replace(training_set.FILE, training_set.record(plan.dataset, folder.path))
    folder.rewind(ledger.log_lengths, trainer.images_shown, ledger.shelf.is_settled)
    for line in [*messages.introduction(plan, trainer, folder, fresh=restored is None), *notes]:
        folder.say(line)
    if has_length and not trainer.finished:
        trainer.attach(plan.dataset)
        trainer.begin(*loader.batch(trainer.images_shown))
        folder.say(length.forecast(trainer, bool(worth_compiling(trainer))))
    recorder = Recorder(trainer, plan.dataset, folder, ledger, scorer)
    if restored is None:
        trainer.study(plan.dataset)
        recorder.snapshots.write_first_pictures()
        recorder.save_state()
    return recorder


def _train(plan: Plan, trainer: Trainer, loader: BatchLoader, recorder: Recorder, stop: StopRequest) -> bool:
    folder, clock = recorder.folder, recorder.ticks.clock
    if not trainer.finished:
        trainer.attach(plan.dataset)
        trainer.begin(*loader.batch(trainer.images_shown))
        accelerate(trainer, folder.say)
    if trainer.execution.total_kimg is None:
        trainer.execution = length.timed(trainer, loader, clock.seconds - clock.scoring_seconds, plan.began)
        if folder.writer:
            room = disk.require_room(trainer, folder.path)
            folder.replace(OPTIONS_FILE, replace(plan.config, execution=trainer.execution).to_json())
            folder.say(f"At the speed measured, that is {trainer.execution.total_kimg:g} kimg. {room}")
    try:
        return training_loop(trainer, loader, recorder, stop)
    except checkpoints.Diverged as error:
        recorder.report.write_failure(str(error), recorder.ticks.clock.seconds)
        raise


@contextmanager
def _open_folder(plan: Plan, trainer: Trainer) -> Iterator[RunFolder]:
    writer, path = rank() == 0, plan.run_dir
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
def _explaining_memory(plan: Plan) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_shortage(error):
            raise
        *smaller, size = None, *passes.possible(plan.config)
        raise UserError(f"out of memory with passes of {size}; {passes.remedy(plan, smaller[-1])}") from error
