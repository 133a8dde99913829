"""Each metric's arithmetic against torch-fidelity, SciPy or a closed form, on the same features."""

import math
import subprocess
import sys
import time

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_fidelity.metric_fid import fid_statistics_to_metric
from torch_fidelity.metric_isc import isc_features_to_metric
from torch_fidelity.metric_kid import kid_features_to_metric
from torch_fidelity.metric_prc import calculate_precision_recall_full

from dnnlib import UserError
from metrics import frechet_distance as frechet
from metrics import kernel_distance as kernel
from metrics import neighbours, precision_recall
from metrics.inception_score import inception_score
from metrics.perceptual_path_length import slerp
from metrics.registry import check_names, headline
from tests.helpers import ROOT

CPU = torch.device("cpu")
quick = settings(max_examples=30, deadline=None, derandomize=True, database=None)


def features(count, width, shift=0.0, seed=0):
    """Correlated and non-negative, like a detector's."""
    mixing = torch.randn(width, width, generator=torch.Generator().manual_seed(width)) / width**0.5
    noise = torch.randn(count, width, generator=torch.Generator().manual_seed(seed))
    return (noise @ mixing + 0.5 + shift).relu()


def distance(first, second):
    return frechet.frechet_distance(frechet.fit_gaussian(first), frechet.fit_gaussian(second))


def moments(x):
    x = x.double().numpy()
    return {"mu": x.mean(0), "sigma": np.cov(x, rowvar=False, bias=True)}


def scipy_distance(first, second):
    a, b = moments(first), moments(second)
    root = scipy.linalg.sqrtm(a["sigma"] @ b["sigma"]).real
    return np.square(a["mu"] - b["mu"]).sum() + np.trace(a["sigma"] + b["sigma"] - 2 * root)


@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
@pytest.mark.parametrize("counts", [(300, 500), (20, 500), (500, 20), (10, 15), (9000, 30), (8192, 17000)])
def test_frechet_distance_matches_scipy_and_torch_fidelity(counts):
    first, second = features(counts[0], 64), features(counts[1], 64, shift=0.2, seed=1)
    ours = distance(first, second)
    theirs = fid_statistics_to_metric(moments(first), moments(second), verbose=False)
    assert ours == pytest.approx(scipy_distance(first, second), rel=1e-6)
    assert ours == pytest.approx(theirs["frechet_inception_distance"], rel=1e-6)


@quick
@given(
    count=st.integers(2, 60), width=st.integers(1, 40), scale=st.floats(0.1, 3), shift=st.floats(-100, 100)
)
def test_frechet_distance_of_a_scaled_and_shifted_set(count, width, scale, shift):
    x = torch.randn(count, width, dtype=torch.float64, generator=torch.Generator().manual_seed(count))
    moved = (x - x.mean(0)) * scale + x.mean(0) + shift
    expected = width * shift**2 + (1 - scale) ** 2 * float(x.var(0, correction=0).sum())
    assert distance(x, moved) == pytest.approx(expected, rel=1e-9, abs=1e-6)
    assert distance(moved, x) == pytest.approx(expected, rel=1e-9, abs=1e-6)


def test_gaussian_fit_is_small_and_keeps_its_precision_far_from_the_origin():
    x = features(20_000, 8).double() + 1e7
    fit = frechet.GaussianFit()
    for batch in x.split(777):
        fit.add(batch)
    mean, factor = fit.result()[0], fit.result()[1:]
    assert factor.shape == (8, 8)
    np.testing.assert_allclose(mean, moments(x)["mu"], rtol=1e-12)
    np.testing.assert_allclose(factor.T @ factor, moments(x)["sigma"], atol=1e-8)


@pytest.mark.parametrize("largest_kernel", [0, 10**6])
@pytest.mark.parametrize(("counts", "size"), [((150, 30), 30), ((120, 90), 50)])
def test_kernel_distance_matches_torch_fidelity(monkeypatch, counts, size, largest_kernel):
    monkeypatch.setattr(kernel, "SUBSET_SIZE", 50)
    monkeypatch.setattr(kernel, "LARGEST_KERNEL", largest_kernel)
    fakes, reals = features(counts[0], 64), features(counts[1], 64, shift=0.1, seed=1)
    theirs = kid_features_to_metric(
        fakes.double(), reals.double(), kid_subset_size=size, kid_subsets=100, rng_seed=3, verbose=False
    )
    ours = kernel.kernel_distance(fakes, reals, 3, CPU)
    assert ours == pytest.approx(theirs["kernel_inception_distance_mean"], rel=1e-9)


@pytest.mark.parametrize("count", [20, 1003])
def test_inception_score_matches_torch_fidelity(count):
    logits = 3 * torch.randn(count, 1008)
    theirs = isc_features_to_metric(logits, shuffle=False)
    expected = {"mean": theirs["inception_score_mean"], "std": theirs["inception_score_std"]}
    assert inception_score(logits) == pytest.approx(expected, rel=1e-9)


def test_inception_score_counts_classes_that_are_certain():
    logits = 1e4 * torch.eye(1008)[:7].repeat(10, 1)
    assert inception_score(logits) == pytest.approx({"mean": 7, "std": 0})


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(neighbours, "COLUMN_BLOCK", 99)
    monkeypatch.setattr(neighbours, "ROW_BLOCK", 64)
    monkeypatch.setattr(precision_recall, "ROW_BLOCK", 64)


@pytest.mark.parametrize("counts", [(700, 100), (100, 700), (1500, 1200)])
def test_precision_and_recall_match_torch_fidelity(small_blocks, counts):
    fakes, reals = features(counts[0], 32, shift=0.3).half(), features(counts[1], 32, seed=1).half()
    precision, recall = calculate_precision_recall_full(fakes.double(), reals.double())
    assert 0.05 < precision < 0.95 and abs(precision - recall) > 0.05
    ours = precision_recall.precision_recall(fakes, reals)
    assert ours == pytest.approx({"precision": precision, "recall": recall}, abs=1e-6)


def test_a_collapsed_set_recalls_only_the_image_that_it_repeats():
    reals = features(50, 512)
    for image in reals[:10]:
        assert precision_recall.precision_recall(image.repeat(30, 1), reals) == {
            "precision": 1,
            "recall": 0.02,
        }


@quick
@given(probes=st.integers(1, 30), points=st.integers(4, 30), block=st.integers(1, 12))
def test_nearest_neighbours_do_not_depend_on_the_blocks(probes, points, block):
    x, y = features(probes, 16), features(points, 16, seed=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(neighbours, "ROW_BLOCK", block)
        patch.setattr(neighbours, "COLUMN_BLOCK", block)
        distances, indices = neighbours.nearest(x, y, 4)
    expected = torch.cdist(x.double(), y.double()).topk(4, largest=False)
    assert torch.equal(indices, expected.indices)
    torch.testing.assert_close(distances, expected.values.square().float(), atol=1e-4, rtol=0)


def test_slerp_turns_at_a_constant_rate():
    t = torch.tensor([[0.0], [1 / 3], [1.0]])
    points = slerp(torch.tensor([[2.0, 0]]), torch.tensor([[0, 5.0]]), t)
    torch.testing.assert_close(points, torch.cat([(t * math.pi / 2).cos(), (t * math.pi / 2).sin()], dim=1))


@pytest.mark.parametrize(
    ("name", "better", "worse"),
    [
        ("fid50k_full", {"": 3}, {"": 4}),
        ("is50k", {"_mean": 9, "_std": 1}, {"_mean": 8, "_std": 0}),
        ("pr50k3", {"_precision": 0.5, "_recall": 0.5}, {"_precision": 1, "_recall": 0.1}),
        ("pr50k3_full", {"_precision": 0.1, "_recall": 0.1}, {"_precision": 0, "_recall": 0}),
    ],
)
def test_the_headline_is_lower_for_the_better_result(name, better, worse):
    first, second = (
        headline({"metric": name, "results": {name + suffix: value for suffix, value in scores.items()}})
        for scores in (better, worse)
    )
    assert first < second


@pytest.mark.parametrize(
    ("typed", "meant"), [("fid", "fid50k_full"), ("memorisation", "memorization"), ("FID-CLIP", "fid_clip")]
)
def test_an_unknown_name_gets_the_nearest(typed, meant):
    with pytest.raises(UserError, match=rf"did you mean {meant}\?"):
        check_names([typed])


def test_names_are_checked_without_torch():
    script = "import sys, calc_metrics, metrics.registry; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
def test_few_against_many_is_ten_times_as_fast_as_sqrtm():
    reals, fakes = features(100, 2048), features(5000, 2048, shift=0.1, seed=1)
    values, seconds = [], []
    for method in (distance, scipy_distance):
        start = time.process_time()
        values.append(method(fakes, reals))
        seconds.append(time.process_time() - start)
    print(f"values {values}, seconds {seconds}")
    assert values[0] == pytest.approx(values[1], rel=1e-5)
    assert seconds[1] > 10 * seconds[0]


@pytest.mark.slow
@pytest.mark.parametrize("width", [64, 4096])
def test_precision_and_recall_at_full_size_stay_under_4_gb(width):
    script = f"""
import torch
from metrics.precision_recall import precision_recall
fakes, reals = (torch.empty(50_000, {width}, dtype=torch.float16).normal_() for _ in range(2))
scores = precision_recall(fakes, reals)
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(int(peak) * 1024, *scores.values())
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    print(output)
    peak, precision, recall = map(float, output.split())
    assert peak < 4e9
    assert precision == pytest.approx(recall, abs=0.05)  # Two draws of one distribution.
