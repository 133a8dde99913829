"""Model files of other programs, against the numbers that those programs computed."""

import argparse
import copy
import pickle
import pickletools
import tarfile

import numpy as np
import pytest
import torch

import legacy
from dnnlib import UserError
from tests.helpers import invoke, reference_file, refusal, relative_error
from tests.model_helpers import grey_error, saved_fastgan, saved_stylegan2, seed_z
from tests.test_shapes import photos
from training.models.opening import load_networks
from training.models.snapshots import save_snapshot
from training.networks import stylegan2

NAMES = (
    *("tensorflow-stylegan2", "tensorflow-ada", "tensorflow-skyflynil"),
    *("diffusion-gan", "insgen", "stylegan3-fun", "dani-fastgan"),
)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    with tarfile.open(reference_file("other-programs.tar.xz")) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("models"), filter="data")
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_pictures_and_logits_are_their_own_programs(files, name):
    networks = legacy.load_network_pkl(files / f"{name}.pkl")
    expected = {key: torch.from_numpy(x).float() for key, x in np.load(files / f"{name}.npz").items()}
    image = networks.G_ema(expected["z"], expected["c"], noise_mode="const")
    assert 127.5 * (image - expected["img"]).abs().max() < 0.5
    if "logits" in expected:
        c = torch.nn.functional.pad(expected["c"], (0, networks.D.c_dim - networks.G_ema.c_dim))
        assert relative_error(networks.D(expected["img"], c), expected["logits"]) < 1e-3


@pytest.mark.parametrize("name", ["tensorflow-ada", "tensorflow-stylegan2", "diffusion-gan", "stylegan3-fun"])
def test_fine_tuning_starts_from_their_pictures(files, tmp_path, name):
    source, data = load_networks(files / f"{name}.pkl").G_ema, tmp_path / "photos"
    data.mkdir()
    for label in "abc":
        photos(data / label, (32, 32), count=2)
    flags = [f"--cond={source.c_dim > 0}", "--batch=2", "--kimg=0.002", "--metrics=none", "--glr=1e-9"]
    invoke("train", f"--data={data}", f"--resume={files / name}.pkl", *flags, f"--run-dir={tmp_path / 'run'}")
    z, c = seed_z([0], source.z_dim), torch.eye(3)[:1]
    tuned = load_networks(tmp_path / "run").G_ema
    assert relative_error(tuned(z, c, noise_mode="const"), source(z, c, noise_mode="const")) < 1e-3


def test_a_part_that_is_not_asked_for_cannot_refuse_the_file(tmp_path):
    G = saved_stylegan2(tmp_path)[1]["G_ema"]
    path = tmp_path / "model.pkl"
    path.write_bytes(pickle.dumps({"G_ema": G, "D": torch.nn.Linear(2, 1), "args": argparse.Namespace(a=1)}))
    invoke("generate", f"--network={path}", "--seeds=0", f"--outdir={tmp_path}")
    assert "Linear" in refusal("generate", f"--network={path}", "--seeds=0", "--drs", f"--outdir={tmp_path}")
    flags = [f"--data={photos(tmp_path / 'photos', (16, 16))}", "--batch=2", "--kimg=0.002", "--metrics=none"]
    log = invoke("train", *flags, "--cmax=8", f"--resume={path}", f"--run-dir={tmp_path / 'run'}").stdout
    assert "D starts afresh: the file holds a D made by" in log


@pytest.mark.parametrize("saved", [saved_stylegan2, saved_fastgan])
@pytest.mark.parametrize("dump", [pickle.dump, torch.save])
def test_a_model_that_a_script_changed_opens_again(tmp_path, saved, dump):
    G = load_networks(saved(tmp_path)[0], ["G_ema"]).G_ema
    list(G.parameters())[-1].add_(0.1)
    with (tmp_path / "changed.pkl").open("wb") as file:
        dump(G, file)
    invoke("generate", f"--network={tmp_path / 'changed.pkl'}", "--seeds=3", f"--outdir={tmp_path}")
    assert grey_error(tmp_path / "seed0003.png", G(seed_z([3], G.z_dim), None, noise_mode="const")[0]) <= 1


def test_scripts_can_drive_the_layers(tmp_path):
    G, z = legacy.load_network_pkl(saved_stylegan2(tmp_path)[0])["G_ema"], torch.randn(2, 8)
    for layer in G.synthesis.modules():
        layer.register_forward_hook(
            lambda _, __, y: (y[0] if isinstance(y, tuple) else y).view(-1).sum() and None
        )
    ws = G.mapping(z, None, update_emas=False)
    block = G.synthesis.b4
    assert not block.channels_last and block.conv1.act_gain == pytest.approx(2**0.5)
    x = block.conv1(block.const.repeat(2, 1, 1, 1), ws[:, 0], fused_modconv=True, noise_mode="const")
    expected = block(None, None, ws[:, :2], noise_mode="const")[1]
    torch.testing.assert_close(block.torgb(x, ws[:, 1], fused_modconv=False), expected)
    G.synthesis(ws, update_emas=False, fused_modconv=False)
    assert G.init_kwargs.mapping_kwargs.num_layers == 2
    type(G)(*G.init_args, **G.init_kwargs).load_state_dict(G.state_dict())


def test_rosinalitys_checkpoint_in_both_directions(tmp_path):
    G, D = stylegan2.Generator(8, 0, 8, 8, 3, {"num_layers": 2}), stylegan2.Discriminator(0, 8, 3)
    save_snapshot(tmp_path / "model.safetensors", {"G": copy.deepcopy(G), "D": D, "G_ema": G}, {})
    for _ in range(2):  # The second replaces the first.
        invoke("export", f"--network={tmp_path / 'model.safetensors'}", f"--out={tmp_path / 'model.pt'}")
    theirs = torch.load(tmp_path / "model.pt", weights_only=True)
    assert theirs["g_ema"]["convs.0.conv.weight"].shape == (1, 512, 512, 3, 3)
    assert theirs["g_ema"]["to_rgbs.0.bias"].shape == (1, 3, 1, 1)
    torch.testing.assert_close(load_networks(tmp_path / "model.pt").D.state_dict(), D.state_dict())

    trained = {"g_ema": theirs["g_ema"], "args": argparse.Namespace(size=8)}  # With no mean of W.
    torch.save(trained, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    mean = G.eval().mapping(torch.randn(20_000, 8), None)[:, 0].mean(0)
    assert relative_error(load_networks(tmp_path / "old.pt", ["G_ema"]).G_ema.mapping.w_avg, mean) < 0.05
    narrow = saved_stylegan2(tmp_path, name="narrow.safetensors")[0]
    assert "--cmax=512" in refusal("export", f"--network={narrow}", f"--out={tmp_path / 'narrow.pt'}")


def test_what_cannot_be_opened_is_named(files, tmp_path):
    path, whole = tmp_path / "model.pkl", (files / "tensorflow-ada.pkl").read_bytes()
    path.write_bytes(whole.replace(b"mod_weight", b"StyleMod/w"))
    assert "progressively grown" in refusal(
        "generate", f"--network={path}", "--seeds=0", f"--outdir={tmp_path}"
    )
    torch.save({"g": {"init.weight": torch.ones(2)}}, path)
    assert "init.weight" in refusal("generate", f"--network={path}", "--seeds=0", f"--outdir={tmp_path}")
    with path.open("r+b") as file:
        file.truncate(5 * 2**30)
    assert "past the limit" in refusal("generate", f"--network={path}", "--seeds=0", f"--outdir={tmp_path}")


@pytest.mark.parametrize("name", ["tensorflow-skyflynil", "dani-fastgan"])
def test_a_changed_number_gives_a_model_or_one_line(files, tmp_path, name):
    whole, path = (files / f"{name}.pkl").read_bytes(), tmp_path / "model.pkl"
    numbers = [place + 1 for op, _, place in pickletools.genops(whole) if op.name == "BININT1"]
    random, refused = np.random.default_rng(0), 0
    for place in random.choice(numbers, 25):
        path.write_bytes(whole[:place] + bytes([random.choice([0, 2, 255])]) + whole[place + 1 :])
        try:
            load_networks(path, ["G_ema"])
        except UserError as error:
            refused += 1
            assert "\n" not in str(error)
    assert refused
