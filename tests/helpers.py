import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from dnnlib import get_obj_by_name

ROOT = Path(__file__).resolve().parents[1]
SHARED = Path(os.environ.get("FRUGAN_TEST_DATA", ROOT.parent / "shared"))


def shared(name):
    """A file of the outside test data. The test is skipped where it is absent."""
    if not (SHARED / name).exists():
        pytest.skip(f"needs {name} under FRUGAN_TEST_DATA")
    return SHARED / name


def reference_file(name):
    """Values that NVIDIA's code computed. The folder's README says how."""
    return ROOT / "tests/data/reference" / name


def relative_error(actual, expected):
    actual, expected = (torch.as_tensor(x).detach().cpu().double() for x in (actual, expected))
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def invoke(script, *args, ok=True):
    """Run a command in this process, which saves importing torch. Any traceback fails the test."""
    result = CliRunner().invoke(
        get_obj_by_name(f"{script}.main"), list(map(str, args)), catch_exceptions=False
    )
    assert (result.exit_code == 0) == ok, result.output
    return result


def refusal(script, *args):
    """The one line with which a command refuses its input."""
    errors = [line for line in invoke(script, *args, ok=False).stderr.splitlines() if line.strip()]
    assert len(errors) == 1, errors
    return errors[0]


def command(script, *args):
    return [sys.executable, str(ROOT / f"{script}.py"), *map(str, args)]


def run(script, *args, ok=True, **kwargs):
    """Run a command in a process of its own."""
    result = subprocess.run(command(script, *args), capture_output=True, text=True, **kwargs)
    assert (result.returncode == 0) == ok, result.stdout + result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result
