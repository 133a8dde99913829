"""A whole family in one file: its networks, loss, optimisers, flag and preset."""

import json
from typing import ClassVar

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from dnnlib.flags import COUNT, option
from frugan import GANLoss, Learner, Phase
from tests.helpers import invoke, refusal
from tests.model_helpers import read_picture
from tests.train_helpers import assert_same_state, at_iteration, states
from training.families import FAMILIES
from training.families.family import Architecture, Family, Network, Optimiser, Preset


class Painter(nn.Module):
    abilities, z_dim = (), 4

    def __init__(self, c_dim, img_resolution, img_channels, hidden):
        super().__init__()
        self.init_kwargs = {
            "c_dim": c_dim,
            "img_resolution": img_resolution,
            "img_channels": img_channels,
            "hidden": hidden,
        }
        vars(self).update(self.init_kwargs)
        self.layers = nn.Sequential(
            nn.Linear(4, hidden), nn.ReLU(), nn.Linear(hidden, img_channels * img_resolution**2)
        )

    def forward(self, z, c, noise_mode="const"):
        return self.layers(z).tanh().unflatten(1, (self.img_channels, self.img_resolution, -1))


class Critic(nn.Linear):
    def __init__(self, **shape):
        super().__init__(shape["img_channels"] * shape["img_resolution"] ** 2, 1)
        self.init_kwargs = shape
        vars(self).update(shape)


class LeastSquares(GANLoss):
    def phases(self):
        return [
            Phase("Gmain", self.g_main, (Learner("G", "G"),)),
            Phase("Dmain", self.d_main, (Learner("D", "D"),)),
        ]

    def discriminate(self, images, c):
        return self.D(self.pixel_pipe(images).flatten(1))

    def d_penalty(self, margins):
        return F.mse_loss(margins, torch.ones_like(margins), reduction="none")

    g_penalty = d_penalty


class Toy(Family):
    name = "toy"
    G, D = Network("toy.G", f"{__name__}.Painter"), Network("toy.D", f"{__name__}.Critic")
    loss = f"{__name__}.LeastSquares"
    presets: ClassVar = {"toy": Preset(batch=4, aug=(), lr=0.01)}
    optimisers: ClassVar = {
        "G": Optimiser(arguments={"betas": (0.5, 0.9)}, schedule=lambda kimg: float(kimg < 0.04)),
        "D": Optimiser("torch.optim.RMSprop", {}),
    }
    sizes = (8, 16)
    flags = (option("--hidden", COUNT, "Toy: G's width"),)

    def architecture(self, request):
        shape = request.data.image_shape
        return Architecture(shape | {"hidden": request.flag("hidden", 8)}, shape)


TOY = [
    "--cfg=toy",
    "--hidden=5",
    "--resolution=8",
    "--aug=dani",
    "--reject=qaddrs",
    "--ada-kimg=0.03",
    "--target=0",
]


@pytest.fixture(autouse=True)
def toy(monkeypatch, tmp_path):
    monkeypatch.setitem(FAMILIES, "toy", Toy())
    monkeypatch.chdir(tmp_path)


def test_it_trains_resumes_generates_exports_and_fine_tunes(tmp_path):
    invoke("train", *TOY, "--run-dir=whole", "--kimg=0.064")
    invoke("train", *TOY, "--run-dir=parts", "--kimg=0.024")
    invoke("train", "--resume=parts", "--kimg=0.064")
    assert_same_state(tmp_path / "whole", tmp_path / "parts")
    assert json.loads((tmp_path / "whole/training_options.json").read_text())["G_kwargs"]["hidden"] == 5
    assert "adam.D.weight.square_avg" in safetensors.torch.load_file(states(tmp_path / "whole")[-1])

    invoke("generate", "--network=whole", "--seeds=3,4", "--video=gif", "--frames=2", "--outdir=out")
    invoke("export", "--network=whole", "--out=toy.onnx")
    z = np.random.RandomState(3).randn(1, 4).astype(np.float32)
    (image,) = onnxruntime.InferenceSession("toy.onnx").run(None, {"z": z})[0]
    assert np.abs(read_picture("out/seed0003.png") - (image.transpose(1, 2, 0) * 127.5 + 127.5)).max() <= 1

    snapshot = sorted(tmp_path.glob("whole/network-*"))[-1]
    assert "Fine-tuning" in invoke("train", "--cfg=toy", f"--resume={snapshot}", "--kimg=0.004").stdout
    assert "fine-tune it with --cfg=toy" in refusal("train", "--cfg=auto", f"--resume={snapshot}")
    assert "mean code" in refusal("generate", "--network=whole", "--seeds=0", "--trunc=0.5", "--outdir=out")


def test_its_schedule_acts(monkeypatch):
    weights = []
    for iteration in (9, 10, 16):
        at_iteration(
            monkeypatch, iteration, lambda trainer: weights.append(trainer.loss.G.layers[0].weight.clone())
        )
    invoke("train", *TOY, "--kimg=0.064")
    assert not torch.equal(weights[0], weights[1]) and torch.equal(weights[1], weights[2])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--hidden=3"], "--hidden would have no effect: it needs --cfg=toy"),
        ([*TOY, "--cbase=64"], "--cbase would have no effect"),
        ([*TOY, "--gamma=1"], "--gamma would have no effect: it needs --cfg=auto"),
        (["--cfg=toy", "--resolution=32"], "trains at 8 to 16 px"),
    ],
)
def test_its_flags_and_sizes_are_checked(flags, cause):
    assert cause in refusal("train", *flags)
