"""A loss of your own: `--loss=examples.squared:Squared`."""

from torch import Tensor

import frugan


class Squared(frugan.GANLoss):
    """D pays the square of each of the family's losses, and so attends to its worst mistakes."""

    def reduce_d_loss(self, losses: Tensor, logits: Tensor, real: bool, batch: frugan.Batch) -> Tensor:
        return losses.square().mean()
