"""A run's first and last lines."""

from collections.abc import Iterator

from dnnlib import program
from dnnlib.console import format_time
from training.data import demo
from training.report import page
from training.run import history, run_files
from training.run.ledger import Shelf
from training.run.run_folder import RunFolder
from training.settings.continuing import own_flags
from training.settings.planning import Plan
from training.step.trainer import Trainer


def introduction(plan: Plan, trainer: Trainer, folder: RunFolder, fresh: bool) -> Iterator[str]:
    experiment, execution = trainer.experiment, trainer.execution
    if "data" not in plan.config.flags:
        yield f"No --data given, so this is the built-in demo: {demo.COUNT} faces that Frugan draws itself"
    minutes = execution.minutes and format_time(60 * execution.minutes)
    if fresh and "cfg" in plan.config.chosen:
        yield (
            f"On a CPU the default is --cfg={plan.config.chosen['cfg']}, here for {minutes} at "
            f"{plan.dataset.resolution} px. For NVIDIA's defaults, give --cfg=auto"
        )
    kimg = trainer.images_shown / 1000
    yield f"Starting {folder.path}" if fresh else f"Continuing {folder.path} from {kimg:g} kimg"
    yield program.version_line()
    yield from plan.dataset.describe()
    length = f"for {minutes} in all" if execution.total_kimg is None else f"to {execution.total_kimg:g} kimg"
    sizes = {name: sum(p.numel() for p in trainer.networks[name].parameters()) for name in "GD"}
    yield (
        f"G has {sizes['G']:,} parameters and D {sizes['D']:,}; batch {experiment.batch_size} as "
        f"{execution.batch_gpu} per pass on {execution.num_gpus} {trainer.device.type} "
        f"process{'es' * (execution.num_gpus > 1)}, in {trainer.precision}, {length}"
    )


def farewell(plan: Plan, trainer: Trainer, folder: RunFolder, shelf: Shelf, finished: bool) -> Iterator[str]:
    kimg, resume = trainer.images_shown / 1000, {"resume": str(folder.path)} | own_flags(plan.config.flags)
    status = history.status(folder.path) if folder.writer else {}
    trouble = status.get("trouble") or ""
    if not finished:
        command = program.train_command(**resume)
        yield f"Stopped at {kimg:g} kimg, with the state saved. To continue: {command}"
    elif "diverged" in trouble:
        yield f"Ended at {kimg:g} kimg, with a model of no use"
    else:
        name, length = ("minutes", trainer.execution.minutes) if trainer.execution.minutes else ("kimg", kimg)
        longer = {name: round(2 * length) if length >= 1 else round(2 * length, 3)}
        yield f"Finished at {kimg:g} kimg. To train longer: {program.train_command(**resume | longer)}"
    newest = shelf.newest_snapshot
    if folder.writer and (best := history.best(folder.path)) and best["scored_up_to"] == newest:
        yield f"Best by {best['metric']}: {folder.path / best['snapshot']}"
    if newest and (folder.path / run_files.samples_name(newest)).exists():
        if shelf.interim_is_newest:
            yield f"Snapshot, until the next one replaces it: {folder.path / newest}"
        yield f"Samples: {folder.path / run_files.samples_name(newest)}"
        yield f"Report: {folder.path / page.FILE}"
    if finished and not trouble and status.get("copies"):
        yield status["copies"]
    if finished and "data" not in plan.config.flags:
        command = program.train_command(data="PHOTOS", cfg="quick")
        yield f"For your own photos: {command}"
    if trouble:
        yield trouble
