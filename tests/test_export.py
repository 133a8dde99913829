import ast
import inspect
import pickle
import types

import numpy as np
import onnxruntime
import pytest
import torch

from dnnlib import outputs
from frugan.inference import exporting
from tests.helpers import ROOT, invoke, refusal
from tests.model_helpers import saved_fastgan, saved_stylegan2
from torch_utils import persistence
from training.models.opening import load_networks
from training.models.snapshots import save_snapshot
from training.networks import stylegan2

# What both of NVIDIA's repositories offer under these names, with the same leading arguments.
SHARED_OPERATIONS = {
    "dnnlib": {"EasyDict"},
    "torch_utils.ops.bias_act": {"activation_funcs", "bias_act"},
    "torch_utils.ops.conv2d_resample": {"conv2d_resample"},
    "torch_utils.ops.upfirdn2d": {"downsample2d", "setup_filter", "upfirdn2d", "upsample2d"},
}


def test_the_embedded_source_needs_nothing_that_nvidias_users_lack():
    for node in ast.walk(ast.parse(inspect.getsource(stylegan2), feature_version=(3, 7))):
        if isinstance(node, ast.ImportFrom) and node.module not in ("torch", "typing", "collections.abc"):
            assert {alias.name for alias in node.names} <= SHARED_OPERATIONS[node.module]
        if isinstance(node, ast.Import):
            assert {alias.name.split(".")[0] for alias in node.names} <= {"copy", "math", "torch"}


def test_a_pickle_runs_from_its_own_source(tmp_path, monkeypatch):
    path, networks = saved_stylegan2(tmp_path, ["a", "b"])
    dataset = {"path": "photos", "xflip": True, "num_channels": 3}
    save_snapshot(path, networks, {"class_names": ["a", "b"], "training_set_kwargs": dataset})
    invoke("export", f"--network={path}", f"--out={tmp_path / 'new' / 'model.pkl'}", "--format=pkl")
    embedded = types.ModuleType("embedded")

    def reconstruct(record):
        if not hasattr(embedded, "Generator"):
            exec(record["module_src"], vars(embedded))
        module = object.__new__(getattr(embedded, record["class_name"]))
        module.__setstate__(record["state"])
        return module

    monkeypatch.setattr(persistence, "_reconstruct_persistent_obj", reconstruct, raising=False)
    monkeypatch.setattr(persistence, "persistent_class", lambda cls: cls, raising=False)
    loaded = pickle.loads((tmp_path / "new" / "model.pkl").read_bytes())
    z, c = torch.randn(2, 8), torch.eye(2)
    for name in ("G", "G_ema"):
        images = networks[name](z, c, noise_mode="const")
        torch.testing.assert_close(loaded[name](z, c, noise_mode="const"), images)
    torch.testing.assert_close(loaded["D"](images, c), networks["D"](images, c))
    assert loaded["G"]._init_kwargs["synthesis_kwargs"].conv_clamp is None
    assert loaded["training_set_kwargs"].keys() == {"class_name", "xflip"}
    assert load_networks(tmp_path / "new" / "model.pkl").class_names == ["a", "b"]


def check_onnx(tmp_path, path, G, *flags, **options):
    out = tmp_path / "model.onnx"
    invoke("export", f"--network={path}", f"--out={out}", *flags)
    assert outputs.mark_of(out).kind == "export"
    assert str(ROOT).encode() not in out.read_bytes()
    session = onnxruntime.InferenceSession(out)
    for batch in (1, 5):
        z, c = torch.randn(batch, G.z_dim), torch.rand(batch, G.c_dim)
        (image,) = session.run(["image"], {"z": z.numpy()} | ({"c": c.numpy()} if G.c_dim else {}))
        np.testing.assert_allclose(image, G(z, c, **{"noise_mode": "const"} | options), atol=1e-4)


def test_onnx_of_stylegan2(tmp_path):
    path, networks = saved_stylegan2(tmp_path, ["a", "b"], resolution=8, conv_clamp=256, num_fp16_res=4)
    check_onnx(tmp_path, path, networks["G_ema"], "--trunc=0.5", truncation_psi=0.5)


@pytest.mark.slow
def test_onnx_of_fastgan_lite(tmp_path):
    check_onnx(tmp_path, *saved_fastgan(tmp_path, lite=True), "--format=onnx")


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["orig", "resnet"])
def test_onnx_of_other_stylegan2_architectures(tmp_path, architecture):
    path, networks = saved_stylegan2(tmp_path, resolution=8, channels=1, architecture=architecture)
    check_onnx(tmp_path, path, networks["G_ema"], "--noise-mode=none", noise_mode="none")


@pytest.mark.slow
def test_onnx_of_conditional_fastgan(tmp_path):
    check_onnx(
        tmp_path, *saved_fastgan(tmp_path, c_dim=3, resolution=64, width=512)
    )  # Wide layers compute differently.


def test_an_export_that_gives_other_pictures_is_not_kept(tmp_path, monkeypatch):
    path, _ = saved_stylegan2(tmp_path)
    write_pickle = exporting.write_pickle

    def write_wrongly(networks, path):
        networks.G_ema._arguments["mapping_kwargs"]["lr_multiplier"] = 0.02
        write_pickle(networks, path)

    monkeypatch.setattr(exporting, "write_pickle", write_wrongly)
    assert "differs from the model" in refusal("export", f"--network={path}", f"--out={tmp_path / 'a.pkl'}")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("out", "flags", "message"),
    [
        ("a.bin", [], "give --format"),
        ("a.pkl", ["--format=onnx"], "but --format is onnx"),
        ("a.pkl", ["--trunc=0.5"], "no effect"),
        ("a.onnx", ["--noise-mode=random"], "cannot be exported"),
        ("model", ["--format=pkl"], "replace the model itself"),
    ],
)
def test_bad_flags(tmp_path, out, flags, message):
    path, _ = saved_stylegan2(tmp_path, name="model")
    assert message in refusal("export", f"--network={path}", f"--out={tmp_path / out}", *flags)
    assert list(tmp_path.iterdir()) == [path]
