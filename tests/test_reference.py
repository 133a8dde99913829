"""Against values computed by NVIDIA's code."""

import functools
import json
import math

import numpy as np
import pytest
import torch

import legacy
from frugan_core.loss import Batch
from frugan_core.overfitting import OverfittingController
from tests.helpers import reference_file, relative_error
from torch_utils.ops.upfirdn2d import setup_filter, upfirdn2d
from training.augment.ada import DICE_WIDTH, AugmentPipe, Dice
from training.augment.catalogue import AUGPIPES
from training.loss.stylegan2 import StyleGAN2Loss
from training.step.phases import PhaseGradient

WITH_GRADIENTS = ["ada-rgb32", "ada-cond-gray16"]


def load(name):
    with reference_file(f"{name}.pkl").open("rb") as file:
        networks = legacy.load_network_pkl(file)
    return networks, {k: torch.tensor(v) for k, v in np.load(reference_file(f"{name}.npz")).items()}


@pytest.mark.parametrize("name", [*WITH_GRADIENTS, "stylegan3-repo-rgb32"])
def test_images_and_logits(name):
    networks, ref = load(name)
    G, z, c = networks["G_ema"], ref["z"], ref["c"]
    ours = {
        "ws": G.mapping(z, c),
        "img": G(z, c, noise_mode="const"),
        "img_no_noise": G(z, c, noise_mode="none"),
        "img_psi07_cutoff4": G(z, c, truncation_psi=0.7, truncation_cutoff=4, noise_mode="const"),
        "logits_real": networks["D"](ref["real"], c),
    }
    for key, value in ours.items():
        assert relative_error(value, ref[key]) < 1e-4, key


@pytest.mark.parametrize("name", WITH_GRADIENTS)
@pytest.mark.parametrize(
    ("ours", "theirs"), [("Gmain", "Gmain"), ("Dmain", "Dmain"), ("Dreg", "R1"), ("Greg", "PL")]
)
def test_phase_gradients(name, ours, theirs, monkeypatch):
    networks, ref = load(name)
    G, D = networks["G"], networks["D"]
    G.synthesis.forward = functools.partial(G.synthesis.forward, noise_mode="const")
    loss = StyleGAN2Loss(
        G=G,
        D=D,
        pipes=[],
        controller=OverfittingController(4),
        r1_gamma=2,
        style_mixing_prob=0,
        pl_weight=1,
        pl_decay=0,
    )
    z, c = ref["z"], ref["c"]
    if theirs == "PL":  # It uses the first half of its batch, and scales its noise itself.
        z, c = z.repeat(2, 1), c.repeat(2, 1)
        monkeypatch.setattr(torch, "randn", lambda *_, **__: ref["pl_noise"] * G.img_resolution)
    phase = next(phase for phase in loss.phases() if phase.name == ours)
    flat, _ = PhaseGradient(loss, phase)(*Batch(ref["real"], ref["c"], z, c, torch.tensor(0)))

    named = dict(loss.get_submodule(ours[0]).named_parameters())
    gradients = (flat / phase.interval).split([parameter.numel() for parameter in named.values()])
    assert {key for key in ref if key.startswith(f"{theirs}/")} - {f"{theirs}/loss"} <= {
        f"{theirs}/{k}" for k in named
    }
    for key, gradient in zip(named, gradients, strict=True):
        expected = ref.get(f"{theirs}/{key}", torch.zeros_like(gradient)).flatten()
        assert (gradient - expected).norm() <= 1e-3 * expected.norm() + 1e-9, key


def test_upfirdn2d():
    ref = np.load(reference_file("upfirdn2d.npz"))
    for index, case in enumerate(json.loads(str(ref["cases"]))):
        taps = setup_filter(case.pop("taps"))
        assert relative_error(taps, ref[f"{index}/filter"]) < 1e-6
        assert (
            relative_error(upfirdn2d(torch.tensor(ref["input"]), taps, **case), ref[f"{index}/output"]) < 1e-5
        )


@pytest.mark.parametrize("quantile", [0.2, 0.8])
@pytest.mark.parametrize("name", [*AUGPIPES["bgcf"], "cutout", "bgc", "bgc-gray"])
def test_ada_transforms(name, quantile):
    ref = np.load(reference_file("augment.npz"))
    images = torch.tensor(ref["input"])[:, : 1 if name.endswith("gray") else 3]
    transforms = AUGPIPES["bgc"] if name.startswith("bgc") else [name]
    full = functools.partial(torch.full, (1, DICE_WIDTH))
    # The reference takes erfinv(2q - 1), with no √2, as the normal's quantile.
    normal = torch.erfinv(full(2 * quantile - 1))
    dice = {transform: Dice(full(0.0), full(quantile), normal) for transform in transforms}
    if "rotate" in dice:
        dice["rotate"].gate[:, 1] = math.inf  # No second rotation.
    assert (
        relative_error(AugmentPipe(transforms, p=1).transform(images, dice), ref[f"{name}/{quantile}"]) < 1e-4
    )
