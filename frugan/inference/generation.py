"""What `generate.py` does: pictures from seeds or saved codes, a grid of them, and a video through them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from dnnlib import EasyDict, UserError, outputs
from dnnlib.paths import user_path
from dnnlib.sizes import size_of
from frugan.inference import choosing, files, labelled_set, saved_codes
from frugan.inference.labels import every_class
from frugan.inference.options import MAX_NUMBERS
from frugan.inference.renderer import Renderer
from frugan.inference.spline import MAX_FRAMES, closed_curve
from torch_utils.pictures import captioned, save_grid
from training.models.opening import open_model

FRAMES_PER_STEP = 50
FPS = 25  # A GIF counts in hundredths of a second, so this rate is exact in both formats.
EVERY_CLASS = "all"


@dataclass(frozen=True)
class GenerateOptions:
    """The flags of `generate.py`. None means that a flag was not given."""

    network: str
    outdir: Path
    seeds: tuple[int, ...] | None
    count: int | None
    projected_w: Path | None
    truncation_psi: float
    class_name: str | None
    noise_mode: str
    grid: int | None  # Columns; 0 for a square.
    show_seeds: bool
    video: str | None
    frames: int | None
    fps: int | None
    no_copies: bool
    data: str | None
    drs: bool
    drs_percentile: float | None
    drs_burn_in: int | None
    batch: int | None
    device: str
    precision: str

    def __post_init__(self) -> None:
        from_codes = self.projected_w is not None
        conflicts = {
            "give either --seeds, --count or --projected-w": [self.seeds, self.count, self.projected_w].count(
                None
            )
            != 2,
            "--trunc, --class, --drs and --no-copies have no effect with --projected-w": from_codes
            and (self.truncation_psi != 1 or self.class_name is not None or self.drs or self.no_copies),
            "--show-seeds needs --grid and seeds": self.show_seeds and (self.grid is None or from_codes),
            "--data needs --no-copies": self.data is not None and not self.no_copies,
            "--frames and --fps need --video": self.video is None and bool(self.frames or self.fps),
            "--drs-percentile and --drs-burn-in need --drs": not self.drs
            and (self.drs_percentile, self.drs_burn_in) != (None, None),
            "--drs and --no-copies choose among fixed pictures, so cannot have --noise-mode=random": (
                self.drs or self.no_copies
            )
            and self.noise_mode == "random",
            "--video must be mp4, gif, or a file name that ends in one of them": self.video is not None
            and self.video_path.suffix.lower() not in files.FFMPEG_OUTPUTS,
        }
        for message, applies in conflicts.items():
            if applies:
                raise UserError(message)

    @property
    def given_seeds(self) -> Sequence[int]:
        return self.seeds or range(self.count or 0)

    @property
    def video_path(self) -> Path:
        """A bare format or file name goes into `outdir`."""
        name = f"video.{self.video}" if self.video in ("mp4", "gif") else str(self.video)
        return self.outdir / name if Path(name).name == name else user_path(name)


def generate(options: GenerateOptions) -> None:
    networks = open_model(options.network, ("G_ema", "D") if options.drs else ("G_ema",))
    whole_set = options.class_name == EVERY_CLASS and EVERY_CLASS not in networks.class_names
    renderer = Renderer(
        networks,
        class_name=options.class_name,
        truncation_psi=options.truncation_psi,
        noise_mode=options.noise_mode,
        device=options.device,
        precision=options.precision,
        batch=options.batch,
        labelled=options.projected_w is None and not whole_set,
    )
    copies = choosing.CopyFilter(networks, options.data) if options.no_copies else None

    def chosen_seeds() -> Sequence[int]:
        return _chosen_seeds(options, renderer, networks, copies)

    if whole_set:
        _draw_every_class(options, renderer, networks, chosen_seeds)
    else:
        _draw(options, renderer, chosen_seeds)
    if copies:
        print(f"Passed over {copies.passed_over:,} near cop{'y' if copies.passed_over == 1 else 'ies'}")


def _chosen_seeds(
    options: GenerateOptions, renderer: Renderer, networks: EasyDict, copies: choosing.CopyFilter | None
) -> Sequence[int]:
    """As many as were given."""
    if not (given := options.given_seeds) or not (copies or options.drs):
        return given
    seeds = choosing.candidates(given)
    seeds = copies.new_among(seeds, renderer, len(given)) if copies else seeds
    if not options.drs:
        return choosing.first(seeds, len(given), "Checking for copies")
    strictness = options.drs_percentile, options.drs_burn_in
    return choosing.accepted_by_drs(seeds, len(given), renderer, networks, *strictness)


def _draw(options: GenerateOptions, renderer: Renderer, chosen_seeds: Callable[[], Sequence[int]]) -> None:
    G, saved = renderer.G, None
    if options.projected_w is not None:
        saved, label = saved_codes.read(options.projected_w, G)
        renderer.use_label(label)
    total = len(options.given_seeds if saved is None else saved)
    frames_per_step = options.frames or FRAMES_PER_STEP
    if options.video is not None and not 2 <= total <= MAX_FRAMES // frames_per_step:
        raise UserError(
            f"--video needs at least two pictures to pass through, and at most {MAX_FRAMES:,} frames"
        )
    columns = options.grid or math.ceil(math.sqrt(total))
    grid = None
    if options.grid is not None:
        grid = files.empty_grid(math.ceil(total / columns), columns, size_of(G), G.img_channels)
    files.make_folder(options.outdir)
    if options.video is not None:
        files.make_folder(options.video_path.parent)

    seeds = chosen_seeds()
    names = list(map(_file_name, seeds)) or [f"proj{index:02}.png" for index in range(total)]
    planned: list[tuple[Path, outputs.Kind]] = [(options.outdir / name, "sample") for name in names]
    if grid is not None:
        planned.append((options.outdir / "grid.png", "sheet"))
    if options.video is not None:
        planned.append((options.video_path, "video"))
    files.claim_all(planned, name := renderer.chosen.name)

    def codes() -> Iterator[Tensor]:
        return renderer.seed_codes(seeds) if saved is None else iter(saved)

    def named_pictures() -> Iterator[tuple[Path, np.ndarray, dict[str, Any]]]:
        for index, picture in enumerate(renderer.pictures(codes(), total, "Generating")):
            if grid is not None:
                shown = captioned(picture, str(seeds[index])) if options.show_seeds else picture
                grid[index // columns, :, index % columns] = shown
            yield planned[index][0], picture, renderer.settings | ({"seed": seeds[index]} if seeds else {})

    files.save_samples(named_pictures(), name)
    print(f"Wrote {total:,} picture{'s' * (total > 1)} to {options.outdir}")
    if grid is not None:
        save_grid(path := options.outdir / "grid.png", grid, name, renderer.settings | {"seeds": list(seeds)})
        print(f"Wrote {path}")
    if options.video is not None:
        frames = renderer.pictures(closed_curve(codes(), frames_per_step), total * frames_per_step, "Video")
        files.save_video(options.video_path, frames, options.fps or FPS, name)
        print(f"Wrote {options.video_path}")


def _draw_every_class(
    options: GenerateOptions,
    renderer: Renderer,
    networks: EasyDict,
    chosen_seeds: Callable[[], Sequence[int]],
) -> None:
    if options.grid is not None or options.video is not None:
        raise UserError("--grid and --video need one class: readers would take them for a part of the set")
    labels, outdir, plan = every_class(networks), options.outdir, []
    if len(labels) * len(options.given_seeds) > MAX_NUMBERS:
        raise UserError(f"at most {MAX_NUMBERS:,} pictures fit in one call, over all {len(labels):,} classes")
    outputs.claim(outdir / labelled_set.MANIFEST, "manifest")
    for label, folder in zip(labels, labelled_set.folder_names(labels), strict=True):
        renderer.use_label(label)
        paths = {outdir / folder / _file_name(seed): seed for seed in chosen_seeds()}
        files.claim_all([(path, "sample") for path in paths], label.name)
        plan.append((label, folder, paths))
    pictures = {path: (label, seed) for label, _, paths in plan for path, seed in paths.items()}
    labelled_set.require_no_strays(outdir, pictures)
    for label, folder, paths in plan:
        renderer.use_label(label)
        files.make_folder(outdir / folder)
        drawn = renderer.pictures(renderer.seed_codes(paths.values()), len(paths), folder)
        settings = (renderer.settings | {"seed": seed} for seed in paths.values())
        files.save_samples(zip(paths, drawn, settings, strict=True), label.name)
    labelled_set.write_manifest(outdir, pictures)
    print(
        f"Wrote {len(pictures):,} pictures of {len(labels):,} classes and {labelled_set.MANIFEST} to {outdir}"
    )


def _file_name(seed: int) -> str:
    return f"seed{seed:04}.png"
