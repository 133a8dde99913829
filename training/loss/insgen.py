"""InsGen (Yang et al., NeurIPS 2021): StyleGAN2's objective, with D also telling instances apart."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frugan_core.loss import Batch, Learner, Objective
from frugan_core.ranks import all_gather
from torch_utils.averaging import follow
from training.augment.ada import AugmentPipe
from training.loss.stylegan2 import D_REG_INTERVAL, G_REG_INTERVAL, StyleGAN2Loss

EMBEDDING_DIM = 128
TEMPERATURE = 0.2
MOMENTUM = 0.999
LATENT_JITTER = 0.15
G_WEIGHT = 0.1


class ContrastiveHead(nn.Module):
    """A projection, its momentum copy, and a first-in-first-out queue of negatives."""

    queue: Tensor  # [entries, EMBEDDING_DIM], oldest first

    def __init__(self, width: int, queue_size: int) -> None:
        super().__init__()
        self.live = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, EMBEDDING_DIM))
        self.momentum = copy.deepcopy(self.live).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(queue_size, EMBEDDING_DIM)))

    def forward(self, query_features: Tensor, key_features: Tensor) -> Tensor:
        """Each sample's InfoNCE loss. The momentum copy moves at every call."""
        for slow, live in zip(self.momentum.parameters(), self.live.parameters(), strict=True):
            slow.lerp_(live.detach(), 1 - MOMENTUM)  # Inductor makes a host tensor for the `_foreach` form.
        queries = F.normalize(self.live(query_features))
        positive = (queries * self.key(key_features)).sum(1, keepdim=True)
        negatives = F.linear(queries, self.queue.clone())  # The queue changes before the backward pass.
        return -F.log_softmax(torch.cat([positive, negatives], dim=1) / TEMPERATURE, dim=1)[:, 0]

    def key(self, features: Tensor) -> Tensor:
        return F.normalize(self.momentum(features.detach()))

    def enqueue(self, features: Tensor) -> None:
        size = self.queue.shape[0]
        keys = all_gather(self.key(features))[:size]
        self.queue.copy_(torch.cat([self.queue, keys])[-size:])


class InsGenLoss(StyleGAN2Loss):
    extra_learners = (
        Learner("real_head.live", "D", D_REG_INTERVAL),
        Learner("fake_head.live", "G", G_REG_INTERVAL),
    )

    def __init__(self, *, real_queue: int, fake_queue: int, views: dict[str, Any], **stylegan2: Any) -> None:
        super().__init__(**stylegan2)
        self.views = AugmentPipe(**views)
        self.D_momentum = copy.deepcopy(self.D).requires_grad_(False)
        self.real_head = ContrastiveHead(self.D.b4.in_channels, real_queue)
        self.fake_head = ContrastiveHead(self.D.b4.in_channels, fake_queue)

    def features(self, D: Any, images: Tensor) -> Tensor:
        """[b, width]: the spatial mean of what enters D's last block, for a fresh view of each image."""
        return D.trunk(self.views(images))[0].float().mean((2, 3))

    def g_objective(self, batch: Batch, fake: Tensor) -> Objective:
        loss, report = super().g_objective(batch, fake)
        losses = self.fake_head(self.features(self.D, fake), self.features(self.D_momentum, fake.detach()))
        return loss + G_WEIGHT * losses.mean(), report | {"Loss/G/contrastive": losses}

    def d_objective(self, batch: Batch, fake: Tensor) -> Objective:
        loss, report = super().d_objective(batch, fake)
        with torch.no_grad():
            neighbour = self.generate(batch.z + LATENT_JITTER * torch.randn_like(batch.z), batch.fake_c)
        real_query, fake_query = self.features(self.D, torch.cat([batch.real, fake])).chunk(2)
        real_key, fake_key = self.features(self.D_momentum, torch.cat([batch.real, neighbour])).chunk(2)
        real_losses, fake_losses = self.real_head(real_query, real_key), self.fake_head(fake_query, fake_key)
        self.real_head.enqueue(real_key)
        self.fake_head.enqueue(fake_query)
        report |= {"Loss/D/contrastive_real": real_losses, "Loss/D/contrastive_fake": fake_losses}
        return loss + real_losses.mean() + fake_losses.mean(), report

    def after_step(self, progress: Tensor) -> None:
        super().after_step(progress)
        self.views.adapt(self.controller.p, progress)
        follow(self.D_momentum, self.D, MOMENTUM)
