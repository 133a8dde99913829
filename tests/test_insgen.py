"""InsGen's assembled losses against its paper's equations, written out one sample at a time."""

import copy

import pytest
import torch
import torch.nn.functional as F

from tests.builders import trainer_for


def info_nce(head, query_features, key_features):
    momentum = copy.deepcopy(head.momentum)
    for slow, live in zip(momentum.parameters(), head.live.parameters(), strict=True):
        slow.data = 0.999 * slow + 0.001 * live
    losses = []
    for query, key in zip(head.live(query_features), momentum(key_features), strict=True):
        likeness = torch.stack([F.cosine_similarity(query, other, 0) for other in (key, *head.queue)])
        weights = (likeness / 0.2).exp()
        losses.append(-(weights[0] / weights.sum()).log())
    return torch.stack(losses).mean()


def test_the_main_phases_have_the_papers_values(monkeypatch):
    trainer = trainer_for(cfg="insgen", resolution=8, aug=["noaug"], rqs=6, fqs=5)
    loss, batch = trainer.loss, trainer.phases[0].rounds[0]
    loss.views, loss.style_mixing_prob = torch.nn.Identity(), 0
    for module in (loss.D_momentum, loss.real_head.momentum, loss.fake_head.momentum):
        for weight in module.parameters():
            weight += 0.3 * weight.abs().mean() * torch.randn_like(weight)
    batch.real.uniform_(-1, 1)
    batch.z.normal_()
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)
    fake, neighbour = loss.G(batch.z, None), loss.G(batch.z + 0.15, None)

    def pooled(D, images):
        seen = []
        with D.b4.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            D(images, None)
        return seen[0].mean((2, 3))

    def contrast(head, queries, keys):
        return info_nce(head, pooled(loss.D, queries), pooled(loss.D_momentum, keys))

    expected = F.softplus(-loss.D(fake, None)).mean() + 0.1 * contrast(loss.fake_head, fake, fake)
    assert float(loss.g_main(batch)[0]) == pytest.approx(float(expected), rel=1e-5)
    expected = F.softplus(loss.D(fake, None)).mean() + F.softplus(-loss.D(batch.real, None)).mean()
    expected += contrast(loss.real_head, batch.real, batch.real) + contrast(loss.fake_head, fake, neighbour)
    assert float(loss.d_main(batch)[0]) == pytest.approx(float(expected), rel=1e-5)
