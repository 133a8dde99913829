"""Damage is noticed, a file gets no more than its size justifies, and odd input gets a line."""

import io
import os
import pickle
import tracemalloc
from collections import OrderedDict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dnnlib import UserError
from tests.helpers import invoke, refusal, run
from tests.model_helpers import Call, pickled, saved_fastgan, saved_stylegan2, small_networks
from tests.train_helpers import TINY, assert_same_state, states
from torch_utils import persistence, torch_files
from training.models import snapshots
from training.models.opening import load_networks
from training.networks import projected, stylegan2
from training.settings.flags import EXECUTION, experiment_options


def zero_second_half(path):
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


def test_any_changed_byte_of_a_stored_file_is_noticed(tmp_path):
    path = tmp_path / "file"
    persistence.save(path, "kind", 2, {"a": torch.randn(3), "b": torch.arange(2)}, {"sha256": "0" * 64})
    whole = path.read_bytes()
    assert persistence.load(path, "kind", 2)[0]["b"].tolist() == [0, 1]
    for position in range(len(whole)):
        for flip in (1, 3, 128):
            path.write_bytes(whole[:position] + bytes([whole[position] ^ flip]) + whole[position + 1 :])
            with pytest.raises(persistence.DamagedFile):
                persistence.load(path, "kind", 2)


def test_a_damaged_export_is_noticed(tmp_path):
    networks = small_networks()
    path, weights = pickled(tmp_path, networks), networks["G_ema"].synthesis.b8.conv1.weight.numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weights, bytes(len(weights))))
    with pytest.raises(UserError, match="checksum"):
        load_networks(path)


def test_a_run_falls_back_from_files_that_are_half_zeros(tmp_path):
    flags, whole, broken = [*TINY, "--tick=0.008", "--snap=1"], tmp_path / "whole", tmp_path / "broken"
    invoke("train", *flags, "--kimg=0.028", f"--run-dir={whole}")
    invoke("train", *flags, "--kimg=0.02", f"--run-dir={broken}")
    zero_second_half(snapshot := max(broken.glob("network-*")))
    assert "checksum" in refusal("generate", f"--network={snapshot}", "--seeds=0", f"--outdir={tmp_path}")
    assert load_networks(broken).path == states(broken)[-1]
    zero_second_half(states(broken)[-1])
    assert "falling back" in invoke("train", f"--resume={broken}", "--kimg=0.012").stdout
    assert load_networks(broken).kimg == 0.012 and len(list(broken.glob("*-abandoned.*"))) == 1
    invoke("train", f"--resume={broken}", "--kimg=0.028")
    assert_same_state(whole, broken)


def refused_cheaply(path, names=("G_ema",)):
    tracemalloc.start()
    try:
        with pytest.raises(UserError) as caught:
            load_networks(path, names)
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()
    assert "\n" not in str(caught.value)
    return str(caught.value)


def with_arguments(path, name="G_ema", **changes):
    tensors, header = persistence.load(path, snapshots.KIND, snapshots.FORMAT_VERSION)
    header["networks"][name]["init_kwargs"] |= changes
    persistence.save(path, snapshots.KIND, snapshots.FORMAT_VERSION, tensors, header)
    return path


@pytest.mark.parametrize(
    "changes",
    [
        {"mapping_kwargs": {"num_layers": 10**6}},
        {"mapping_kwargs": {"num_layers": 10**6, "layer_features": 1}},
        {"w_dim": 10**9},
        {"img_resolution": 2**20, "synthesis_kwargs": {"channel_base": 2**40, "channel_max": 1}},
        {"img_channels": 10**10},
    ],
)
def test_a_snapshot_cannot_ask_for_more_weights_than_it_holds(tmp_path, changes):
    assert "more weights than the file holds" in refused_cheaply(
        with_arguments(saved_stylegan2(tmp_path)[0], **changes)
    )


@pytest.mark.parametrize(
    "changes",
    [{"c_dim": ""}, {"mapping_kwargs": {"activation": "x"}}, {"synthesis_kwargs": {"conv_clamp": []}}],
)
def test_arguments_that_would_fail_only_when_drawing_are_refused(tmp_path, changes):
    assert "cannot be" in refused_cheaply(with_arguments(saved_stylegan2(tmp_path)[0], **changes))


def test_a_latent_that_no_weight_depends_on_is_not_drawn(tmp_path):
    G = stylegan2.Generator(8, 0, 8, 8, 3, {"num_layers": 0}, {"channel_max": 4})
    snapshots.save_snapshot(tmp_path / "G", {"G_ema": G}, {})
    assert "without layers" in refused_cheaply(with_arguments(tmp_path / "G", z_dim=10**9))


def test_a_snapshot_of_projected_gan_has_the_same_limits(tmp_path):
    assert "more weights" in refused_cheaply(
        with_arguments(saved_fastgan(tmp_path)[0], channel_max=None, channel_base=2**30)
    )
    D = projected.Discriminator(0, 32, 3, "test_efficientnet", 64, channel_base=512)
    for changes, cause in [
        ({"min_resolution": 10**5}, "at most 2048"),
        ({"features": "convnext_xxlarge"}, "more weights"),
    ]:
        snapshots.save_snapshot(tmp_path / "D", {"D": D}, {})
        assert cause in refused_cheaply(with_arguments(tmp_path / "D", "D", **changes), ["D"])


def test_a_small_model_cannot_draw_huge_pictures(tmp_path):
    narrow = {"channel_base": 2**15, "channel_max": 1, "use_noise": False}
    snapshots.save_snapshot(tmp_path / "G", {"G_ema": stylegan2.Generator(8, 0, 8, 2**15, 3, {}, narrow)}, {})
    assert "far larger" in refused_cheaply(tmp_path / "G")


def nested(container, depth=10, width=10):
    value = "x"
    for _ in range(depth):
        value = container([value] * width)
    return value


def test_a_pickle_cannot_hide_much_in_shared_containers(tmp_path):
    networks = small_networks()
    for key, value in [
        ("class_names", nested(list)),
        ("training_set_kwargs", {"path": nested(list)}),
        ("class_names", ["x" * 4000] * 10**5),
    ]:
        content = pickle.dumps({key: value})
        (tmp_path / "model.pkl").write_bytes(content)
        assert key in refused_cheaply(tmp_path / "model.pkl")
    networks["G_ema"]._arguments["synthesis_kwargs"]["resample_filter"] = nested(list)
    assert "more than 500 parts" in refused_cheaply(pickled(tmp_path, networks))


MANY_ROWS = pickle.dumps(torch.zeros(1).expand(10**6), 3)[2:-1]
DEEP_KEY = pickle.dumps(nested(tuple, 40), 2)[2:-1]


@pytest.mark.parametrize(
    "content",
    [
        b"\x80\x02Nr\x00\x00\x00\x08.",  # A memo index of 2²⁷.
        b"\x80\x05\x96" + (1 << 33).to_bytes(8, "little") + b".",  # An announced bytearray.
        b"\x80\x02}" + DEEP_KEY + b"Ns.",  # Hashing this key would take for ever,
        b"\x80\x04\x8f(" + DEEP_KEY + b"\x90.",  # as would putting it in a set,
        b"\x80\x02ccollections\nOrderedDict\n]" + DEEP_KEY + b"N\x86a\x85R.",  # or in an argument.
        b"\x80\x02" + b"N0" * 600_000 + b"N.",
        b"\x80\x03cbuiltins\nset\n" + MANY_ROWS + b"R.",  # A tensor in place of the arguments,
        b"\x80\x03ccollections\nOrderedDict\n]" + MANY_ROWS + b"a\x85R.",  # or of a pair.
    ],
    ids=range(8),
)
def test_tiny_pickles_get_a_quick_refusal(tmp_path, content):
    (tmp_path / "model.pkl").write_bytes(content)
    refused_cheaply(tmp_path / "model.pkl")


def old_format(content):
    torch.save(content, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    return file.getvalue()


def test_a_storage_cannot_be_repeated_or_overstated(tmp_path):
    data = torch.zeros(100_000)._typed_storage().__reduce__()[1][0]
    overstated = data.replace(
        b"J" + (100_000).to_bytes(4, "little"), b"J" + (2**31 - 1).to_bytes(4, "little")
    )
    for calls in ([data] * 10_000, [overstated]):
        (tmp_path / "model.pkl").write_bytes(
            pickle.dumps([Call(torch.storage._load_from_bytes, each) for each in calls])
        )
        assert "more data than it holds" in refused_cheaply(tmp_path / "model.pkl")


@settings(max_examples=25, derandomize=True, database=None, deadline=None)
@given(st.sampled_from(list(torch_files.STORAGE_DTYPES.values())), st.lists(st.integers(0, 4), max_size=3))
def test_the_old_format_reads_as_torch_wrote_it(tmp_path_factory, dtype, shape):
    tensor = (10 * torch.rand([3, *shape])).to(dtype)
    state = OrderedDict(
        whole=tensor, view=tensor[1:].transpose(0, -1), weight=torch.nn.Parameter(torch.ones(2))
    )
    (path := tmp_path_factory.getbasetemp() / "old.pth").write_bytes(old_format(state))
    torch.testing.assert_close(torch_files.load_weights(path), dict(state), rtol=0, atol=0)
    with pytest.raises(ValueError, match="cut short"):
        torch_files.load_old_format(old_format(state)[:-1])


def test_weights_open_in_both_formats_without_torch_load_for_the_old_one(tmp_path, monkeypatch):
    state = {"lin0.model.1.weight": torch.rand(1, 64, 1, 1)}
    torch.save(state, tmp_path / "new.pth")
    torch.testing.assert_close(torch_files.load_weights(tmp_path / "new.pth"), state)
    monkeypatch.delattr(torch, "load")  # From torch 2.16, it opens that format only by running its code.
    (tmp_path / "old.pth").write_bytes(old_format(state))
    torch.testing.assert_close(torch_files.load_weights(tmp_path / "old.pth"), state)
    assert load_networks(pickled(tmp_path, small_networks())).G.img_resolution == 16
    (tmp_path / "old.pth").write_bytes(old_format(Call(os.mkdir, str(tmp_path / "ran"))))
    with pytest.raises(torch_files.NotNumbers):
        torch_files.load_weights(tmp_path / "old.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("value", ["1e308", "1e-320", str(10**400), "nan", "-1"], ids=lambda text: text[:7])
def test_no_number_gives_a_traceback(tmp_path, value):
    numeric = [
        option.opts[0] for option in (*experiment_options(), *EXECUTION) if option.metavar in ("N", "X")
    ]
    assert "--kimg" in numeric
    for flag in numeric:
        if not (value == "1e-320" and flag in ("--gamma", "--p", "--target", "--dani-p", "--beta-end")):
            assert flag.strip("-") in refusal("train", *TINY, f"{flag}={value}", f"--outdir={tmp_path}")
    assert not list(tmp_path.iterdir())


def test_a_name_that_is_no_unicode_works_in_an_ascii_locale(tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    env = os.environ | {
        "LC_ALL": "C",
        "PYTHONCOERCECLOCALE": "0",
        "PYTHONUTF8": "0",
        "PYTHONIOENCODING": "ascii",
    }
    output = run("train", *TINY, "--kimg=0.008", f"--run-dir={folder}", env=env).stdout
    assert "Finished" in output and "failed" not in output
    invoke("train", f"--resume={folder}", "--kimg=0.012")
    invoke("generate", f"--network={folder}", "--seeds=0", f"--outdir={folder / 'out'}")
    assert "qaddrs-1" in run("reproduce", "list", env=env).stdout
    assert "\\u03c3" in run("reproduce", "list", "dani-1", env=env).stdout
    assert "--noise-sd" in run("train", "--help", env=env).stdout


def test_a_name_that_the_file_system_refuses_gets_a_line(tmp_path):
    assert "too long" in refusal("train", *TINY, f"--run-dir={tmp_path / ('x' * 300)}")
