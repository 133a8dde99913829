"""Inside a checkout of stylegan2-ada-pytorch, which `FRUGAN_TEST_NVIDIA` names."""

import os
import subprocess
import sys

import pytest
import torch

from tests.helpers import ROOT, invoke, relative_error
from tests.model_helpers import saved_stylegan2

CHECKOUT = os.environ.get("FRUGAN_TEST_NVIDIA")
SCRIPT = """
import pickle, sys, torch, dani, qaddrs, torch_utils.misc
G = pickle.load(open(sys.argv[1], "rb"))["G_ema"]
images = G(torch.ones(1, G.z_dim), None, noise_mode="const")
dani.NoiseInjection()(images, torch.tensor(0.5))
torch.save(images, sys.argv[2])
"""


@pytest.mark.skipif(CHECKOUT is None, reason="needs FRUGAN_TEST_NVIDIA")
def test_an_export_and_both_methods_work_there(tmp_path):
    path, networks = saved_stylegan2(tmp_path)
    invoke("export", f"--network={path}", f"--out={tmp_path / 'model.pkl'}")
    command = [sys.executable, "-c", SCRIPT, tmp_path / "model.pkl", tmp_path / "images.pt"]
    subprocess.run(command, cwd=CHECKOUT, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
    G = networks["G_ema"]
    expected = G(torch.ones(1, G.z_dim), None, noise_mode="const")
    assert relative_error(torch.load(tmp_path / "images.pt"), expected) < 1e-5
