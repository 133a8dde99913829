"""Discriminator rejection sampling (Azadi et al., ICLR 2019): keep the samples that D finds most real."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import compress
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnnlib import UserError
from dnnlib.console import progress_bar

T = TypeVar("T")

PERCENTILE = 80.0
BURN_IN = 12_800
POOL = 256
EPSILON = 1e-6


class RejectionSampler:
    """Call `calibrate` on generated batches, then `accepted` on further ones.

    A sample with logit d is kept with probability sigmoid(F − γ), where M is the largest logit so far
    and F = d − M − ln(1 − exp(d − M − ε)). γ is a percentile of F over the latest `POOL` samples,
    the current ones included, so the rule is as strict at a small batch as at a large one.

    `gains` are the factors by which training scaled D's pixels and feature maps when it added no noise.
    """

    def __init__(
        self,
        D: nn.Module,
        percentile: float = PERCENTILE,
        seed: int = 0,
        gains: Sequence[float] | None = None,
    ) -> None:
        self.pixel_gain: float = gains[0] if gains else 1
        self.feature_gain: float = gains[1] if gains else 1
        self.D, self.percentile = D, percentile
        self.max_logit = -math.inf
        self.drawn = self.kept = 0
        self._pool = torch.empty(0, dtype=torch.float64)
        random = torch.Generator().manual_seed(seed)
        self.uniforms: Callable[[int], Tensor] = partial(torch.rand, generator=random, dtype=torch.float64)

    @torch.no_grad()
    def score(self, images: Tensor, c: Tensor) -> Tensor:
        """One logit per image, on the CPU. Images are G's raw output, and `c` is what G was given.

        StyleGAN2's D compares samples within a batch, so pass batches of one size throughout.
        """
        # Diffusion-GAN's D takes the timestep as a last label entry, which is 0 for clean images.
        c = F.pad(c, (0, int(self.D.c_dim) - c.shape[1]))  # type: ignore[arg-type]
        pipe = [lambda features: features * self.feature_gain] if self.feature_gain != 1 else []
        logits = self.D(images * self.pixel_gain, c, *pipe).flatten(1).mean(1).double().cpu()
        if not logits.isfinite().all():
            raise UserError("--drs: the discriminator's scores are not finite")
        return logits

    def calibrate(self, batches: Iterable[tuple[Tensor, Tensor]], count: int = BURN_IN) -> None:
        """The burn-in: find M among the first `count` samples of (images, c) batches."""
        with progress_bar("DRS burn-in", count) as bar:
            for images, c in batches:
                self._observe(self.score(images, c))
                bar.update(len(images))
                count -= len(images)
                if count <= 0:
                    break

    def probability(self, logits: Tensor) -> Tensor:
        """The chance of keeping each of a new batch's samples. The batch updates M and γ first."""
        self._observe(logits)
        gamma = self._log_odds(self._pool).quantile(self.percentile / 100)
        return torch.sigmoid(self._log_odds(logits) - gamma)

    def accepted(self, batches: Iterable[tuple[Sequence[T], Tensor, Tensor]]) -> Iterator[T]:
        """The items of (items, images, c) batches whose images are kept. Batches are drawn lazily."""
        for items, images, c in batches:
            chance = self.probability(self.score(images, c))
            keep = self.uniforms(len(chance)) < chance
            self.drawn += len(keep)
            self.kept += int(keep.sum())
            yield from compress(items, keep.tolist())

    @property
    def acceptance_rate(self) -> float:
        return self.kept / self.drawn

    def _observe(self, logits: Tensor) -> None:
        self.max_logit = max(self.max_logit, float(logits.max()))
        self._pool = torch.cat([self._pool, logits])[-max(POOL, len(logits)) :]

    def _log_odds(self, logits: Tensor) -> Tensor:
        excess = logits - self.max_logit
        return excess - torch.log(-torch.expm1(excess - EPSILON))
