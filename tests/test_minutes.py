"""`--minutes`, the forecast, and the defaults that suit the machine."""

import json
import signal

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from frugan import Phase
from tests.helpers import invoke, refusal
from tests.train_helpers import TINY, assert_same_state, at_iteration, backbone_flags, quick_flags
from training.data import demo
from training.families.quick import Quick
from training.loss.quick import codes
from training.step import pace


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def options(folder):
    return json.loads((folder / "training_options.json").read_text())


def planned(*flags):
    return json.JSONDecoder().raw_decode(invoke("train", *flags, "--dry-run").stdout)[0]


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.integers(1, 7), st.integers(0, 30), st.integers(0, 60), st.integers(0, 40), st.integers(0, 300))
def test_the_length_is_what_stepping_through_would_reach(interval, start, stop, first, seconds):
    speed = pace.Pace([(Phase("", None, (), interval, start, stop).runs, 3)], overhead=1)
    iteration, left = first, seconds
    while (left := left - 1 - 3 * (iteration % interval == 0 and start <= iteration < stop)) >= 0:
        iteration += 1
    assert speed.reach(first, seconds) == iteration


def test_the_length_is_recorded_kept_through_a_stop_and_extended(tmp_path, monkeypatch):
    measure, seconds = pace.measure, iter([50, 10])
    monkeypatch.setattr(
        pace, "measure", lambda trainer, _: measure(trainer, 0) and pace.Pace([], next(seconds))
    )
    monkeypatch.setattr(pace, "guess", lambda _: pace.Pace([], 50))
    at_iteration(monkeypatch, 3, lambda _: signal.raise_signal(signal.SIGINT))
    invoke("train", *TINY, "--compile=off", "--minutes=10", "--run-dir=timed", ok=False)
    assert options(tmp_path / "timed")["total_kimg"] == 0.044  # Eleven iterations of 50 s.
    assert "--minutes=20" in invoke("train", *TINY, "--compile=off", "--minutes=10", "--run-dir=timed").stdout
    assert (
        "roughly 9m 10s"
        in invoke("train", *TINY, "--compile=off", "--kimg=0.044", "--run-dir=counted").stdout
    )
    assert_same_state(tmp_path / "timed", tmp_path / "counted")
    invoke("train", "--resume=timed", "--minutes=3")
    assert 0.09 < options(tmp_path / "timed")["total_kimg"] <= 0.044 + 0.068
    assert planned("--resume=timed", "--kimg=1")["minutes"] is None


@pytest.mark.parametrize("family", ["stylegan2", "insgen", "fastgan"])
def test_each_family_takes_minutes(family, tmp_path):
    assert (
        "Finished"
        in invoke("train", *backbone_flags(family, tmp_path), "--minutes=0.01", "--run-dir=run").stdout
    )
    assert options(tmp_path / "run")["total_kimg"] > 0


def test_slow_decoding_sets_the_pace(tmp_path, monkeypatch):
    monkeypatch.setattr("training.loader.MAX_RESIDENT_BYTES", 0)
    loading = pace.loading
    monkeypatch.setattr(pace, "loading", lambda trainer, loader, _: loading(trainer, loader, 0) and 25)
    invoke("train", *TINY, "--minutes=1", "--workers=1", "--run-dir=run")
    assert options(tmp_path / "run")["total_kimg"] <= 0.008


def test_minutes_and_kimg_conflict():
    assert "conflicts" in refusal("train", "--minutes=1", "--kimg=1")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], ("quick", 64, 5, [])),
        (["--aug=dani", "--reject=qaddrs", "--minutes=9", "--resolution=128"], ("quick", 128, 9, [])),
        (["--cfg=quick", "--device=cuda"], ("quick", 256, 5, [])),
        *(
            ([flag], ("stylegan2", 512, None, ["fid50k_full"]))
            for flag in ("--kimg=9", "--gamma=1", "--cfg=auto", "--device=cuda", "--gpus=2")
        ),
    ],
)
def test_what_a_new_run_defaults_to(flags, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("training.command.default_threads", lambda: 2)
    Image.new("RGB", (512, 512)).save(tmp_path / "0.png")
    for index in range(1, 5):
        (tmp_path / f"{index}.png").write_bytes((tmp_path / "0.png").read_bytes())
    plan = planned("--data=.", *flags)
    assert (plan["family"], plan["G_kwargs"]["img_resolution"], plan["minutes"], plan["metrics"]) == expected


def test_a_default_run_says_so_and_continues_by_its_command_on_any_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(codes, "FITTING_STEPS", 2)
    flags = [f"--data={demo.pictures()}", "--subset=6", quick_flags(tmp_path)[-1], "--run-dir=run"]
    output = invoke("train", *flags, "--minutes=0.01").stdout
    assert output.startswith("On a CPU the default is --cfg=quick") and "at 32 px" in output
    assert planned(*flags, "--device=cuda", "--kimg=1")["family"] == "quick"


def test_prefetch_on_a_login_node_serves_the_gpu_run_too(monkeypatch):
    monkeypatch.setattr(Quick, "fetch_pretrained", lambda *_: ["features"])
    monkeypatch.setattr("metrics.evaluator.prefetch", lambda names, _: list(names))
    flags = [f"--data={demo.pictures()}", "--prefetch"]
    assert invoke("train", *flags).stdout.splitlines()[:-1] == ["Ready: features", "Ready: fid50k_full"]
    assert "fid50k_full" in invoke("train", *flags, "--target=0.5").stdout
    assert "On a CPU the default is --cfg=quick" in refusal("train", flags[0], "--target=0.5")
    assert invoke("train", *flags, "--cfg=quick").stdout.splitlines()[:-1] == ["Ready: features"]
