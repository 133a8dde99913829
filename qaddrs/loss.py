"""QADDRS as a loss subclass. It is combined with any other loss, and precedes it."""

from typing import Any

import torch
from torch import Tensor

from frugan_core.loss import Batch, GANLoss, Objective
from qaddrs.rejection import Rejection


class QADDRSLoss(GANLoss):
    def __init__(self, *, rejection: dict[str, Any]) -> None:
        super().__init__()
        self.rejection = Rejection(**rejection)

    def reduce_d_loss(self, losses: Tensor, logits: Tensor, real: bool, batch: Batch) -> Tensor:
        if super().reduce_d_loss.__func__ is GANLoss.reduce_d_loss:  # type: ignore[attr-defined]
            return self.rejection.mean(losses, logits, real, batch.round_index)
        # Shapes are static, so another reduction sees every sample, and the rejected ones pass no gradient.
        kept = self.rejection.kept(logits, real, batch.round_index)[:, None]
        losses, logits = (torch.where(kept, each, each.detach()) for each in (losses, logits))
        return super().reduce_d_loss(losses, logits, real, batch) / self.rejection.kept_share

    def d_objective(self, batch: Batch, fake: Tensor) -> Objective:
        loss, report = super().d_objective(batch, fake)
        return loss, report | {"Progress/mean_reject_N": self.rejection.count.float()}

    def after_step(self, progress: Tensor) -> None:
        super().after_step(progress)
        self.rejection.step(self.controller.p)

    def status(self) -> dict[str, Tensor]:
        return {"Progress/reject_N": self.rejection.count}
