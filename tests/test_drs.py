import numpy as np
import pytest
import torch
from scipy.special import expit

from dnnlib import UserError
from frugan.inference.drs import RejectionSampler


class Identity(torch.nn.Module):
    """Its "images" are logits, [B, K]."""

    c_dim = 0

    def forward(self, images, c):
        return images


def batch(logits):
    return logits.reshape(len(logits), -1), torch.zeros(len(logits), 0)


@pytest.mark.parametrize("later_shift", [-2, 2])  # With 2, a later sample raises M.
def test_the_probability_follows_the_formula(later_shift):
    burn_in, later = torch.randn(512, 4), torch.randn(256, 4) + later_shift
    sampler = RejectionSampler(Identity(), percentile=95)
    sampler.calibrate(map(batch, burn_in.split(64)), 512)
    d = later.mean(1).double().numpy()
    M = max(d.max(), burn_in.mean(1).max().item())
    F = d - M - np.log(1 - np.exp(d - M - 1e-6))
    actual = sampler.probability(sampler.score(*batch(later)))
    np.testing.assert_allclose(actual, expit(F - np.percentile(F, 95)), rtol=1e-6)


def test_an_ideal_discriminator_turns_one_gaussian_into_another():
    """G is N(0, 1) and the data N(0.5, 0.5²). With γ = 0 this is exact rejection sampling."""
    x = torch.randn(60_000, dtype=torch.float64)
    log_ratio = x**2 / 2 - (x - 0.5) ** 2 / (2 * 0.5**2)
    sampler = RejectionSampler(Identity())
    sampler.calibrate([batch(log_ratio)], len(x))
    at_gamma_zero = torch.sigmoid(sampler._log_odds(log_ratio))
    kept = x[torch.rand(len(x)) < at_gamma_zero]
    assert kept.mean() == pytest.approx(0.5, abs=0.02) and kept.std() == pytest.approx(0.5, abs=0.02)


def test_the_rate_does_not_depend_on_the_batch():
    logits = torch.randn(2048) * 3
    rates = []
    for size in (1, 256):
        sampler = RejectionSampler(Identity())
        sampler.calibrate([batch(torch.randn(256) * 3)], 256)
        kept = list(sampler.accepted((part, *batch(part)) for part in logits.split(size)))
        assert sampler.acceptance_rate == pytest.approx(len(kept) / len(logits))
        rates.append(sampler.acceptance_rate)
    assert rates == pytest.approx([0.24, 0.24], abs=0.03)


def test_a_diverged_discriminator_is_refused():
    with pytest.raises(UserError, match="not finite"):
        next(RejectionSampler(Identity()).accepted([([0, 1], *batch(torch.tensor([0, torch.nan])))]))
