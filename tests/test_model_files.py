import io
import json
import os
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dnnlib
import legacy
from dnnlib import UserError
from tests.helpers import invoke, reference_file, refusal, relative_error
from tests.model_helpers import REFERENCE_MODELS, Call, pickled, saved_stylegan2, serving, small_networks
from training.models import opening as models
from training.models.opening import load_networks


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FRUGAN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path / "cache" / "downloads"


def same_weights(first, second):
    return all(torch.equal(tensor, second.state_dict()[key]) for key, tensor in first.state_dict().items())


def refused(tmp_path, path):
    line = refusal("generate", f"--network={path}", "--seeds=0", f"--outdir={tmp_path / 'out'}")
    assert path.name in line and not (tmp_path / "out").exists()
    return line


@pytest.mark.parametrize("name", REFERENCE_MODELS)
def test_nvidias_idiom_gives_the_reference_networks(name):
    with dnnlib.util.open_url(str(reference_file(f"{name}.pkl"))) as f:
        networks = legacy.load_network_pkl(f)
    expected = {key: torch.from_numpy(x) for key, x in np.load(reference_file(f"{name}.npz")).items()}
    image = networks["G_ema"](expected["z"], expected["c"], noise_mode="const")
    assert relative_error(image, expected["img"]) < 1e-4
    assert relative_error(networks["D"](expected["real"], expected["c"]), expected["logits_real"]) < 1e-4
    assert networks["training_set_kwargs"]["xflip"] is True and networks["augment_pipe"] is None
    assert not networks["G"].training and not any(p.requires_grad for p in networks["G"].parameters())


def test_stylegan3s_own_defaults_are_kept():
    networks = load_networks(reference_file("stylegan3-repo-rgb32.pkl"))
    assert networks.G.synthesis.b32.conv1.conv_clamp == networks.D.b32.conv1.conv_clamp == 256
    assert networks.G.mapping.w_avg_beta == 0.998


def test_the_mapping_depth_comes_from_the_file():
    assert load_networks(reference_file("ada-cond-gray16.pkl")).G.mapping.num_layers == 8


def test_load_network_pkl_opens_snapshots_and_streams(tmp_path):
    snapshot, networks = saved_stylegan2(tmp_path)
    for path in (snapshot, pickled(tmp_path, networks)):
        with path.open("rb") as file:
            for source in (file, io.BytesIO(path.read_bytes()), path):
                loaded = legacy.load_network_pkl(source)
                assert all(same_weights(loaded[name], networks[name]) for name in networks)


def test_a_run_folder_gives_its_best_snapshot_or_else_its_newest(tmp_path):
    run = tmp_path / "00000-photos"
    run.mkdir()
    with pytest.raises(UserError, match="holds no network-snapshot"):
        load_networks(run)
    names = [f"network-snapshot-{kimg:06}.safetensors" for kimg in (20, 100, 0)]
    for name in names:
        saved_stylegan2(run, name=name)
    assert load_networks(run).path.name == names[1]
    assert f"{names[1]}, the newest" in load_networks(run).choice
    best = {"snapshot": names[0], "metric": "fid50k_full", "value": 31.5}
    (run / "best.json").write_text(json.dumps(best | {"scored_up_to": names[0]}))
    assert load_networks(run).path.name == names[1]
    assert "was not scored against" in load_networks(run).choice
    (run / "best.json").write_text(json.dumps(best | {"scored_up_to": names[1]}))
    assert load_networks(run).path.name == names[0]
    assert "best snapshot (fid50k_full 31.5)" in load_networks(run).choice
    (run / names[0]).unlink()
    assert load_networks(run).path.name == names[1]
    assert "is gone" in load_networks(run).choice
    assert str(run) in refused(tmp_path, tmp_path)


def test_addresses_and_short_names_share_one_download(tmp_path, monkeypatch):
    with serving(pickled(tmp_path, small_networks()).read_bytes()) as (url, requests):
        monkeypatch.setitem(models.SHORT_NAMES, "ffhq256", url)
        for source in (url, "ffhq256"):
            invoke("generate", f"--network={source}", "--seeds=0", f"--outdir={tmp_path}")
    assert len(requests) == 1


def test_a_download_cut_short_without_notice_is_not_kept(tmp_path, cache):
    half = pickled(tmp_path, small_networks()).read_bytes()[:50_000]
    with serving(half, length=None) as (url, _), pytest.raises(UserError, match="truncated"):
        load_networks(url)
    assert list(cache.iterdir()) == []


def test_a_pickle_cannot_run_code(tmp_path):
    marker = tmp_path / "ran"
    direct = Call(os.mkdir, str(marker))
    nested = Call(torch.storage._load_from_bytes, pickle.dumps(direct, protocol=2))
    for payload, message in ((direct, "mkdir"), (nested, "other than numbers")):
        (tmp_path / "model.pkl").write_bytes(pickle.dumps({"G_ema": payload}))
        assert message in refused(tmp_path, tmp_path / "model.pkl")
        assert not marker.exists()


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html><html>Sign in</html>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(30), "zip archive"),
        (b"\x89HDF\r\n", "Keras"),
        (pickle.dumps([1, 2]), "pickle of a list"),
        (pickle.dumps({"weights": np.ones(3)}), "no G_ema"),
        (b"some notes", "other format"),
    ],
)
def test_other_files_are_named_for_what_they_are(tmp_path, content, kind):
    (tmp_path / "model.pkl").write_bytes(content)
    assert kind in refused(tmp_path, tmp_path / "model.pkl")


def test_truncated_and_missing_files(tmp_path):
    snapshot, networks = saved_stylegan2(tmp_path)
    for path in (snapshot, pickled(tmp_path, networks)):
        path.write_bytes(path.read_bytes()[:-100])
        assert "truncated" in refused(tmp_path, path)
    assert "No such file" in refused(tmp_path, tmp_path / "absent.pkl")
    with pytest.raises(UserError, match="short names are ffhq256"):
        load_networks("ffhq265")


def test_other_architectures_are_refused(tmp_path):
    networks = small_networks()
    synthesis = networks["G_ema"].synthesis
    synthesis.b8.register_buffer("attention", torch.ones(2))
    assert "synthesis.b8.attention" in refused(tmp_path, pickled(tmp_path, networks))
    synthesis.input = torch.nn.Module()
    synthesis.input.register_buffer("freqs", torch.ones(4, 2))
    assert "StyleGAN3" in refused(tmp_path, pickled(tmp_path, networks))


@pytest.mark.parametrize(
    "change", [{"z_dim": 2**40}, {"mapping_kwargs": {"num_layers": 10**9}}, {"img_resolution": 2**15}]
)
def test_arguments_cannot_ask_for_more_memory_than_the_file_holds(tmp_path, change):
    networks = small_networks(channel_base=2**20)
    networks["G_ema"]._arguments.update(change)
    assert "more weights than the file holds" in refused(tmp_path, pickled(tmp_path, networks))


def test_damage_anywhere_gives_a_model_or_one_line(tmp_path):
    path = pickled(tmp_path, small_networks(resolution=4))
    whole = path.read_bytes()

    @settings(max_examples=40, derandomize=True, database=None, deadline=None)
    @given(st.integers(0, len(whole) - 1), st.integers(0, 255))
    def check(position, value):
        damaged = bytearray(whole)
        damaged[position] = value
        path.write_bytes(damaged)
        try:
            assert load_networks(path, ["G"]).G.img_resolution == 4
        except UserError as error:
            assert "\n" not in str(error)

    check()
