import copy
import json
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import spectral_norm

from dnnlib import UserError
from tests.helpers import ROOT, relative_error
from torch_utils.precision import set_precision
from training.networks import spectral
from training.networks.fastgan import Generator, Stem


def small(c_dim=0, resolution=32, channels=3, **kwargs):
    G = Generator(c_dim, resolution, channels, **{"z_dim": 16, "channel_max": 8, **kwargs})
    for name, parameter in G.named_parameters():
        if "noise_strength" in name or "norm" in name:
            nn.init.uniform_(parameter, 0.5, 1.5)
    return G


def inputs(G, batch=3):
    return torch.randn(batch, G.z_dim), torch.eye(5)[:batch, : G.c_dim]


@pytest.mark.parametrize("width", [3, 40])  # The gain goes on the weight, or on the output.
@pytest.mark.parametrize("kind", ["conv", "up", "stem"])
def test_spectral_layers_match_pytorch(kind, width):
    x = torch.randn(2, width, 4, 4)
    order = (0, 2, 3, 1)
    if kind == "conv":
        ours, theirs = spectral.Conv(width, width, 4, 2, 1), nn.Conv2d(width, width, 4, 2, 1, bias=False)
        plain_x = x
    elif kind == "up":
        ours, theirs = spectral.UpConv(width, width), nn.Conv2d(width, width, 3, 1, 1, bias=False)
        plain_x = F.interpolate(x, scale_factor=2)
    else:
        ours, theirs = Stem(width, 6), nn.ConvTranspose2d(width, 6, 4, bias=False)
        x, plain_x, order = x[:, :, 0, 0], x[:, :, :1, :1], (1, 2, 3, 0)
    assert ours.weight.std().item() == pytest.approx(theirs.weight.std().item(), rel=0.2)
    spectral_norm(theirs)
    ours.weight.data.copy_(theirs.weight_orig.permute(order))
    ours.u.copy_(theirs.weight_u)

    # Two training calls share one backward pass, as fakes and reals do.
    outputs = [
        torch.stack([layer(given), layer(2 * given), layer.eval()(given)])
        for layer, given in [(ours, x), (theirs, plain_x)]
    ]
    assert relative_error(*outputs) < 1e-5
    assert relative_error(ours.u, theirs.weight_u) < 1e-5
    upstream = torch.randn_like(outputs[0])
    for y in outputs:
        y.backward(upstream)
    assert relative_error(ours.weight.grad, theirs.weight_orig.grad.permute(order)) < 1e-5


def plain_generator(G, z, c):
    """FastGAN layer by layer, in training mode and with constant noise."""

    def weight(layer):
        matrix = layer.weight.flatten(1)
        v = F.normalize(matrix.T @ layer.u, dim=0).detach()
        return layer.weight / (matrix @ v).norm()

    def norm_and_glu(x, stage):
        x = F.batch_norm(x, None, None, stage.norm.weight, stage.norm.bias, training=True)
        if stage.norm.weight is None:
            code, maps = G.embedding[c.argmax(1)], (stage.class_gain, stage.class_bias)
            gain, bias = (F.linear(code, weight(layer), layer.bias)[..., None, None] for layer in maps)
            x = x * (1 + gain) + bias
        value, gate = x.chunk(2, 1)
        return value * gate.sigmoid()

    z = F.normalize(z) * G.z_dim**0.5
    x = norm_and_glu(F.conv_transpose2d(z[..., None, None], weight(G.stem.conv).permute(3, 0, 1, 2)), G.stem)
    maps = {4: x}
    for block in G.blocks.values():
        x = F.interpolate(x, scale_factor=2)
        for index, stage in enumerate(block.stages):
            x = F.conv2d(x, weight(stage.conv).permute(0, 3, 1, 2), padding=1)
            if not G.init_kwargs["lite"]:
                x = x + block.noise_strength[0 if G.c_dim else index] * stage.noise_const
            x = norm_and_glu(x, stage)
        size = x.shape[2]
        if size >= 64:
            gate = G.gates[str(size)]
            kernel = weight(gate.squeeze).unflatten(1, (4, 4, -1)).permute(0, 3, 1, 2)
            squeezed = F.silu(F.conv2d(F.adaptive_avg_pool2d(maps[size // 16], 4), kernel))
            x = x * F.conv2d(squeezed, weight(gate.excite)[..., None, None]).sigmoid()
        maps[size] = x
    return F.conv2d(x, weight(G.to_image).permute(0, 3, 1, 2), G.image_bias, padding=1)


@pytest.mark.parametrize(
    ("c_dim", "lite", "resolution", "width"),
    [(0, False, 128, 8), (0, True, 128, 8), (5, False, 64, 8), (5, True, 64, 8), (0, False, 32, 64)],
)
def test_matches_the_plain_formulation(c_dim, lite, resolution, width):
    G = small(c_dim, resolution, lite=lite, channel_max=width)
    z, c = inputs(G)
    expected, actual = plain_generator(G, z, c), G(z, c, noise_mode="const")
    assert relative_error(actual, expected) < 1e-4
    upstream = torch.randn_like(actual)
    # This also fails if a parameter is unused.
    gradients = (torch.autograd.grad(y, list(G.parameters()), upstream) for y in (actual, expected))
    assert max(map(relative_error, *gradients)) < 1e-3


@pytest.mark.parametrize("resolution", [32, 64, 128, 256, 512, 1024])
def test_every_size_runs_on_meta_at_the_published_widths(resolution):
    with torch.device("meta"):
        G = Generator(4, resolution, 1, lite=resolution > 64)
        z, c = torch.empty(2, 256), torch.empty(2, 4)
    assert G(z, c).shape == (2, 1, resolution, resolution)
    widths = [len(stage.conv.weight) // 2 for stage in [G.stem, *(b.stages[0] for b in G.blocks.values())]]
    assert widths == [2048, 1024, 512, 256, 256, 128, 64, 32, 16][: len(widths)]
    assert list(G.gates) == [str(size) for size in (64, 128, 256, 512) if size <= resolution]


def test_widths_scale_and_cap():
    G = Generator(0, 64, 3, z_dim=4, lite=True, channel_base=2048, channel_max=48)
    assert [len(block.stages[0].conv.weight) // 2 for block in G.blocks.values()] == [48, 32, 16, 16]


def test_noise_modes():
    G = small(5).eval()
    z, c = inputs(G)
    const = G(z, c, noise_mode="const")
    assert torch.equal(const, G(z, c, noise_mode="const"))
    assert relative_error(G(z[1:2], c[1:2], noise_mode="const"), const[1:2]) < 1e-5
    assert not torch.allclose(const, G(z, c, noise_mode="none"))
    assert not torch.allclose(G(z, c), G(z, c))
    assert not torch.allclose(const, G(z, c.roll(1, 1), noise_mode="const"))


def test_rebuilds_from_its_arguments_and_copies():
    G = small(5, 64)
    z, c = inputs(G)
    G(z, c)
    rebuilt = Generator(**json.loads(json.dumps(G.init_kwargs)))
    rebuilt.load_state_dict(G.state_dict())
    images = [network.eval()(z, c, noise_mode="const") for network in (G, rebuilt, copy.deepcopy(G))]
    assert torch.equal(images[0], images[1])
    assert torch.equal(images[0], images[2])


def test_low_precision_keeps_float32_outside():
    G = small(5, 64)
    z, c = inputs(G)
    exact = copy.deepcopy(G)(z, c, noise_mode="const")
    set_precision(G, "bf16")
    image = G(z, c, noise_mode="const")
    assert image.dtype == torch.float32
    assert 1e-4 < relative_error(image, exact) < 0.2
    assert all(g.isfinite().all() for g in torch.autograd.grad(image.square().mean(), list(G.parameters())))


def test_bad_input_is_refused():
    with pytest.raises(UserError, match=r"32 to 1024.*48"):
        Generator(0, 48, 3)
    G = small(5)
    with pytest.raises(ValueError, match="noise_mode"):
        G(*inputs(G), noise_mode="constant")
    with pytest.raises(ValueError, match="labels"):
        G(inputs(G)[0], None)


@pytest.mark.slow
def test_needs_no_timm():
    code = "import sys, training.networks.fastgan; sys.exit('timm' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


@pytest.mark.slow
def test_exports_to_onnx_for_any_batch(tmp_path):
    import onnxruntime

    G = small(5, 64, channel_max=64).eval()
    G.blocks["8"].stages[0].conv = spectral.UpConv(512, 128).eval()  # Wide enough for the other route.
    G.stem = small(5, channel_max=512).stem.eval()
    G.gates["64"].squeeze = spectral.Linear(16 * 512, 64).eval()
    batch = {0: torch.export.Dim("batch")}
    path = tmp_path / "G.onnx"
    torch.onnx.export(G, (*inputs(G), "const"), path, dynamic_shapes=(batch, batch, None))
    z, c = inputs(G, 5)
    (image,) = onnxruntime.InferenceSession(path).run(None, {"z": z.numpy(), "c": c.numpy()})
    assert relative_error(image, G(z, c, noise_mode="const")) < 1e-4
