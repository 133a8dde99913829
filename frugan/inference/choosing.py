"""Which seeds to draw: those that are no copies of training images, and those that D accepts."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, islice

import torch
from torch import Tensor

from dnnlib import EasyDict, UserError
from dnnlib.console import progress_bar
from dnnlib.sizes import size_of
from frugan.inference import drs, references
from frugan.inference.options import SEED_LIMIT
from frugan.inference.renderer import Renderer, batches, latents
from torch_utils import likeness
from torch_utils.likeness import PIXELS
from torch_utils.pictures import quantise
from torch_utils.precision import set_precision
from training.dataset import ImageFolderDataset

CHUNK = 64
MOST_COPIES_IN_A_ROW = 500


class CopyFilter:
    """The pixel test that ends a run, against every training image. `data` names them if they have moved."""

    def __init__(self, networks: EasyDict, data: str | None) -> None:
        trained, G = references.TrainingSet(networks), networks.G_ema
        if data is None:
            images = trained.open()
        else:
            images = trained.open_if_at(data) or ImageFolderDataset(
                data, size_of(G).resolution, num_channels=G.img_channels, value_range=trained.value_range
            )
        chunks = map(images.images, batches(range(len(images)), CHUNK))
        self.reals, self.passed_over = likeness.searched_thumbnails(chunks), 0
        if (spacing := PIXELS.spacing(self.reals)) is None:
            raise UserError("--no-copies needs training images that differ, and these are all one picture")
        self.spacing = spacing

    def new_among(self, seeds: Iterable[int], renderer: Renderer, at_once: int) -> Iterator[int]:
        in_a_row = 0
        for group in batches(seeds, min(at_once, CHUNK)):
            images = renderer.images(renderer.codes(latents(group, renderer.G.z_dim)))
            found = PIXELS.match(likeness.thumbnails(quantise(images)).cpu(), self.reals, self.spacing)
            for seed, is_copy in zip(group, found.is_copy.tolist(), strict=True):
                self.passed_over, in_a_row = self.passed_over + is_copy, in_a_row + 1 if is_copy else 0
                if in_a_row == MOST_COPIES_IN_A_ROW:
                    raise UserError(f"{in_a_row} samples in a row are near copies; try an earlier snapshot")
                if not is_copy:
                    yield seed


def candidates(seeds: Sequence[int]) -> Iterator[int]:
    """The given ones, and then those after the largest."""
    given = dict.fromkeys(seeds)
    later = (seed % SEED_LIMIT for seed in count(max(seeds) + 1))
    return chain(given, (seed for seed in later if seed not in given))


def first(seeds: Iterator[int], wanted: int, description: str) -> tuple[int, ...]:
    kept = []
    with progress_bar(description, wanted) as bar:
        for seed in islice(seeds, wanted):
            kept.append(seed)
            bar.update()
    return tuple(kept)


def accepted_by_drs(
    seeds: Iterator[int],
    wanted: int,
    renderer: Renderer,
    networks: EasyDict,
    percentile: float | None,
    burn_in: int | None,
) -> tuple[int, ...]:
    set_precision(networks.D, "fp32")
    percentile = drs.PERCENTILE if percentile is None else percentile
    sampler = drs.RejectionSampler(networks.D.to(renderer.device), percentile, gains=networks.input_gains)
    G = renderer.G
    # Not --batch: D compares the samples of a batch, so its size would change which seeds are kept.
    size = min(max(2**21 // size_of(G).pixels, 4), 32)

    def samples(z: Tensor) -> tuple[Tensor, Tensor]:
        return renderer.images(renderer.codes(z)), renderer.labels(size)

    random = torch.Generator().manual_seed(0)
    sampler.calibrate(
        (samples(torch.randn(size, G.z_dim, generator=random)) for _ in count()), burn_in or drs.BURN_IN
    )
    groups = ((group, *samples(latents(group, G.z_dim))) for group in batches(seeds, size))
    kept = first(sampler.accepted(groups), wanted, "DRS")
    print(
        f"DRS acceptance rate: {sampler.acceptance_rate:.1%} ({sampler.kept:,} of {sampler.drawn:,} samples)"
    )
    return kept
