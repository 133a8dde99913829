"""QADDRS as a loss subclass. It is combined with any backbone's loss, and precedes it."""

from typing import Any

from torch import Tensor

from qaddrs.rejection import Rejection
from training.loss.base import Batch, GANLoss, Objective


class QADDRSLoss(GANLoss):
    def __init__(self, *, rejection: dict[str, Any], **backbone: Any) -> None:
        super().__init__(**backbone)
        self.rejection = Rejection(**rejection)

    def reduce_d_loss(self, losses: Tensor, logits: Tensor, real: bool, batch: Batch) -> Tensor:
        return self.rejection.mean(losses, logits, real, batch.round_index)

    def d_objective(self, batch: Batch, fake: Tensor) -> Objective:
        loss, report = super().d_objective(batch, fake)
        return loss, report | {"Progress/mean_reject_N": self.rejection.count.float()}

    def after_step(self, progress: Tensor) -> None:
        super().after_step(progress)
        self.rejection.step(self.controller.p)

    def status(self) -> dict[str, Tensor]:
        return super().status() | {"Progress/reject_N": self.rejection.count}
