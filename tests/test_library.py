"""DANI and QADDRS in someone else's loop."""

import os
import subprocess
import sys

import torch

from examples import dcgan
from tests.helpers import ROOT


def test_the_dcgan_example_learns_with_both_methods_active():
    data = dcgan.discs(20)
    G, trace = dcgan.train(data, steps=300)
    assert max(p for p, _ in trace) > 0.1
    assert max(count for _, count in trace) >= 1
    with torch.no_grad():
        nearest = torch.cdist(G(torch.randn(64, 16, 1, 1)).flatten(1), data.flatten(1)).amin(1)
    assert nearest.mean() < 0.35 * data.flatten(1).norm(dim=1).mean()


def test_they_import_no_third_party_package_but_torch():
    script = """
import sys, torch
before = {name.split(".")[0] for name in sys.modules}
import dani, dani.pipe, qaddrs, qaddrs.loss
print(*sorted({name.split(".")[0] for name in sys.modules} - before - sys.stdlib_module_names))
"""
    imported = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert imported.split() == ["dani", "frugan_core", "qaddrs"]


def test_beside_packages_with_nvidias_names_the_methods_import_and_the_api_says_why_it_cannot(tmp_path):
    for name in ("dnnlib", "torch_utils", "training", "metrics"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise SystemExit('the wrong package')")
    place = {
        "cwd": tmp_path,
        "env": os.environ | {"PYTHONPATH": str(ROOT)},
        "capture_output": True,
        "text": True,
    }
    result = subprocess.run(
        [sys.executable, "-c", "import dani, qaddrs; print('fine'); import frugan"], **place
    )
    assert result.stdout == "fine\n"
    assert result.stderr.splitlines()[-1].startswith(
        f"ImportError: {tmp_path / 'dnnlib'} hides Frugan's package"
    )


def test_a_users_metrics_file_is_named(tmp_path):
    (tmp_path / "metrics.py").touch()
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", "import frugan"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert f"{tmp_path / 'metrics.py'} hides Frugan's package `metrics`; rename it" in result.stderr
