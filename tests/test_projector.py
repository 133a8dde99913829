import types

import numpy as np
import pytest
import torch
from PIL import Image

from frugan.inference import projection
from metrics import detectors
from metrics.detectors import DETECTORS, Lpips
from tests.helpers import invoke, refusal
from tests.metrics_helpers import PixelDistance
from tests.model_helpers import read_picture, saved_stylegan2, small_networks


@pytest.fixture
def pixel_distance(monkeypatch):
    monkeypatch.setitem(DETECTORS, "lpips", types.SimpleNamespace(load=PixelDistance))


def test_the_search_finds_a_picture_that_the_model_can_draw():
    G, label = small_networks(use_noise=False)["G_ema"], torch.zeros(1, 0)
    target = G(torch.randn(1, 8), label)
    history = projection.project(G, label, target, PixelDistance(), 100)
    first, last = PixelDistance()(G.synthesis(history[[0, -1], None].expand(-1, G.num_ws, -1)), target)
    assert last < first / 20


def test_the_schedule():
    rates, jitters = zip(*map(projection.schedule, (0, 0.025, 0.375, 0.75, 0.875, 1)), strict=True)
    assert rates == pytest.approx([0, 0.05, 0.1, 0.1, 0.05, 0])
    assert jitters == pytest.approx([0.05, 0.05 * (29 / 30) ** 2, 0.0125, 0, 0, 0])


def test_the_noise_penalty_counts_both_axes_at_each_scale():
    stripes = torch.tensor([1.0, -1.0]).repeat(32, 16)
    assert projection.autocorrelation(torch.ones(32, 32)) == 6
    assert projection.autocorrelation(stripes) == 2


@pytest.mark.parametrize("channels", [1, 3])
def test_outputs(tmp_path, pixel_distance, channels):
    path, _ = saved_stylegan2(tmp_path, ["a", "b"], channels=channels)
    wide = np.zeros((40, 80, 3), np.uint8)
    wide[:, 20:60] = 180
    Image.fromarray(wide).save(tmp_path / "photo.png")
    flags = [f"--network={path}", f"--target={tmp_path / 'photo.png'}", "--class=a", "--num-steps=4"]
    first, second = tmp_path / "first", tmp_path / "second"
    invoke("projector", *flags, f"--outdir={first}")
    invoke("projector", *flags, f"--outdir={second}", "--save-video=false")
    assert {file.name for file in first.iterdir()} == {
        "proj.mp4",
        "proj.png",
        "projected_w.npz",
        "target.png",
    }
    assert not (second / "proj.mp4").exists()
    assert np.array_equal(read_picture(first / "target.png"), np.full((16, 16, channels), 180))
    invoke(
        "generate", f"--network={path}", f"--projected-w={second / 'projected_w.npz'}", f"--outdir={second}"
    )
    assert np.array_equal(read_picture(second / "proj00.png"), read_picture(first / "proj.png"))


def test_bad_targets(tmp_path, pixel_distance):
    path, _ = saved_stylegan2(tmp_path)
    flags = [f"--network={path}", f"--outdir={tmp_path}"]
    assert "cannot read the target" in refusal("projector", *flags, f"--target={path}")
    Image.new("RGB", (64, 64)).save(tmp_path / "target.png")
    assert "would replace the target" in refusal("projector", *flags, f"--target={tmp_path / 'target.png'}")


@pytest.mark.slow
def test_the_search_descends_through_lpips(tmp_path, monkeypatch):
    """With random weights, and without VGG's large dense layers, which LPIPS never reads."""
    from torchvision.models import vgg

    features = vgg.make_layers(vgg.cfgs["D"])
    for layer in features.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    monkeypatch.setattr(detectors, "load_file", lambda path: {})
    monkeypatch.setattr(detectors, "timm_network", lambda *_: torch.nn.ModuleDict({"features": features}))
    widths = enumerate((64, 128, 256, 512, 512))
    torch.save({f"lin{i}.model.1.weight": torch.rand(1, n, 1, 1) for i, n in widths}, tmp_path / "lin.pth")
    lpips = Lpips(None, tmp_path / "lin.pth").requires_grad_(False)
    G, label = small_networks(resolution=32, use_noise=False)["G_ema"], torch.zeros(1, 0)
    target = G(torch.randn(1, 8), label)
    history = projection.project(G, label, target, lpips, 60)
    first, last = (lpips(G.synthesis(w.expand(1, G.num_ws, -1)), target) for w in history[[0, -1]])
    assert last < first / 2
