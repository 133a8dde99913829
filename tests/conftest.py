import os

# Two test workers share two cores, and one thread makes results repeatable.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def blank_charts(request):
    """Every run writes a page, and drawing its charts takes longer than a test's training."""
    from training.report import drawing

    with pytest.MonkeyPatch.context() as patch:
        if not request.module.__name__.endswith("test_report"):
            patch.setattr(drawing, "panel", lambda chart: b"")
        yield


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["FRUGAN_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
