"""What `generate.py` does: pictures from seeds or saved codes, a grid of them, and a video through them."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from dnnlib import EasyDict, UserError, outputs
from dnnlib.console import progress_bar
from dnnlib.paths import user_path
from dnnlib.sizes import size_of
from frugan.inference import drs, files
from frugan.inference.options import SEED_LIMIT
from frugan.inference.renderer import Renderer, batches, latents
from torch_utils.abilities import require
from torch_utils.pictures import save_grid
from torch_utils.precision import set_precision
from training.models.opening import open_model

FRAMES_PER_STEP = 50
FPS = 25  # A GIF counts in hundredths of a second, so this rate is exact in both formats.
MAX_FRAMES = 1_000_000
MAX_CODE_BYTES = 2**30


@dataclass(frozen=True)
class GenerateOptions:
    """The flags of `generate.py`. None means that a flag was not given."""

    network: str
    outdir: Path
    seeds: tuple[int, ...] | None
    projected_w: Path | None
    truncation_psi: float
    class_name: str | None
    noise_mode: str
    grid: int | None  # Columns; 0 for a square.
    video: str | None
    frames: int | None
    fps: int | None
    drs: bool
    drs_percentile: float | None
    drs_burn_in: int | None
    batch: int | None
    device: str
    precision: str

    def __post_init__(self) -> None:
        from_codes = self.projected_w is not None
        conflicts = {
            "give either --seeds or --projected-w": from_codes == (self.seeds is not None),
            "--trunc, --class and --drs have no effect with --projected-w": from_codes
            and (self.truncation_psi != 1 or self.class_name is not None or self.drs),
            "--frames and --fps need --video": self.video is None and bool(self.frames or self.fps),
            "--drs-percentile and --drs-burn-in need --drs": not self.drs
            and (self.drs_percentile, self.drs_burn_in) != (None, None),
            "--drs chooses among fixed pictures, so it cannot have --noise-mode=random": self.drs
            and self.noise_mode == "random",
            "--video must be mp4, gif, or a file name that ends in one of them": self.video is not None
            and self.video_path.suffix.lower() not in files.FFMPEG_OUTPUTS,
        }
        for message, applies in conflicts.items():
            if applies:
                raise UserError(message)

    @property
    def video_path(self) -> Path:
        """A bare format or file name goes into `outdir`."""
        name = f"video.{self.video}" if self.video in ("mp4", "gif") else str(self.video)
        return self.outdir / name if Path(name).name == name else user_path(name)


def generate(options: GenerateOptions) -> None:
    networks = open_model(options.network, ("G_ema", "D") if options.drs else ("G_ema",))
    renderer = Renderer(
        networks,
        class_name=options.class_name,
        truncation_psi=options.truncation_psi,
        noise_mode=options.noise_mode,
        device=options.device,
        precision=options.precision,
        batch=options.batch,
        labelled=options.projected_w is None,
    )
    G, seeds = renderer.G, options.seeds or ()
    saved_codes = None if options.projected_w is None else read_codes(options.projected_w, G)
    total = len(seeds if saved_codes is None else saved_codes)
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
    if options.drs:
        seeds = accepted_seeds(renderer, networks, seeds, options)

    names = [f"seed{seed:04}.png" for seed in seeds] or [f"proj{index:02}.png" for index in range(total)]
    planned: list[tuple[Path, outputs.Kind]] = [(options.outdir / name, "sample") for name in names]
    if grid is not None:
        planned.append((options.outdir / "grid.png", "sheet"))
    if options.video is not None:
        planned.append((options.video_path, "video"))
    files.claim_all(planned, label := renderer.chosen.name)

    def codes() -> Iterator[Tensor]:
        return renderer.seed_codes(seeds) if saved_codes is None else iter(saved_codes)

    def named_pictures() -> Iterator[tuple[Path, np.ndarray]]:
        for index, picture in enumerate(renderer.pictures(codes(), total, "Generating")):
            if grid is not None:
                grid[index // columns, :, index % columns] = picture
            yield planned[index][0], picture

    files.save_samples(named_pictures(), label)
    print(f"Wrote {total:,} picture{'s' * (total > 1)} to {options.outdir}")
    if grid is not None:
        save_grid(path := options.outdir / "grid.png", grid, label)
        print(f"Wrote {path}")
    if options.video is not None:
        frames = renderer.pictures(closed_curve(codes(), frames_per_step), total * frames_per_step, "Video")
        files.save_video(options.video_path, frames, options.fps or FPS, label)
        print(f"Wrote {options.video_path}")


def closed_curve(points: Iterator[Tensor], frames_per_step: int) -> Iterator[Tensor]:
    """A Catmull-Rom spline that starts at the first point, visits each, and stops just short of the first."""
    keys = list(points)
    for index, start in enumerate(keys):
        before, end, after = (keys[(index + offset) % len(keys)] for offset in (-1, 1, 2))
        for frame in range(frames_per_step):
            t = frame / frames_per_step
            tangents = (1 - t) * (end - before) - t * (after - start)
            yield torch.lerp(start, end, t * t * (3 - 2 * t)) + tangents * (t * (1 - t) / 2)


def read_codes(path: Path, G: nn.Module) -> Tensor:
    """The array `w` of an .npz file, as `projector.py` writes it."""
    require(G, "w_space", "--projected-w")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.getinfo("w.npy").file_size > MAX_CODE_BYTES:
                raise UserError(f"{path} holds more than {MAX_CODE_BYTES >> 30} GiB of codes")
            with archive.open("w.npy") as member:
                ws = torch.from_numpy(np.lib.format.read_array(member).astype(np.float32))
    except (OSError, KeyError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} is not an .npz file with an array `w` ({error})") from error
    if ws.shape[1:] != (G.num_ws, G.w_dim) or len(ws) == 0:
        raise UserError(f"`w` in {path} is {list(ws.shape)}, and this model needs [n, {G.num_ws}, {G.w_dim}]")
    if not ws.isfinite().all():
        raise UserError(f"`w` in {path} is not finite")
    return ws


def accepted_seeds(
    renderer: Renderer, networks: EasyDict, seeds: tuple[int, ...], options: GenerateOptions
) -> tuple[int, ...]:
    """As many seeds as were given, all accepted by DRS: the given ones are tried first, then those after."""
    set_precision(networks.D, "fp32")
    percentile = drs.PERCENTILE if options.drs_percentile is None else options.drs_percentile
    sampler = drs.RejectionSampler(networks.D.to(renderer.device), percentile, gains=networks.input_gains)
    G = renderer.G
    # Not --batch: D compares the samples of a batch, so its size would change which seeds are kept.
    size = min(max(2**21 // size_of(G).pixels, 4), 32)

    def samples(z: Tensor) -> tuple[Tensor, Tensor]:
        return renderer.images(renderer.codes(z)), renderer.labels(size)

    random = torch.Generator().manual_seed(0)
    burn_in = (samples(torch.randn(size, G.z_dim, generator=random)) for _ in count())
    sampler.calibrate(burn_in, options.drs_burn_in or drs.BURN_IN)
    given = dict.fromkeys(seeds)
    later = (seed % SEED_LIMIT for seed in count(max(seeds) + 1))
    candidates = batches(chain(given, (seed for seed in later if seed not in given)), size)
    accepted = sampler.accepted((group, *samples(latents(group, G.z_dim))) for group in candidates)
    kept: list[int] = []
    with progress_bar("DRS", len(seeds)) as bar:
        for seed in islice(accepted, len(seeds)):
            kept.append(seed)
            bar.update()
    print(
        f"DRS acceptance rate: {sampler.acceptance_rate:.1%} ({sampler.kept:,} of {sampler.drawn:,} samples)"
    )
    return tuple(kept)
