"""StyleGAN2's networks and ADA, beyond the reference values."""

import pytest
import torch

from benchmarks.synthetic import random_batch
from frugan_core.loss import Batch
from tests.builders import set_p, trainer_for
from tests.helpers import relative_error
from torch_utils.precision import set_precision
from training.augment.ada import AugmentPipe
from training.augment.catalogue import AUGPIPES
from training.networks.stylegan2 import ARCHITECTURES, Discriminator, Generator

WIDTH = {"channel_base": 128, "channel_max": 16, "num_fp16_res": 4, "conv_clamp": 256}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("c_dim", [0, 3])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.01), ("bf16", 0.05)])
def test_every_architecture_uses_all_its_weights_and_survives_low_precision(
    architecture, c_dim, precision, tolerance
):
    G = Generator(8, c_dim, 8, 16, 3, synthesis_kwargs=WIDTH | {"architecture": architecture})
    D = Discriminator(c_dim, 16, 3, architecture, **WIDTH)
    z, c = torch.randn(4, 8), torch.randn(4, c_dim)
    exact = G(z, c, noise_mode="const")
    D(exact, c).sum().backward()
    assert all(p.grad is not None and p.grad.any() for p in (*G.parameters(), *D.parameters()))
    set_precision(G, precision)
    assert 0 < relative_error(G(z, c, noise_mode="const"), exact) < tolerance


def test_freezed_hides_the_first_layers_from_the_optimiser():
    free, frozen = (Discriminator(0, 16, 3, **WIDTH, block_kwargs={"freeze_layers": n}) for n in (0, 5))
    hidden = dict(free.named_parameters()).keys() - dict(frozen.named_parameters()).keys()
    assert {name.rsplit(".", 1)[0] for name in hidden} == {
        "b16.fromrgb",
        "b16.conv0",
        "b16.conv1",
        "b16.skip",
        "b8.conv0",
    }
    assert free.state_dict().keys() == frozen.state_dict().keys()


@pytest.mark.parametrize("batch", [2, 4, 8])
def test_one_pass_over_reals_and_fakes_equals_two(batch):
    loss = trainer_for(aug=["noaug"], batch=batch, label_dim=2).loss
    real, fake, c, fake_c = (
        torch.randn(batch, 3, 16, 16),
        torch.rand(batch, 3, 16, 16),
        *torch.rand(2, batch, 2),
    )
    real_logits, fake_logits = loss.discriminate_both(Batch(real, c, None, fake_c, None), fake)
    assert relative_error(real_logits, loss.D(real, c)) < 1e-5
    assert relative_error(fake_logits, loss.D(fake, fake_c)) < 1e-5


def test_style_mixing_switches_at_a_uniform_layer_nine_times_in_ten():
    loss, z, c = trainer_for().loss, torch.randn(1, 512), torch.zeros(1, 0)
    own = torch.tensor([(ws[0] == ws[0, 0]).all(1).sum() for ws in (loss.styles(z, c) for _ in range(1500))])
    assert (own.bincount()[1:] / 1500).tolist() == pytest.approx([0.18] * 5 + [0.1], abs=0.03)


def test_ada_at_p_0_changes_nothing():
    images = torch.randn(4, 3, 16, 16)
    assert relative_error(AugmentPipe(AUGPIPES["bgcfnc"])(images), images) < 1e-5


@pytest.mark.parametrize(
    ("name", "share"),
    [("xflip", 0.2), ("rotate90", 0.3), ("lumaflip", 0.2)]
    + [(name, 0.4) for name in ("scale", "rotate", "aniso", "xfrac", "brightness", "hue", "noise", "cutout")],
)
def test_each_transform_applies_with_probability_p(name, share):
    images = torch.randn(1500, 3, 8, 8)
    changed = (AugmentPipe([name], p=0.4)(images) - images).abs().amax((1, 2, 3)) > 1e-4
    assert changed.float().mean() == pytest.approx(share, abs=0.04)


def test_additive_noise_has_a_half_normal_deviation():
    deviations = AugmentPipe(["noise"], p=1)(torch.zeros(2000, 3, 8, 8)).std((1, 2, 3))
    assert deviations.mean() == pytest.approx(0.1 * (2 / torch.pi) ** 0.5, rel=0.05)


def test_r1_through_ada_and_dani_matches_finite_differences(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)  # The float32 parts too.
    trainer = trainer_for(aug=["ada", "dani"], augpipe="bgcfnc", gamma=2)
    set_p(trainer, 0.7)
    loss = trainer.loss.double()
    for block in loss.D.modules():
        block.compute_dtype = torch.float64
    real, c = random_batch(trainer)[0].double() / 127.5 - 1, torch.zeros(4, 0)

    def seeded(function, *args):
        torch.manual_seed(1)
        return function(*args)

    # The penalty is the squared slope of D through the augmentation: along the slope itself, it is D's rate.
    probe = real.clone().requires_grad_()
    (slope,) = torch.autograd.grad(seeded(loss.discriminate, probe, c).sum(), probe)
    ahead, behind = (seeded(loss.discriminate, real + h * slope, c).sum() for h in (1e-6, -1e-6))
    batch = Batch(real, c, None, c, None)
    assert seeded(loss.r1, batch)[0].item() * 4 == pytest.approx(float(ahead - behind) / 2e-6, rel=1e-4)

    parameters = list(loss.D.requires_grad_().parameters())
    gradients = torch.autograd.grad(seeded(loss.r1, batch)[0], parameters, materialize_grads=True)
    direction = [torch.randn_like(p) for p in parameters]
    values = []
    for h in (1e-8, -2e-8):
        with torch.no_grad():
            torch._foreach_add_(parameters, direction, alpha=h)
        values.append(seeded(loss.r1, batch)[0].item())
    predicted = sum((g * d).sum() for g, d in zip(gradients, direction, strict=True))
    assert float(predicted) == pytest.approx((values[0] - values[1]) / 2e-8, rel=1e-4)
