import copy
import json
import os

import huggingface_hub
import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from dnnlib import UserError, cache_dir
from tests.helpers import relative_error
from torch_utils.precision import set_precision
from training.networks.backbone import prefetch_features
from training.networks.fastgan import Generator
from training.networks.freezing import freeze
from training.networks.projected import Discriminator, Mixer, stretched

TINY = "test_efficientnet"


def small(c_dim=0, resolution=64, channels=3, features=TINY, **kwargs):
    return Discriminator(c_dim, resolution, channels, features, 64, **{"channel_max": 8, **kwargs})


def randomise_norms(model):
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for tensor, low in [(norm.weight, 0.5), (norm.running_var, 0.5), (norm.bias, -0.5)]:
                nn.init.uniform_(tensor, low, low + 1)
            nn.init.normal_(norm.running_mean, std=0.2)
    return model


def classifier_state(name=TINY):
    return randomise_norms(timm.create_model(name)).state_dict()


@pytest.mark.parametrize("name", ["tf_efficientnet_lite0", "resnet10t", "test_convnext"])
def test_backbone_is_timms_with_shifted_statistics(name, tmp_path):
    state = classifier_state(name)
    save_file(state, tmp_path / "weights.safetensors")
    D = small(features=name)
    stream = torch.get_rng_state()
    D.load_features(tmp_path / "weights.safetensors")
    assert torch.equal(stream, torch.get_rng_state())
    assert not any(isinstance(module, nn.BatchNorm2d) for module in D.modules())

    model = timm.create_model(name)
    model.load_state_dict(state)
    config = model.pretrained_cfg
    with torch.no_grad():
        model.train()(torch.zeros(1, *config["input_size"]))
    img = (torch.rand(2, 3, 64, 64) * 2 - 1).requires_grad_()
    mean, std = (torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = model.eval().forward_intermediates(((img + 1) / 2 - mean) / std, intermediates_only=True)[-4:]
    actual = D.train().backbone(img, torch.float32)
    assert max(map(relative_error, actual, expected)) < 1e-4
    slopes = (torch.autograd.grad(sum(x.square().sum() for x in maps), img)[0] for maps in (actual, expected))
    assert relative_error(*slopes) < 1e-2  # Rounding moves a few values across a ReLU's kink.


def test_folding_leaves_outputs_that_others_read():
    class Tangle(nn.Module):
        def __init__(self):
            super().__init__()
            self.convs = nn.ModuleList(nn.Conv2d(3, 3, 1) for _ in range(5))
            self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(5))

        def forward(self, x):
            private, skipped, returned, activated, reused = (conv(x) for conv in self.convs)
            inputs = private, skipped, returned, activated.relu_(), reused
            normalised = [norm(y) for norm, y in zip(self.norms, inputs, strict=True)]
            return [*normalised, skipped + 1, returned, self.convs[4](-x)]

    network, x = randomise_norms(Tangle()).eval(), torch.randn(2, 3, 4, 4)
    expected = network(x)
    freeze(network, x)
    assert [isinstance(norm, nn.Identity) for norm in network.norms] == [True, False, False, False, False]
    assert max(map(relative_error, network(x), expected)) < 1e-6
    assert not list(network.parameters())


def test_mixer_is_ccm_then_csm():
    ccm, csm = nn.Linear(5, 8), nn.Linear(8, 4)
    tap, coarser = torch.randn(2, 5, 6, 6), torch.randn(2, 8, 6, 6)

    def pointwise(layer, x):
        return F.conv2d(x, layer.weight[..., None, None], layer.bias)

    for given, added in (coarser, coarser), (None, 0):
        x = F.interpolate(pointwise(ccm, tap) + added, scale_factor=2, mode="bilinear", align_corners=True)
        assert relative_error(Mixer(ccm, csm, (12, 12))(tap, given), pointwise(csm, x)) < 1e-6


@pytest.mark.parametrize(("side", "size"), [(1, 2), (7, 14), (4, 7)])
def test_the_gpus_enlargement_is_bilinear(side, size):
    x = torch.randn(2, 3, side, side)
    expected = F.interpolate(x, size, mode="bilinear", align_corners=True)
    assert relative_error(stretched(x.permute(0, 2, 3, 1), (size, size)).permute(0, 3, 1, 2), expected) < 1e-6


@pytest.mark.parametrize("c_dim", [0, 3])
def test_scale_discriminator_matches_the_plain_formulation(c_dim):
    scale = small(c_dim, 256).scales[2].eval()
    x, c = torch.randn(3, 8, 32, 32), torch.eye(3)[:, :c_dim]

    def weight(conv):
        return conv.weight.permute(0, 3, 1, 2) / (conv.u @ conv.weight.flatten(1) @ conv.v)

    y = x
    for conv, _, _ in scale.blocks:
        y = F.leaky_relu(F.conv2d(y, weight(conv), stride=2, padding=1) / (1 + 1e-5) ** 0.5, 0.2)
    y = F.conv2d(y, weight(scale.to_logits))
    if c_dim:
        y = torch.einsum("bchw,bc->bhw", y, F.leaky_relu(scale.to_code(scale.embedding), 0.2)) / 8
    assert relative_error(scale(x, c), y.reshape(3, 25)) < 1e-5


@pytest.mark.parametrize(("resolution", "logits"), [(32, 64), (256, 100)])
def test_published_shapes_on_meta(resolution, logits):
    D = Discriminator(0, resolution, 3).to("meta")
    img = torch.empty(2, 3, resolution, resolution, device="meta", requires_grad=True)
    side = max(resolution, 224)
    shapes = [(64, side // 2), (64, side // 4), (128, side // 8), (256, side // 16)]
    assert [x.shape[1:3] for x in D.project(img)] == shapes
    assert [channels for channels, *_ in D.backbone.shapes] == [24, 40, 112, 320]
    widths = [[len(block[0].weight) for block in scale.blocks] for scale in D.scales]
    assert widths == [[64, 128, 256, 512], [128, 256, 512], [256, 512], [512]]
    y = D(img, None)
    assert y.shape == (2, logits)
    torch.autograd.grad(y.sum(), [img, *D.parameters()])


@pytest.mark.parametrize("min_resolution", [64, 75, 100, 128])
def test_small_and_odd_sizes_train_on_one_grey_image(min_resolution):
    D = Discriminator(0, 32, 1, TINY, min_resolution, channel_max=8)
    gradients = torch.autograd.grad(D(torch.randn(1, 1, 32, 32), None).square().sum(), list(D.parameters()))
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)


def test_only_the_discriminators_change():
    D = small().train().requires_grad_(True)
    assert all(name.startswith("scales.") for name, _ in D.named_parameters())
    assert not any(module.training for module in D.backbone.modules())
    before = copy.deepcopy(D.state_dict())
    D(torch.randn(2, 3, 64, 64), None)
    changed = {key for key, tensor in D.state_dict().items() if not torch.equal(tensor, before[key])}
    assert {key.split(".")[0] for key in changed} == {"scales"}
    assert {key.split(".")[-1] for key in changed} == {"u", "v", "running_mean", "running_var"}


@pytest.mark.parametrize("position", ["first", "last"])
def test_feature_pipe_sees_each_map_once(position):
    D, img = small(noise_position=position), torch.randn(2, 3, 64, 64)
    seen = []
    maps = D.project(img, lambda x: seen.append(x) or torch.zeros_like(x))
    expected = D.backbone(img, torch.float32) if position == "first" else D.project(img)
    assert all(torch.equal(*pair) for pair in zip(seen, expected, strict=True))
    assert all(torch.equal(x[0], x[1]) for x in maps)
    assert all(x.any() == (position == "first") for x in maps)  # The mixers add their biases.


def test_rebuilds_from_its_state_alone(tmp_path):
    torch.save({"state_dict": classifier_state()}, tmp_path / "weights.pth")
    D = small(3)
    D.load_features(tmp_path / "weights.pth")
    rebuilt = Discriminator(**json.loads(json.dumps(D.init_kwargs)))
    rebuilt.load_state_dict(D.state_dict())
    img, c = torch.randn(3, 3, 64, 64), torch.eye(3)
    assert torch.equal(D(img, c), rebuilt(img, c))


def test_low_precision_keeps_float32_outside():
    D, img = small(3), torch.randn(3, 3, 64, 64)
    exact = copy.deepcopy(D)(img, torch.eye(3))
    set_precision(D, "bf16")
    logits = D(img, torch.eye(3))
    assert logits.dtype == torch.float32
    assert 1e-4 < relative_error(logits, exact) < 0.3
    assert {tensor.dtype for tensor in D.state_dict().values()} == {torch.float32}


class Phase(nn.Module):
    def __init__(self):
        super().__init__()
        self.G, self.D = Generator(3, 32, 3, z_dim=8, channel_max=64), small(3, 32)

    def forward(self, z, c, reals):
        loss = self.D(self.G(z, c), c).mean() - self.D(reals, c).square().mean()
        return torch.autograd.grad(loss, list(self.parameters()))


def test_traced_phase_has_eager_gradients_and_state():
    phase = Phase()
    batch = torch.randn(3, 8), torch.eye(3), torch.randn(3, 3, 32, 32)
    state = copy.deepcopy(phase.state_dict())
    trained = dict(phase.named_parameters())

    def function(state, batch):
        state = {key: tensor.detach().requires_grad_(key in trained) for key, tensor in state.items()}
        return torch.func.functional_call(phase, state, batch)

    graph = make_fx(function, tracing_mode="fake")(dict(state), batch)
    assert not graph.graph.find_nodes(op="get_attr")
    results = []
    for run in lambda: graph(dict(state), batch), lambda: phase(*batch):
        torch.manual_seed(1)
        results.append(run())
    assert max(map(relative_error, *results)) < 1e-4
    assert max(relative_error(state[key], tensor) for key, tensor in phase.state_dict().items()) < 1e-5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"features": "tf_efficentnet_lite0"}, "nearest names are tf_efficientnet_lite0"),
        ({"features": "resnet18.a9_in1k"}, r"nearest names are resnet18\.a"),
        ({"features": "hf-hub:timm/resnet18.a1_in1k"}, "no model"),
        ({"features": "test_vit"}, "not a convolutional network"),
        ({"min_resolution": 48}, "at least 64 px"),
        ({"img_channels": 4}, "grey or RGB"),
        ({"noise_position": "middle"}, "first or last"),
    ],
)
def test_bad_settings_are_refused(arguments, message):
    with pytest.raises(UserError, match=message) as refusal:
        Discriminator(**{"c_dim": 0, "img_resolution": 32, "img_channels": 3, **arguments})
    assert "\n" not in str(refusal.value)


def test_bad_weights_are_refused_and_change_nothing(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    state, stem = classifier_state(), "conv_stem.weight"
    files = {
        "lacking.pth": ({key: state[key] for key in state if key != stem}, f"{stem} is missing"),
        "deeper.pth": ({**state, "blocks.9.weight": torch.ones(1)}, "does not belong"),
        "narrower.pth": ({**state, stem: state[stem][1:]}, "has shape"),
        "diverged.pth": ({**state, stem: state[stem] / 0}, "not finite"),
        "tensor.pth": (state[stem], "damaged"),
        "code.pth": ({stem: Payload()}, "damaged"),
    }
    for name, (content, _) in files.items():
        torch.save(content, tmp_path / name)
    save_file(state, tmp_path / "cut.safetensors")
    os.truncate(tmp_path / "cut.safetensors", 50_000)
    files |= {"cut.safetensors": (None, "damaged"), "absent.pth": (None, "no such")}

    D = small()
    before = copy.deepcopy(D.state_dict())
    for name, (_, message) in files.items():
        with pytest.raises(UserError, match=f"{name}.*{message}"):
            D.load_features(tmp_path / name)
    assert all(torch.equal(tensor, before[key]) for key, tensor in D.state_dict().items())
    assert not (tmp_path / "executed").exists()


def test_offline_uses_the_cache_or_names_the_download(tmp_path, monkeypatch):
    def unreachable(*args, **kwargs):
        raise ConnectionError("no route\nto host")

    monkeypatch.setenv("FRUGAN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    D = small()
    with pytest.raises(UserError, match=rf"huggingface.co/timm/{TINY}.*\(no route\).*local weights file"):
        D.load_features(None)

    folder = cache_dir("features", "models--" + timm.get_pretrained_cfg(TINY).hf_hub_id.replace("/", "--"))
    path = folder / "snapshots" / "abc" / "model.safetensors"
    path.parent.mkdir(parents=True)
    (folder / "refs").mkdir()
    (folder / "refs" / "main").write_text("abc")
    save_file(classifier_state(), path)
    assert prefetch_features(TINY) == path
    before = D.backbone.network.conv_stem.weight.clone()
    D.load_features(None)
    assert not torch.equal(before, D.backbone.network.conv_stem.weight)
