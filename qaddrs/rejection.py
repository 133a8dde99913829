"""The rejection rule itself, for any training loop."""

import math
from fractions import Fraction

import torch
from torch import Tensor, nn

from frugan_core.ranks import all_gather, rank


class Rejection(nn.Module):
    """Drops the N highest-scoring reals and the N lowest-scoring fakes from D's loss.

    `batch_size` is the total over all ranks and accumulation rounds, and `ratio` is the paper's λ.
    For ablation, `fixed` holds N at ⌊λB⌋, and `by_score=False` drops the last rows whatever their scores.
    `group` consecutive samples are ranked together: by default, all that the ranks have in one round.
    """

    count: Tensor  # N

    def __init__(
        self,
        batch_size: int,
        ratio: float = 0.25,
        fixed: bool = False,
        by_score: bool = True,
        group: int | None = None,
    ) -> None:
        super().__init__()
        self.batch_size, self.fixed, self.by_score, self.group = batch_size, fixed, by_score, group
        self.max_count = math.floor(Fraction(str(ratio)) * batch_size)  # In floats, 0.29 · 100 < 29.
        if not 0 <= ratio < 1:
            raise ValueError(f"λ must be at least 0 and below 1, not {ratio}")
        if ratio > 0 and self.max_count == 0:
            raise ValueError(f"λ = {ratio} of a batch of {batch_size} is less than one sample")
        self.register_buffer("count", torch.tensor(self.max_count if fixed else 0))

    @property
    def kept_share(self) -> Tensor:
        return 1 - self.count / self.batch_size

    def step(self, p: Tensor) -> None:
        """Once per iteration: N rises with probability p, and otherwise falls (Eq. 2)."""
        if not self.fixed:
            coin = all_gather(torch.rand(1, device=p.device))[0]  # Rank 0's, so N is shared.
            self.count.add_(torch.where(coin < p, 1, -1)).clamp_(0, self.max_count)

    def kept(self, logits: Tensor, real: bool, round_index: Tensor | int = 0) -> Tensor:
        """Which of this rank's samples stay, [b]. N is spread evenly over the groups of the batch."""
        local = logits.shape[0]
        scores = all_gather(logits.reshape(local, -1).float().mean(1))
        urge = (scores if real else -scores) if self.by_score else torch.zeros_like(scores)
        # A sample's place is the number that would be dropped before it. Of equals, the last goes first.
        position = torch.arange(len(scores), device=scores.device)
        ahead = (urge > urge[:, None]) | ((urge == urge[:, None]) & (position > position[:, None]))
        if self.batch_size % len(scores):
            raise ValueError(
                f"got {len(scores)} samples of a batch of {self.batch_size}; drop a short last batch"
            )
        size = self.group or len(scores)
        if len(scores) % size:
            raise ValueError(f"groups of {size} do not divide the {len(scores)} samples of a round")
        group, groups = (round_index * len(scores) + position) // size, self.batch_size // size
        ahead = ahead & (group == group[:, None])
        dropped_now = (self.count + groups - 1 - group) // groups
        first = rank() * local
        return (ahead.sum(1) >= dropped_now)[first : first + local]

    def mean(self, losses: Tensor, logits: Tensor, real: bool, round_index: Tensor | int = 0) -> Tensor:
        """Replaces `losses.mean()`. Averaged over ranks and rounds, it is the mean of the kept (Eq. 3)."""
        per_sample = losses.reshape(losses.shape[0], -1).mean(1)
        kept = self.kept(logits, real, round_index)
        return torch.where(kept, per_sample, 0).mean() / self.kept_share
