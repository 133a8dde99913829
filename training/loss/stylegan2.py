"""StyleGAN2's objective: the non-saturating loss, style mixing, and lazy R1 and path length."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from frugan_core.loss import Batch, GANLoss, Learner, Objective, Phase
from frugan_core.ranks import all_gather
from torch_utils.ops.conv2d import skipping_weights

G_REG_INTERVAL = 4
D_REG_INTERVAL = 16
PL_BATCH_SHRINK = 2


class StyleGAN2Loss(GANLoss):
    pl_mean: Tensor

    #: Trained in D's main phase along with D.
    extra_learners: tuple[Learner, ...] = ()

    def __init__(
        self,
        *,
        r1_gamma: float = 10,
        style_mixing_prob: float = 0.9,
        pl_weight: float = 2,
        pl_decay: float = 0.01,
        **game: Any,
    ) -> None:
        super().__init__(**game)
        self.r1_gamma, self.style_mixing_prob = r1_gamma, style_mixing_prob
        self.pl_weight, self.pl_decay = pl_weight, pl_decay
        self.register_buffer("pl_mean", torch.zeros(()))

    def phases(self) -> list[Phase]:
        G, D = Learner("G", "G", G_REG_INTERVAL), Learner("D", "D", D_REG_INTERVAL)
        phases = [Phase("Gmain", self.g_main, (G,))]
        if self.pl_weight:
            phases.append(Phase("Greg", self.path_length, (G,), G_REG_INTERVAL))
        phases.append(Phase("Dmain", self.d_main, (D, *self.extra_learners)))
        if self.r1_gamma:
            phases.append(Phase("Dreg", self.r1, (D,), D_REG_INTERVAL))
        return phases

    def styles(self, z: Tensor, c: Tensor) -> Tensor:
        """[b, num_ws, w_dim]. When mixing, the layers from a random one on follow a second latent."""
        ws = self.G.mapping(z, c)
        if not self.style_mixing_prob:
            return ws
        other = self.G.mapping(torch.randn_like(z), c, skip_w_avg_update=True)
        coin, where = torch.rand(2, device=z.device)
        layers = torch.arange(ws.shape[1], device=z.device)
        switched = (coin < self.style_mixing_prob) & (layers > where * (ws.shape[1] - 1))
        return torch.where(switched[:, None], other, ws)

    def generate(self, z: Tensor, c: Tensor) -> Tensor:
        return self.G.synthesis(self.styles(z, c))

    def discriminate(self, images: Tensor, c: Tensor) -> Tensor:
        images, timestep = self.pixel_pipe.with_timestep(images)
        return self.D(images, c if timestep is None else torch.cat([c, timestep.to(c.dtype)], dim=1))

    def discriminate_both(self, batch: Batch, fake: Tensor) -> tuple[Tensor, Tensor]:
        group_size = self.D.b4.mbstd.group_size if self.D.b4.mbstd else 1
        if not group_size or fake.shape[0] % group_size:
            return super().discriminate_both(batch, fake)
        # One pass serves both. Deviation groups are strided, so alternate rows never share one.
        images, c = (
            torch.stack(pair, dim=1).flatten(0, 1)
            for pair in ((batch.real, fake), (batch.real_c, batch.fake_c))
        )
        logits = self.discriminate(images, c)
        return logits[0::2], logits[1::2]

    def g_penalty(self, fake_logits: Tensor) -> Tensor:
        return F.softplus(-fake_logits)

    def d_penalty(self, margins: Tensor) -> Tensor:
        return F.softplus(-margins)

    def path_length(self, batch: Batch) -> Objective:
        """(‖Jᵀy‖ - a)², for a random direction y in image space and the running mean a (Eq. 4)."""
        count = max(batch.z.shape[0] // PL_BATCH_SHRINK, 1)
        ws = self.styles(batch.z[:count], batch.fake_c[:count])
        images = self.G.synthesis(ws)
        # Not randn_like, whose values follow a memory layout that the compiler is free to change.
        direction = torch.randn(images.shape, device=images.device) / math.sqrt(math.prod(images.shape[2:]))
        with skipping_weights():
            (pulled_back,) = torch.autograd.grad(images, ws, direction, create_graph=True)
        lengths = pulled_back.square().sum(2).mean(1).sqrt()
        mean = torch.lerp(self.pl_mean.clone(), lengths.mean(), self.pl_decay)
        # One overflow in low precision must not poison the running mean for the rest of the run.
        shared_mean = all_gather(mean[None]).mean()
        self.pl_mean.copy_(torch.where(shared_mean.isfinite(), shared_mean, self.pl_mean))
        penalties = (lengths - mean).square()
        losses = self.pl_weight * penalties
        return losses.mean(), {"Loss/pl_penalty": penalties, "Loss/G/reg": losses}

    def r1(self, batch: Batch) -> Objective:
        """γ/2 · ‖∇D‖² at the reals, differentiated through the augmentation."""
        real = batch.real.detach().requires_grad_()
        logits = self.discriminate(real, batch.real_c)
        with skipping_weights():
            (slopes,) = torch.autograd.grad(logits.sum(), real, create_graph=True)
        penalties = slopes.square().sum((1, 2, 3))
        losses = self.r1_gamma / 2 * penalties
        return losses.mean(), {"Loss/r1_penalty": penalties, "Loss/D/reg": losses}
