"""DANI and QADDRS in someone else's loop."""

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
import dani, qaddrs
print(*sorted({name.split(".")[0] for name in sys.modules} - before - sys.stdlib_module_names))
"""
    imported = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert imported.split() == ["dani", "qaddrs", "torch_utils"]
