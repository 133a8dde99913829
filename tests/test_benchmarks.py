"""The benchmarks run and count correctly. No test here judges a time."""

import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from benchmarks import arithmetic, gpu_check, step
from benchmarks.features import ROOT
from benchmarks.synthetic import config_for
from tests.builders import SMALL


def test_the_table_of_commands():
    command = [sys.executable, "-m", "benchmarks", "dry-run", "dataset_tool"]
    _, _, *rows = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert [row.split(" | ")[:2] for row in rows] == [
        ["| dry-run", "100 photos"],
        ["| dataset_tool", "100 photos"],
    ]


@pytest.mark.slow
def test_the_arithmetic_is_per_image_and_quadratic_in_the_width():
    def flops(width, batch):
        return arithmetic.flops_per_image(
            config_for(32, cbase=32 * width, cmax=width, batch=batch, aug=["noaug"])
        )

    base = flops(256, 32)
    assert flops(256, 64) == pytest.approx(base, rel=0.01)
    assert flops(512, 32) == pytest.approx(4 * base, rel=0.02)
    # At 32 px, G and D each have a 3×3 layer. G's runs 4 times in the main phases and D's 8 times.
    assert 1 < base / (12 * 2 * 9 * 256**2 * 32**2) < 3


@pytest.mark.slow
def test_the_step_is_timed_in_whole_cycles(monkeypatch):
    monkeypatch.setitem(step.CASES, "stylegan2-64", {key: SMALL[key] for key in SMALL if key != "precision"})
    monkeypatch.setattr(arithmetic, "convolution_rate", lambda *_: 1e9)
    monkeypatch.setattr(step, "tune_backend", lambda *_: None)
    result = CliRunner().invoke(step.main, ["stylegan2-64", "--compile=off", "--seconds=0.001"])
    timing = json.loads(result.stdout)
    assert list(timing["phase_ms"]) == ["Gmain", "Greg", "Dmain", "Dreg"] and timing["fallbacks"] == []


def test_the_parts_of_the_gpu_check_hold_each_gpu_test_once():
    def collected(selection):
        from _pytest.mark.expression import Expression

        expression = Expression.compile(selection)
        return {test for test in tests if expression.evaluate(lambda word, test=test: word in test)}

    files = [path for path in (ROOT / "tests").glob("test_*.py") if "mark." + "gpu" in path.read_text()]
    listing = subprocess.check_output(
        [sys.executable, "-m", "pytest", "--co", "-q", "-m", "gpu", *files], text=True
    )
    tests = [line for line in listing.splitlines() if "::" in line]
    parts = [
        collected(command[command.index("-k") + 1])
        for command in gpu_check.PARTS.values()
        if command[0] == "pytest"
    ]
    assert all(parts) and sorted(test for part in parts for test in part) == sorted(tests)
