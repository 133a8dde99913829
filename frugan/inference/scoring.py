"""What calc_metrics.py does: find the samples and the reference, score them, and report."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dnnlib import EasyDict, UserError, outputs
from dnnlib.sizes import RULE, Size, size_of
from frugan.inference import drs, references
from frugan.inference.files import make_folder
from frugan.inference.filtered_generator import FilteredGenerator
from frugan_core.ranks import rank
from metrics.evaluator import Evaluator, ShapeMismatch, prefetch
from metrics.registry import check_names
from metrics.results import Line, append_lines, picture_name, snapshot_name
from torch_utils.launch import launch
from training.data.depth import NO_DEEP_IMAGES, ValueRange
from training.data.labels import NoLabels
from training.dataset import ImageFolderDataset
from training.models.opening import load_networks

Shape = tuple[int, int, int]  # [C, H, W]


@dataclass(frozen=True)
class ScoreOptions:
    network: str | None
    generated: str | None
    data: str | None
    metrics: tuple[str, ...]
    num_gen: int | None
    repeats: int
    seed: int
    dinov2: str | None
    mirror: bool | None
    resize: bool
    value_range: ValueRange | None
    drs: bool
    drs_percentile: float | None
    drs_burn_in: int | None
    outdir: Path | None
    prefetch: bool
    gpus: int
    device: str
    batch: int
    verbose: bool
    prints_results: bool = True

    def __post_init__(self) -> None:
        metrics = check_names(self.metrics)
        sources = (self.network is not None) + (self.generated is not None)
        scoring = sources or self.data or self.num_gen or self.repeats > 1 or self.seed or self.outdir
        conflicts = {
            "--metrics names no metric": not metrics,
            "--prefetch only downloads; give it no flags but --metrics and --dinov2": self.prefetch
            and (scoring or self.gpus > 1 or self.mirror is not None),
            "give either --network or --generated": not self.prefetch and sources != 1,
            "--dinov2 has no effect without a metric that uses DINOv2": self.dinov2
            and not any(metric.detector == "dinov2" for metric in metrics),
            "--resize needs --data or --generated": self.resize and not (self.data or self.generated),
            "--range needs --data": self.value_range and not self.data,
            "--repeats needs --network: a folder holds only one draw": self.generated and self.repeats > 1,
            "--drs needs --network, for its discriminator": self.drs and not self.network,
            "--drs-percentile and --drs-burn-in need --drs": not self.drs
            and (self.drs_percentile, self.drs_burn_in) != (None, None),
            "path length follows a generator's latents, so it cannot have --generated or --drs": (
                (self.generated or self.drs) and any(metric.path for metric in metrics)
            ),
        }
        for message, applies in conflicts.items():
            if applies:
                raise UserError(message)

    @property
    def needs_reference(self) -> bool:
        return any(metric.needs_reference for metric in check_names(self.metrics))

    def say(self, message: str) -> None:
        """Standard output is kept for the results."""
        if self.verbose and rank() == 0:
            print(message, file=sys.stderr)


def score(options: ScoreOptions) -> list[Line]:
    """One line for each metric."""
    if options.prefetch:
        for path in prefetch(options.metrics, options.dinov2 or "large"):
            print(f"Verified {path}")
        return []
    return launch(_score_on_rank, options, processes=options.gpus, device=options.device)


def _score_on_rank(device: torch.device, options: ScoreOptions) -> list[Line]:
    try:
        return (_score_folder if options.network is None else _score_network)(device, options)
    except torch.OutOfMemoryError as error:
        advice = f"--batch={options.batch // 2}" if options.batch > 1 else "--device=cpu"
        raise UserError(f"the GPU ran out of memory; try {advice}") from error


def _score_folder(device: torch.device, options: ScoreOptions) -> list[Line]:
    assert options.generated is not None
    images = _open_as_it_is(options.generated, options, keep_samples=True)
    shape = (images.num_channels, *images.size.shape)
    reference = _open_data(options, shape, c_dim=0)
    evaluator = _evaluator(options, reference, device, shape, available=len(images), mirror=options.mirror)
    picture = _prepare_output(options, options.outdir, images.name)
    _describe(options, images, reference)
    return _report(options, evaluator.score_images(images, picture), evaluator.pairs, options.outdir, picture)


def _score_network(device: torch.device, options: ScoreOptions) -> list[Line]:
    assert options.network is not None
    networks = load_networks(options.network, ("G_ema", "D") if options.drs else ("G_ema",))
    G, record = networks.G_ema.to(device), networks.training_set_kwargs or {}
    if G.img_channels not in (1, 3):
        raise UserError(f"this model draws {G.img_channels} channels, and the detectors take 1 or 3")
    shape = (G.img_channels, *size_of(G).shape)
    reference, training_set = _find_sets(options, networks)
    mirror = record.get("xflip") if options.mirror is None else options.mirror
    held_out = training_set.held_out() if training_set else None
    evaluator = _evaluator(options, reference, device, shape, mirror, G=G, held_out=held_out)
    labels = evaluator.label_source(G.c_dim, training_set)

    folder, run_dir = options.outdir, networks.path.parent
    if folder is None and (run_dir / outputs.OPTIONS_FILE).is_file() and os.access(run_dir, os.W_OK):
        folder = run_dir
    picture = _prepare_output(options, folder, networks.path.name, "-drs" if options.drs else "")
    options.say(networks.choice or f"Using {networks.path}")
    _describe(options, reference)
    notes = {}
    if options.drs:
        percentile = drs.PERCENTILE if options.drs_percentile is None else options.drs_percentile
        burn_in = options.drs_burn_in or drs.BURN_IN
        notes = {"drs_percentile": percentile, "drs_burn_in": burn_in}
        G = FilteredGenerator(
            G, drs.RejectionSampler(networks.D.to(device), percentile, gains=networks.input_gains)
        )
        G.calibrate(labels, burn_in, device)
    lines = evaluator.score_generator(G, training_set, snapshot_name(networks.path, folder), picture)
    return _report(options, [line | notes for line in lines], evaluator.pairs, folder, picture)


def _find_sets(
    options: ScoreOptions, networks: EasyDict
) -> tuple[ImageFolderDataset | None, ImageFolderDataset | None]:
    """The reference, and the training set where it is needed and differs from the reference."""
    G, trained = networks.G_ema, references.TrainingSet(networks)
    if options.data is None and not (options.needs_reference or G.c_dim):
        return None, None
    if options.data is None:
        reference = trained.open()
    elif options.needs_reference and not options.value_range and (named := trained.open_if_at(options.data)):
        reference = named
    else:
        shape = (G.img_channels, *size_of(G).shape)
        other = _open_data(options, shape, G.c_dim, trained.value_range)
        has_labels = other is not None and other.label_dim == G.c_dim
        return other, None if has_labels else trained.open()
    return reference, trained.subset_of(reference)


def _open_data(
    options: ScoreOptions, shape: Shape, c_dim: int, value_range: ValueRange | None = None
) -> ImageFolderDataset | None:
    if options.data is None:
        return None
    if not (options.needs_reference or c_dim):
        raise UserError(f"--data has no effect on {', '.join(options.metrics)}; leave it out")
    conversion: dict[str, Any] = {"value_range": options.value_range or value_range}
    if options.resize:
        conversion.update(num_channels=shape[0], resolution=Size(shape[2], shape[1]).resolution)
    try:
        images = _open_as_it_is(options.data, options, use_labels=c_dim > 0, **conversion)
    except NoLabels:
        images = _open_as_it_is(options.data, options, **conversion)
    if options.value_range and not images.has_deep_images:
        raise UserError(NO_DEEP_IMAGES)
    return images


def _open_as_it_is(path: str, options: ScoreOptions, **arguments: Any) -> ImageFolderDataset:
    """Resizing changes a score, so it is never done unasked."""
    images = ImageFolderDataset(path, **arguments)
    if options.resize and (arguments.get("resolution") or not images.unresized()):
        return images
    if (unresized := images.unresized()) is None:
        raise UserError(
            f"the images in {path} are not all of one size whose {RULE}; "
            "--resize crops and resizes them as training does"
        )
    return unresized


def _evaluator(
    options: ScoreOptions,
    reference: ImageFolderDataset | None,
    device: torch.device,
    shape: Shape,
    mirror: bool | None,
    **arguments: Any,
) -> Evaluator:
    try:
        return Evaluator(
            options.metrics,
            reference,
            device,
            image_shape=shape,
            num_gen=options.num_gen,
            dinov2=options.dinov2 or "large",
            seed=options.seed,
            repeats=options.repeats,
            mirror=bool(mirror),
            batch_size=options.batch,
            verbose=options.verbose,
            **arguments,
        )
    except ShapeMismatch as error:
        raise UserError(f"{error}; --resize converts it") from error


def _prepare_output(options: ScoreOptions, folder: Path | None, name: str, suffix: str = "") -> Path | None:
    """Where the closest pairs go, if anywhere. A folder that cannot be written is refused before the work."""
    picture = None
    if "memorization" in options.metrics:
        folder = folder or Path.cwd()
        picture = folder / picture_name(name)
        picture = picture.with_stem(picture.stem + suffix)
    if folder is not None:
        make_folder(folder)
        if not os.access(folder, os.W_OK):
            raise UserError(f"cannot write to {folder}; name another folder with --outdir")
    if picture is not None:
        outputs.claim(picture, "sheet")
    return picture


def _describe(options: ScoreOptions, *image_sets: ImageFolderDataset | None) -> None:
    """Says which files were converted or skipped. Advice on labels is for training."""
    for images in filter(None, image_sets):
        options.say("\n".join(line for line in images.describe() if not line.startswith("Labels")))


def _report(
    options: ScoreOptions, lines: list[Line], pairs: list[str], folder: Path | None, picture: Path | None
) -> list[Line]:
    if rank() == 0:
        for line in lines if options.prints_results else ():
            print(json.dumps(line), flush=True)
        if folder is not None:
            append_lines(folder, lines)
        if picture is not None:
            verdicts = [line["verdict"] for line in lines if "verdict" in line]
            options.say("\n".join([*pairs, f"The closest pairs are in {picture}", *verdicts]))
    return lines
