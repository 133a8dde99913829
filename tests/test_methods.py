"""The controller, DANI, diffusion and QADDRS against their formulas."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.synthetic import random_batch
from dani import ForwardDiffusion, NoiseInjection, OverfittingController
from qaddrs import Rejection
from tests.builders import PROJECTED, gradient_of, set_p, trainer_for
from tests.helpers import relative_error
from training.augment.diffusion import DiffusionPipe


def alpha_bars(steps, beta_end=0.02):
    return np.concatenate([[1], np.cumprod(1 - np.linspace(1e-4, beta_end, steps))])


def rejection_at(count, batch, **kwargs):
    rejection = Rejection(batch, 0.75, **kwargs)
    rejection.count.fill_(count)
    return rejection


def test_p_moves_every_fourth_iteration_by_the_sign_of_the_last_four():
    controller, trace = OverfittingController(batch_size=10, target=0.6, kimg=0.1), []
    sure, unsure = torch.zeros(10, 1), -torch.ones(10, 1)  # A logit of 0 counts as positive.
    for logits in [unsure] * 4 + [sure] * 16 + [unsure] + [sure] * 3:
        controller.update(logits)
        trace.append(controller.p.item())
    assert trace == pytest.approx([0] * 7 + [0.4] * 4 + [0.8] * 4 + [1] * 8 + [0.6])
    assert controller.eta == 0.5


@pytest.mark.parametrize(("p", "steps"), [(0, 5), (0.25, 254), (0.8, 801), (1, 1000)])
def test_t_follows_p_and_beta_spans_the_current_steps(p, steps):
    process = ForwardDiffusion()
    assert process.steps(torch.tensor(p)) == steps
    assert (
        relative_error(process.log_alpha_bars(torch.tensor(steps)).exp()[: steps + 1], alpha_bars(steps))
        < 1e-5
    )


@pytest.mark.parametrize("p", [0.3, 1.0])
def test_dani_gate_and_priority_distribution(p):
    # With no noise, the output is x + p √ᾱ_t x, which tells t.
    inject = NoiseInjection(ForwardDiffusion(sigma=0, t_min=6, t_max=6, beta_end=0.5))
    signal = (inject(torch.ones(100_000, 1), torch.tensor(p)) - 1) / p
    distance, t = (signal - torch.tensor(alpha_bars(6, 0.5)).sqrt()).abs().min(1)
    assert distance.max() < 1e-6
    gate = min(p, 0.75)
    assert (t.bincount() / len(t)).tolist() == pytest.approx(
        [1 - gate, *(gate * np.arange(6) / 15)], abs=0.005
    )


def test_dani_noise_has_the_variance_of_its_formula():
    p, steps = 0.6, 602
    noise = NoiseInjection()(torch.zeros(20_000, 1, 4, 4), torch.tensor(p))
    weights = np.arange(steps) / np.arange(steps).sum()
    assert noise.var() == pytest.approx(p * (p * 0.05) ** 2 * weights @ (1 - alpha_bars(steps)[1:]), rel=0.03)


@pytest.mark.parametrize(("per_channel", "alike"), [(False, True), (True, False)])
def test_one_t_per_image_or_per_channel(per_channel, alike):
    out = NoiseInjection(ForwardDiffusion(sigma=0, per_channel=per_channel))(
        torch.ones(8, 6, 2, 2), torch.tensor(0.5)
    )
    assert (out == out[:, :, :1, :1]).all()
    assert bool((out == out[:, :1]).all()) == alike


def test_dani_ablations_fix_one_strategy_each():
    x, p = torch.ones(2000, 1), torch.tensor(0.0)
    fixed_p, fixed_t = NoiseInjection(fixed_p=0.5), NoiseInjection(fixed_steps=300)
    assert fixed_p.steps(p) == 5
    assert (fixed_p(x, p) == 1.5).float().mean() == pytest.approx(0.5, abs=0.04)
    assert fixed_t.steps(p) == 300
    assert torch.equal(fixed_t(x, p), x)


@pytest.mark.parametrize(
    ("on_features", "p", "share"), [(False, 0.1, 0.5), (True, 0.25, 0.25), (True, 1, 0.75)]
)
def test_diffusion_noises_its_share_and_tells_t_on_pixels(on_features, p, share):
    pipe = DiffusionPipe(on_features, sigma=0, priority=False)
    pipe.p.fill_(p)
    out, t = pipe.with_timestep(torch.ones(20_000, 1, 1, 1))
    assert (out < 1).float().mean() == pytest.approx(share, abs=0.015)
    assert (t is None) == on_features
    if t is not None:
        steps = int(pipe.process.steps(pipe.p))
        assert t[t > 0].float().mean() == pytest.approx((steps + 1) / 2, rel=0.03)
        assert relative_error(out.flatten(), np.sqrt(alpha_bars(steps))[t.flatten()]) < 1e-5


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.integers(-3, 3), min_size=8, max_size=8),
    st.integers(0, 6),
    st.sampled_from([1, 100]),
    st.booleans(),
)
def test_exactly_the_highest_reals_and_lowest_fakes_are_dropped(scores, count, width, real):
    scores = torch.tensor(scores).float()
    wiggle = torch.randint(
        -9, 9, (8, width // 2)
    ).float()  # Keeps each row's mean, and hides it from any one column.
    logits = scores[:, None] + (torch.cat([wiggle, -wiggle], 1) if width > 1 else 0)
    losses = torch.rand(8, width, requires_grad=True)
    kept = sorted(range(8), key=lambda i: scores[i] if real else -scores[i])[: 8 - count]
    mean = rejection_at(count, 8).mean(losses, logits, real)
    assert mean.item() == pytest.approx(losses[kept].mean().item())
    assert torch.autograd.grad(mean, losses)[0].any(1).nonzero().flatten().tolist() == sorted(kept)


def test_the_example_that_the_released_code_gets_wrong():
    logits = torch.tensor([[3.0], [-9], [1], [-2]])
    assert logits[rejection_at(1, 4).kept(logits, real=False)].flatten().tolist() == [3, 1, -2]
    assert logits[rejection_at(1, 4, by_score=False).kept(logits, real=False)].flatten().tolist() == [
        3,
        -9,
        1,
    ]


@pytest.mark.parametrize("count", range(10))
def test_n_is_spread_over_the_rounds(count):
    rejection, rounds = rejection_at(count, 12), torch.randn(3, 4, 1)
    kept = torch.stack([rejection.kept(logits, True, index) for index, logits in enumerate(rounds)])
    assert (~kept).sum() == count
    assert kept.sum(1).max() - kept.sum(1).min() <= 1
    means = [rejection.mean(logits, logits, True, index) for index, logits in enumerate(rounds)]
    assert sum(means).item() / 3 == pytest.approx(rounds[kept].mean().item(), abs=1e-6)


@pytest.mark.parametrize("p", [0, 0.4, 1])
def test_n_walks_by_one_between_0_and_its_cap(p):
    rejection, counts = Rejection(18), [0]
    for _ in range(3000):
        rejection.step(torch.tensor(p))
        counts.append(int(rejection.count))
    assert np.abs(np.diff(counts)).max() <= 1
    stationary = np.array([p**n * (1 - p) ** (4 - n) for n in range(5)])
    assert np.bincount(counts, minlength=5) / len(counts) == pytest.approx(
        stationary / stationary.sum(), abs=0.05
    )


def test_the_cap_is_exact_and_a_fixed_n_stays():
    rejection = Rejection(100, 0.29, fixed=True)
    rejection.step(torch.tensor(0.0))
    assert rejection.count == 29
    with pytest.raises(ValueError, match="less than one sample"):
        Rejection(3)


@pytest.mark.parametrize("backbone", [{}, {"cfg": "insgen"}, PROJECTED])
def test_n_0_and_p_0_give_the_baseline_gradients(backbone, monkeypatch):
    baseline, both = trainer_for(**backbone), trainer_for(**backbone, aug=["dani"], reject="qaddrs")
    inject = NoiseInjection.__call__

    def off_the_stream(*args):  # So that both see the same augmentations and layer noise.
        with torch.random.fork_rng(devices=[]):
            return inject(*args)

    monkeypatch.setattr(NoiseInjection, "__call__", off_the_stream)
    for phase in baseline.phases:
        assert relative_error(gradient_of(both, phase.name), gradient_of(baseline, phase.name)) < 1e-6


def test_rejection_changes_the_main_phase_of_d_only_and_not_eta():
    plain, rejecting = (
        trainer_for(aug=["noaug"], batch=8, reject="qaddrs", reject_lambda=0.5) for _ in range(2)
    )
    rejecting.loss.rejection.count.fill_(4)
    changed = [
        p.name
        for p in plain.phases
        if not torch.equal(gradient_of(plain, p.name), gradient_of(rejecting, p.name))
    ]
    assert changed == ["Dmain"]

    loss, logits = rejecting.loss, torch.tensor([[5.0], [4], [3], [2], [1], [1], [-1], [-2]])
    loss.discriminate_both = lambda *_: (logits, logits)
    value, _ = loss.d_objective(rejecting.inputs, None)
    assert loss.controller.sign_sum == 0.5  # Among the kept reals alone it would be 0.
    assert relative_error(value, F.softplus(-logits[4:]).mean() + F.softplus(logits[:4]).mean()) < 1e-6


def test_noise_reaches_every_input_of_d_in_every_phase():
    trainer = trainer_for(aug=["noaug", "dani"], batch=32)
    set_p(trainer, 1)
    clean, seen = [], []
    trainer.loss.pixel_pipe.pipes[0].register_forward_pre_hook(
        lambda _, inputs: clean.append(inputs[0].detach())
    )
    trainer.loss.D.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    trainer.step(*random_batch(trainer))
    assert [len(x) for x in seen] == [32, 64, 32]  # Gmain's fakes; Dmain's reals and fakes; R1's reals.
    assert torch.equal(clean[1][0::2], trainer.inputs.real)
    for before, after in [
        (clean[0], seen[0]),
        (clean[2], seen[2]),
        *((clean[1][i::2], seen[1][i::2]) for i in (0, 1)),
    ]:
        noisy = ((after - 2 * before).flatten(1) != 0).any(1)  # At t = 0 the input is (1 + p) x.
        assert 8 < noisy.sum() < 32  # Three in four, on average.


def test_noise_reaches_all_four_feature_maps_of_reals_and_fakes():
    trainer, shapes = trainer_for(**PROJECTED, aug=["dani"]), []
    trainer.loss.feature_pipe.pipes[0].register_forward_hook(
        lambda _, inputs, out: shapes.append(out.shape[2])
    )
    trainer.step(*random_batch(trainer))
    assert shapes == [16, 8, 4, 2] * 3


@pytest.mark.parametrize("count", range(7))
def test_ranking_in_groups_drops_what_rounds_of_that_size_do(count):
    logits, whole, in_rounds = torch.randn(12, 1), Rejection(12, 0.5, group=4), Rejection(12, 0.5)
    for rejection in (whole, in_rounds):
        rejection.count.fill_(count)
    expected = torch.cat([in_rounds.kept(part, True, index) for index, part in enumerate(logits.split(4))])
    assert torch.equal(whole.kept(logits, True), expected) and (~expected).sum() == count
