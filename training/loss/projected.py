"""Projected GAN's objective (Sauer et al., NeurIPS 2021): the hinge loss, with no regulariser."""

import torch.nn.functional as F
from torch import Tensor

from frugan_core.loss import GANLoss, Learner, Phase

# The published scores were reached with D's Adam scaled for a lazy regulariser that never runs.
D_LAZY_INTERVAL = 16


class ProjectedLoss(GANLoss):
    def phases(self) -> list[Phase]:
        return [
            Phase("Gmain", self.g_main, (Learner("G", "G"),)),
            Phase("Dmain", self.d_main, (Learner("D", "D", D_LAZY_INTERVAL),)),
        ]

    def discriminate(self, images: Tensor, c: Tensor) -> Tensor:
        feature_pipe = self.feature_pipe if self.feature_pipe.pipes else None
        return self.D(self.pixel_pipe(images), c, feature_pipe)

    def g_penalty(self, fake_logits: Tensor) -> Tensor:
        return -fake_logits

    def d_penalty(self, margins: Tensor) -> Tensor:
        return F.relu(1 - margins)
