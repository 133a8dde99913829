"""Systems without POSIX, and installs without the extras."""

import os
import sys

import pytest

from tests.helpers import reference_file, refusal, run
from tests.train_helpers import TINY, assert_same_state, start, states, tick_count, wait_until

WITHOUT_POSIX = """
import os, signal, sys
sys.modules.update(dict.fromkeys(["fcntl", "termios"]))
for name in "SIGUSR1 SIGUSR2 SIGHUP SIGKILL SIGQUIT SIGPIPE SIGALRM alarm pthread_sigmask".split():
    delattr(signal, name)
for name in "memfd_create setsid killpg sched_getaffinity fchmod".split():
    delattr(os, name)
"""


def test_training_stopping_continuing_and_generating_need_no_posix(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_POSIX)
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    stopped, whole, flags = tmp_path / "stopped", tmp_path / "whole", [*TINY, "--kimg=0.4", "--tick=0.02"]
    process = start(*flags, f"--run-dir={stopped}", env=env)
    wait_until(lambda: tick_count(stopped) >= 2, process)
    process.terminate()
    assert "Traceback" not in process.communicate()[0] and process.returncode
    interrupted = states(stopped)[-1]
    run("train", f"--resume={stopped}", env=env)
    assert states(stopped)[-1] != interrupted
    run("train", *flags, f"--run-dir={whole}")
    assert_same_state(stopped, whole)
    run("generate", f"--network={stopped}", "--seeds=1", f"--outdir={tmp_path / 'out'}", env=env)
    assert (tmp_path / "out/seed0001.png").exists()


@pytest.mark.parametrize("missing", ["onnx", "onnxruntime"])
def test_onnx_export_names_what_to_install(missing, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, missing, None)
    network = reference_file("ada-rgb32.pkl")
    error = refusal("export", f"--network={network}", f"--out={tmp_path / 'G.onnx'}")
    assert error.endswith(f"pip install {missing}") and not [*tmp_path.iterdir()]


def test_an_lsun_database_names_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lmdb", None)
    (tmp_path / "cat_lmdb").mkdir()
    (tmp_path / "cat_lmdb/data.mdb").touch()
    error = refusal("dataset_tool", f"--source={tmp_path / 'cat_lmdb'}", f"--dest={tmp_path / 'cat.zip'}")
    assert error.endswith("pip install lmdb")
