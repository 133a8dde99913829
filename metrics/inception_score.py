"""Inception score (Salimans et al., NeurIPS 2016): exp of the mean KL(p(y|x) ‖ p(y))."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.special import entr

SPLITS = 10


def inception_score(logits: Tensor) -> dict[str, float]:
    """The mean and the population deviation over consecutive splits."""
    scores = []
    for start, stop in pairwise(split * len(logits) // SPLITS for split in range(SPLITS + 1)):
        p = logits[start:stop].double().softmax(1)
        # The mean divergence is H(y) − H(y|x), which stays finite where a probability is 0.
        scores.append((entr(p.mean(0)).sum() - entr(p).sum(1).mean()).exp())
    std, mean = torch.std_mean(torch.stack(scores), correction=0)
    return {"mean": float(mean), "std": float(std)}
