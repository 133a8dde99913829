"""The parts of `--cfg=quick`, each against an independent computation."""

import itertools

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F

from benchmarks.synthetic import random_batch
from tests.builders import QUICK, phase_named, set_p, trainer_for
from tests.helpers import relative_error
from torch_utils.muon import Muon
from torch_utils.ops.frozen_layers import halving_depthwise
from torch_utils.ops.warping import pixel_centres, resized, resizer, warp
from training.loss.quick import alignment, codes
from training.loss.quick.bank import Bank, choose_anchors
from training.networks.quick_features import Features
from training.networks.quick_generator import LOOK, Generator, Mapping
from training.step.acceleration import compile_phase


@pytest.mark.parametrize("shape", [(8, 3, 3, 4), (40, 6)])
def test_a_muon_step_is_the_gradients_polar_factor_at_the_rate(shape):
    weight = torch.nn.Parameter(torch.zeros(shape))
    weight.grad = torch.randn(shape)
    Muon([weight], lr=0.1).step()
    left, _, right = torch.linalg.svd(weight.grad.flatten(1), full_matrices=False)
    assert F.cosine_similarity(-weight.flatten(), (left @ right).flatten(), 0) > 0.97
    assert float(weight.detach().square().mean().sqrt()) == pytest.approx(
        0.1, rel=0.3
    )  # Singular values end near 1.


@pytest.mark.parametrize(("size", "side"), [(3, 8), (3, 7), (5, 8), (5, 7)])
@pytest.mark.parametrize("padded", [True, False])
def test_the_fast_depthwise_gradient_is_pytorchs(size, side, padded):
    x, weight, bias = (torch.randn(s).bfloat16() for s in ((2, 6, side, side), (6, 1, size, size), 6))
    ours = halving_depthwise(x.requires_grad_(), weight, bias, padded * (size // 2))
    theirs = F.conv2d(x.float(), weight.float(), bias.float(), 2, padded * (size // 2), groups=6)
    slope = torch.randn_like(ours)
    assert relative_error(ours, theirs) < 0.01
    assert relative_error(*(torch.autograd.grad(y, x, slope.to(y.dtype))[0] for y in (ours, theirs))) < 0.01


def test_the_features_and_their_gradient_are_timms(tmp_path):
    model = timm.create_model("efficientnet_lite0")
    for _ in range(30):  # Running statistics that keep the values alive.
        model(torch.randn(2, 3, 64, 64))
    safetensors.torch.save_file(model.eval().state_dict(), tmp_path / "weights.safetensors")
    (features := Features("efficientnet_lite0.ra_in1k")).load(tmp_path / "weights.safetensors")
    image = torch.rand(2, 3, 64, 64, requires_grad=True)
    mean, std = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    theirs = model.forward_intermediates((image - mean) / std, indices=[1, 2, 3], intermediates_only=True)
    ours = features(2 * image - 1, (1, 2, 4), torch.float32)
    assert max(map(relative_error, ours, theirs)) < 1e-4
    assert (
        relative_error(*(torch.autograd.grad(maps[-1].square().sum(), image)[0] for maps in (ours, theirs)))
        < 1e-2
    )


def test_resizing_by_products_is_interpolation():
    x = torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(resized(x, resizer(8, 32)), F.interpolate(x, 32, mode="bilinear"))


def test_alignment_finds_known_shifts_and_its_flows_invert():
    shifts = 0.3 * torch.rand(12, 2, 1, 1) - 0.15
    landmarks = 1.2 * torch.rand(40, 2, 1, 1) - 0.6
    places = pixel_centres((16, 16), torch.device("cpu"))
    maps = (-((places - shifts)[:, None] - landmarks).square().sum(2) / 0.08).exp()
    flows, _ = alignment.align([maps], alignment.STEPS)
    assert relative_error(flows[:, :, 5:11, 5:11].mean((2, 3)), (shifts - shifts.mean(0)).flatten(1)) < 0.2
    inverse = alignment.inverted(flows)
    assert (inverse + warp(flows, inverse)).abs().max() < 0.005


def test_latents_fall_among_the_codes_of_their_own_class(monkeypatch):
    monkeypatch.setattr(codes, "FITTING_STEPS", 200)
    labels, points = torch.eye(2).repeat(15, 1), torch.randn(30, 32)
    points[:, -1] = 6 * labels[:, 0] - 3
    codes.fit_mapping(mapping := Mapping(2), points, labels, codes.MIXED, torch.float32)
    c = torch.eye(2).repeat(300, 1)
    drawn = mapping(torch.randn(600, LOOK), c)
    assert (drawn[:, -1] - (6 * c[:, 0] - 3)).abs().max() < 1
    nearest = torch.cdist(drawn, points).min(1)
    assert len(nearest.indices.unique()) == 30 and nearest.values.min() > 1


@pytest.fixture
def stocked():
    maps = torch.randn(6, 3, 16, 16)
    bank = Bank(
        torch.randint(256, (6, 3, 32, 32), dtype=torch.uint8),
        torch.eye(2).repeat(3, 1),
        [(3, 16, 16)],
        (8, 8),
        torch.float32,
    )
    bank.levels[0].store(0, maps)
    bank.finish()
    return bank, maps


def test_patches_come_from_the_same_place_and_class_but_not_from_the_nearest_photo(stocked):
    bank, maps = stocked
    assert torch.equal(bank.maps(torch.tensor([4, 1]))[0], maps[[4, 1]])
    sample, errors = maps[2] + 0.5 * torch.randn(3, 16, 16), []
    for y, x in itertools.product(range(0, 16, 2), repeat=2):
        own, *others = (each[:, y : y + 2, x : x + 2].flatten() for each in (sample, maps[0], maps[4]))
        errors.append((own - max(others, key=lambda other: F.cosine_similarity(own, other, 0))).abs().mean())
    torch.testing.assert_close(
        bank.patch_errors([sample[None]], torch.eye(2)[:1])[0], torch.stack(errors).mean()
    )


def test_with_label_vectors_a_copy_is_still_no_target():
    maps, years = torch.randn(30, 3, 16, 16), 2000 + 10 * torch.randn(30, 40)
    bank = Bank(torch.zeros(30, 3, 32, 32, dtype=torch.uint8), years, [(3, 16, 16)], (8, 8), torch.float32)
    bank.levels[0].store(0, maps)
    assert 0.6 < bank.patch_errors([maps[:4]], years[:4]).min() < 0.95  # One unrelated photo would give 1.13.


def test_measurements_of_any_size_leave_g_in_range():
    G, years = Generator(2, 32, 3, 16), 2000 + 20 * torch.randn(8, 2)
    G.mapping.scaled.fit(years)
    assert G(torch.randn(8, G.z_dim), years).detach().std() < 2


@pytest.mark.parametrize("originals", [300, 5000])
def test_anchors_are_different_photos_and_reach_every_class(originals):
    class Mirrored:
        num_originals = originals

        def __len__(self):
            return 2 * originals

        def labels(self, indices):
            return np.eye(2)[(indices % originals == 7).astype(int)]

    anchors = choose_anchors(Mirrored(), 512)
    assert len(set(anchors)) == 512 and 7 in anchors and len(set(anchors % originals)) == min(originals, 511)


def test_only_samples_near_a_photo_are_repelled(stocked):
    bank, maps = stocked
    images = torch.cat([bank.images(torch.tensor([3])), 2 * torch.rand(1, 3, 32, 32) - 1])
    nearness = bank.nearness(images, torch.stack([maps[3], torch.randn(3, 16, 16)]))
    assert nearness.tolist() == pytest.approx([0.65 + 0.7, 0], abs=0.01)


def test_the_shared_pass_gives_each_network_the_gradient_of_its_own_loss():
    others = ["anchor", "patches", "repulsion"]
    trainer = trainer_for(**QUICK, aug=["noaug"], without=others)
    loss, phase = trainer.loss, phase_named(trainer, "GDmain")
    loss._all_anchored = False
    for head, x in zip(loss.D.heads, loss.D.raw_maps(torch.rand(4, 3, 32, 32)), strict=True):
        head.gain.fill_(1 / x.std())
    loss.eval()  # Both computations then see the same spectral norms, and no sample another in G.
    trainer.begin(*random_batch(trainer))
    batch = phase.rounds[0]
    batch.z.normal_()
    flat = phase.mean_gradient()
    G_weights, D_weights = (
        list(loss.G.kernels.requires_grad_().parameters()),
        list(loss.D.requires_grad_().parameters()),
    )
    fake, real = loss.D(loss.G(batch.z, None), None), loss.D(batch.real, None)
    for_G = torch.autograd.grad(-0.12 * fake.mean(), G_weights, retain_graph=True)
    for_D = torch.autograd.grad(F.relu(1 + fake).mean() + F.relu(1 - real).mean(), D_weights)
    for_G, for_D = (torch.cat([each.flatten() for each in part]) for part in (for_G, for_D))
    assert (
        relative_error(flat[: len(for_G)], for_G) < 0.02 and relative_error(flat[-len(for_D) :], for_D) < 0.02
    )


@pytest.mark.parametrize("aug", [["dani"], ["diffaug", "diffusion"]])
def test_no_phase_reads_on_the_host(aug):
    trainer = trainer_for("meta", **QUICK, aug=aug, reject="qaddrs", label_dim=2, batch_gpu=2)
    for iteration in (0, 400):
        trainer.iteration = iteration
        trainer.step(*random_batch(trainer))
    assert all(phase.last_milliseconds() for phase in trainer.phases)


@pytest.mark.slow
def test_the_game_compiles():
    trainer = trainer_for(**QUICK, aug=["dani"], reject="qaddrs", label_dim=2)
    set_p(trainer, 0.5)
    trainer.begin(*random_batch(trainer))
    assert compile_phase(trainer, phase_named(trainer, "GDmain")) is None


def test_the_label_term_falls_once_d_has_learned_the_classes():
    loss = trainer_for(**QUICK, label_dim=2, cmax=16).loss
    for level in loss.bank.levels:
        level.cells.normal_().add_(loss.bank.labels[:, :1] - 0.5)
    indices, optimiser = torch.arange(8), torch.optim.Adam(loss.D.requires_grad_().parameters(), 0.01)
    maps, c = loss.bank.maps(indices), loss.bank.labels[indices]
    for _ in range(20):
        optimiser.zero_grad()
        loss._label_errors(maps, c)[1].mean().backward()
        optimiser.step()
    right, wrong = (sum(loss._label_errors(maps, label)[0].sum() for _ in range(4)) for label in (c, 1 - c))
    assert right < 0.2 * wrong
