"""`frugan.train`, `load` and `score`, against the scripts."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest
import torch

import frugan
from tests.helpers import ROOT, invoke, run
from tests.metrics_helpers import use_small_detectors
from tests.model_helpers import read_picture, saved_stylegan2
from tests.train_helpers import assert_same_state, at_iteration

TINY = {"cfg": "demo", "resolution": 8, "cbase": 64, "cmax": 8, "batch": 4, "device": "cpu"}
TYPED = [f"--{name}={value}" for name, value in TINY.items()]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_it_trains_draws_and_scores_what_the_scripts_do(tmp_path, monkeypatch, capsys):
    from examples.dim import Dim

    use_small_detectors(monkeypatch)
    flags = {"mirror": True, "kimg": 0.02, "metrics": ["fid50k_full"], "num_gen": 8}
    result = frugan.train(
        aug=["diffaug", partial(Dim, strength=0.3)], loss="examples.squared:Squared", **flags, **TINY
    )
    assert f"frugan.train(resume='training-runs/{result.path.name}', aug=" in capsys.readouterr().out
    typed = ["--aug=diffaug,examples.dim:Dim(strength=0.3)", "--loss=examples.squared:Squared", "--mirror=1"]
    invoke("train", *TYPED, *typed, "--kimg=0.02", "--run-dir=typed")
    assert_same_state(result.path, tmp_path / "typed")
    assert (
        result.stats[-1]["Progress/kimg"] == result.summary["kimg"] == 0.02 and "Dim/most" in result.summary
    )
    assert len(result.scores) == 2

    invoke("generate", f"--network={result.path}", "--seeds=5,7", "--trunc=0.5", "--outdir=out")
    pictures = frugan.load(result).generate(seeds=np.array([5, 7]), trunc=0.5)
    assert np.array_equal(pictures[1], read_picture("out/seed0007.png")) and pictures[0].mode == "RGB"

    capsys.readouterr()
    scores = frugan.score(result, metrics=["fid50k_full", "kid50k_full"], num_gen=8, verbose=False)
    assert capsys.readouterr() == ("", "")
    printed = invoke(
        "calc_metrics", f"--network={result.path}", "--metrics=fid50k_full,kid50k_full", "--num-gen=8"
    )
    lines = [json.loads(line)["results"] for line in printed.stdout.splitlines()]
    assert scores == lines[0] | lines[1]


def test_a_class_without_a_file_trains_and_is_noticed_to_change():
    class Half(frugan.Pipe):
        def forward(self, x):
            return x * factor

    factor = 0.5

    result = frugan.train(aug=Half, kimg=0.004, **TINY)
    assert frugan.train(resume=result, aug=Half, kimg=0.008).summary["kimg"] == 0.008
    with pytest.raises(frugan.UserError, match="cannot import"):
        frugan.train(aug=Half, gpus=2, **TINY)
    factor = 0.25
    with pytest.raises(frugan.UserError, match="Half changed"):
        frugan.train(resume=result, aug=Half, kimg=0.012)


def test_a_signal_is_an_exception_with_the_saved_run(monkeypatch):
    at_iteration(monkeypatch, 2, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(frugan.Stopped) as stop:
        frugan.train(**TINY)
    assert stop.value.run.load().generate(0)[0].size == (8, 8)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_it_trains_in_a_thread():
    with ThreadPoolExecutor() as pool:
        assert pool.submit(frugan.train, kimg=0.004, **TINY).result().path.is_dir()


def test_a_script_without_a_main_guard_trains_on_two_processes_twice(tmp_path):
    call = f"print('ended', frugan.train(gpus=2, kimg=0.004, **{TINY}).path.name)"
    (tmp_path / "train.py").write_text(
        f"import sys\nsys.path.append({str(ROOT)!r})\nimport frugan\n{call}\n{call}"
    )
    assert subprocess.check_output([sys.executable, "train.py"], text=True, timeout=200).count("ended") == 2


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: frugan.train(kimgs=1), "No such option.*--kimg"),
        (lambda: frugan.train(batch=0), "--batch"),
        (lambda: frugan.train(data="absent"), "absent"),
        (lambda: frugan.train(aug=frugan.Pipe()), "not a name or a class"),
        (lambda: frugan.train(aug=int), "not a subclass"),
        (lambda: frugan.train(dry_run=True), "script alone"),
        (lambda: frugan.load("absent.pkl"), "absent.pkl"),
        (lambda: frugan.score(metrics="fid"), "did you mean"),
        (lambda: frugan.load(saved_stylegan2(Path())[0]).generate([-1]), "seeds must be from 0"),
        (lambda: frugan.load(saved_stylegan2(Path())[0]).generate("0-3"), "whole numbers"),
        (lambda: frugan.load(saved_stylegan2(Path(), ["a", "b"])[0]).generate(0, class_name="c"), "a, b"),
    ],
)
def test_errors_are_exceptions(call, cause):
    with pytest.raises(frugan.UserError, match=cause):
        call()


def test_a_notebook_shows_a_bar_and_the_samples():
    code = f"""
import sys, time
sys.path.append({str(ROOT)!r})
import frugan

class Slow(frugan.Pipe):
    def forward(self, x):
        time.sleep(0.03)
        return x

frugan.train(aug=Slow, kimg=0.04, **{TINY}).load().generate(0)[0]
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    outputs = nbclient.execute(notebook).cells[0].outputs
    assert any("Training:" in each.get("text", "") and "img/s" in each.text for each in outputs)
    assert [each.output_type for each in outputs if "image/png" in each.get("data", {})] == [
        "display_data",
        "execute_result",
    ]


def test_versions_and_hints(tmp_path):
    versions = f"Frugan {frugan.__version__}, torch {torch.__version__.partition('+')[0]}"
    for script in ("train", "generate", "calc_metrics", "reproduce", "report", "export", "dataset_tool"):
        assert invoke(script, "--version").stdout.startswith(versions)
    output = run("train", *TYPED, "--kimg=0.004", "--run-dir=run").stdout
    assert (
        versions in output and f"To train longer: {sys.executable} {ROOT / 'train.py'} --resume=run" in output
    )
    assert (
        json.loads((tmp_path / "run/training_options.json").read_text())["versions"]["frugan"]
        == frugan.__version__
    )
