"""The evaluator as training uses it, with small detectors."""

import json
import random

import numpy as np
import pytest
import torch
from torch import nn

from dnnlib import UserError, cache_dir
from frugan_core.ranks import rank
from metrics.evaluator import Evaluator
from metrics.registry import METRICS
from metrics.samples import GeneratedImages
from tests.metrics_helpers import random_images, small_generator, use_small_detectors, write_images
from torch_utils import distributed
from torch_utils.launch import launch
from torch_utils.precision import set_precision
from training.dataset import ImageFolderDataset
from training.networks import fastgan

CPU = torch.device("cpu")
ONE_OF_EACH = ["fid50k_full", "kid50k_full", "is50k", "pr50k3_full", "memorization", "ppl_zfull"]


@pytest.fixture(autouse=True)
def seen(monkeypatch, tmp_path):
    monkeypatch.setenv("FRUGAN_CACHE_DIR", str(tmp_path / "cache"))
    return use_small_detectors(monkeypatch)


@pytest.fixture
def reals(tmp_path):
    return ImageFolderDataset(write_images(tmp_path / "reals", random_images(21)))


def evaluator(names, reference, device=CPU, **options):
    return Evaluator(names, reference, device, **{"image_shape": (3, 32, 32), "num_gen": 37} | options)


def scores(lines):
    return {key: value for line in lines for key, value in line["results"].items()}


class Painter(nn.Module):
    """A generator made of a function of (z, c)."""

    z_dim, img_resolution = 16, 32

    def __init__(self, paint, c_dim=0):
        super().__init__()
        self.forward, self.c_dim = paint, c_dim


def copier(images):
    return Painter(lambda z, c: torch.from_numpy(images)[torch.randint(len(images), (len(z),))] / 127.5 - 1)


def test_every_metric_gives_nvidias_keys(reals):
    lines = evaluator(list(METRICS), reals, num_gen=20).evaluate(small_generator())
    assert [line["metric"] for line in lines] == list(METRICS)
    keys = {"results", "metric", "total_time", "total_time_str", "num_gpus", "snapshot_pkl", "timestamp"}
    assert all(line.keys() >= keys for line in lines)
    names = {"fid50k_full", "kid50k", "is50k_mean", "is50k_std", "pr50k3_full_recall", "pr50k3_precision"}
    assert scores(lines).keys() >= names | {"ppl2_wend", "memorization_copy_rate"}
    assert np.isfinite(list(scores(lines).values())).all()


def test_scores_depend_on_the_seed_but_not_on_the_batch_or_the_other_metrics(reals):
    G = small_generator()
    expected = scores(evaluator(ONE_OF_EACH, reals).evaluate(G))
    for batch_size in (1, 7):
        actual = scores(evaluator(ONE_OF_EACH, reals, batch_size=batch_size).evaluate(G))
        assert actual == pytest.approx(expected, rel=1e-5)
    assert scores(evaluator(["kid50k_full"], reals).evaluate(G))["kid50k_full"] == expected["kid50k_full"]
    other = scores(evaluator(["fid50k_full"], reals, seed=1).evaluate(G))
    assert other["fid50k_full"] != pytest.approx(expected["fid50k_full"], rel=1e-3)


def test_the_precision_of_training_does_not_change_a_score(reals):
    job, G = evaluator(["fid_clip"], reals), small_generator()
    expected = scores(job.evaluate(G))
    set_precision(G, "bf16")
    assert scores(job.evaluate(G)) == expected
    assert G.synthesis.b32.compute_dtype == torch.bfloat16


def test_samples_have_their_own_layer_noise():
    noise = Painter(lambda z, c: torch.randn(len(z), 3, 32, 32))
    images = GeneratedImages(noise, None, 0, CPU)(range(40))
    assert len(images.flatten(1).unique(dim=0)) == 40
    assert torch.equal(GeneratedImages(noise, None, 0, CPU)([33, 2]), images[[33, 2]])


def test_pixels_are_rounded_as_nvidias_are():
    values = torch.tensor([-2, -1, -0.001, 0, 0.999, 2])
    G = Painter(lambda z, c: values.expand(len(z), 1, 1, -1))
    assert GeneratedImages(G, None, 0, CPU)([0]).flatten().tolist() == [0, 0, 127, 128, 255, 255]


def _evaluate_on_ranks(device, folder):
    use_small_detectors(pytest.MonkeyPatch())
    reals = ImageFolderDataset(folder / "reals")
    job = evaluator(ONE_OF_EACH, reals, batch_size=5)
    lines = job.evaluate(small_generator(), run_dir=folder)
    assert distributed.gather_objects(lines) == [lines, lines]
    broken = Painter(lambda z, c: torch.zeros(len(z), 3, 32, 32) / (1 - rank()))
    with pytest.raises(UserError, match="NaN"):
        evaluator(["fid_clip"], reals, batch_size=5).evaluate(broken)
    assert scores(job.evaluate(small_generator())) == scores(lines)  # The ranks are still in step.


def test_two_ranks_agree_with_one_and_share_a_failure(reals, tmp_path, monkeypatch):
    launch(_evaluate_on_ranks, tmp_path, processes=2, device="cpu")
    shared = [json.loads((tmp_path / f"metric-{name}.jsonl").read_text()) for name in ONE_OF_EACH]
    monkeypatch.setenv("FRUGAN_CACHE_DIR", str(tmp_path / "other-cache"))
    assert {line["num_gpus"] for line in shared} == {2}
    assert scores(shared) == pytest.approx(
        scores(evaluator(ONE_OF_EACH, reals).evaluate(small_generator())), rel=1e-5
    )


def test_one_pass_serves_all_metrics_and_real_features_are_cached(reals, seen):
    drawn = []
    G = Painter(lambda z, c: drawn.append(len(z)) or torch.randn(len(z), 3, 32, 32))
    names = ["fid50k_full", "kid50k_full", "is50k", "fd_dinov2", "memorization"]
    first = evaluator(names, reals, num_gen=48, batch_size=5).evaluate(G)
    assert (sum(drawn), seen) == (48, {"inception": 48 + 21, "dinov2-large": 48 + 42})
    seen.clear()
    assert scores(evaluator(names, reals, num_gen=48, batch_size=5).evaluate(G)) == scores(first)
    assert seen == {"inception": 48, "dinov2-large": 48}


def test_each_metric_takes_its_own_count_from_the_shared_pass(reals, seen):
    G = Painter(lambda z, c: z[:, :3, None, None].expand(-1, -1, 8, 8))
    job = evaluator(["fid5k_full", "is50k", "memorization"], reals, num_gen=None, batch_size=999)
    lines = job.evaluate(G)
    assert [line["num_gen"] for line in lines] == [5000, 50_000, 5000]
    assert seen == {"inception": 50_000 + 21, "dinov2-large": 5000 + 42}
    alone = evaluator(["fid50k_full"], reals, num_gen=5000, batch_size=999).evaluate(G)
    assert scores(alone)["fid50k_full"] == pytest.approx(scores(lines)["fid5k_full"], rel=1e-6)


def test_the_cache_follows_content_and_survives_damage(reals, tmp_path, monkeypatch, seen):
    def fid():
        job = evaluator(["fid_clip"], ImageFolderDataset(reals.path))
        return scores(job.evaluate(small_generator()))["fid_clip"]

    before = fid()
    (cached,) = cache_dir("features").iterdir()
    cached.write_bytes(cached.read_bytes()[:-100])
    assert fid() == before
    write_images(reals.path, random_images(1, seed=5))
    after = fid()
    assert after != pytest.approx(before, rel=1e-4)
    (tmp_path / "blocked").mkdir()
    (tmp_path / "blocked" / "features").touch()  # No folder can be made there.
    monkeypatch.setenv("FRUGAN_CACHE_DIR", str(tmp_path / "blocked"))
    assert fid() == after


def test_only_the_older_metrics_mirror_the_reference(reals, tmp_path):
    images = reals.images(range(21))
    both = ImageFolderDataset(write_images(tmp_path / "both", np.concatenate([images, images[..., ::-1]])))
    G, names = small_generator(), ["fid50k", "fid50k_full"]
    mirrored = scores(evaluator(names, ImageFolderDataset(reals.path, xflip=True), mirror=True).evaluate(G))
    assert mirrored["fid50k"] == pytest.approx(scores(evaluator(names, both).evaluate(G))["fid50k_full"])
    assert mirrored["fid50k_full"] == pytest.approx(scores(evaluator(names, reals).evaluate(G))["fid50k"])


def test_evaluation_disturbs_neither_the_random_state_nor_the_generator(reals):
    G = fastgan.Generator(0, 32, 3, z_dim=16, channel_max=8).train()  # Its BatchNorm would learn.
    weights = {name: tensor.clone() for name, tensor in G.state_dict().items()}
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    evaluator(ONE_OF_EACH[:-1], reals).evaluate(G)
    evaluator(ONE_OF_EACH[-1:], reals).evaluate(small_generator())
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[2]
    assert np.array_equal(np.random.get_state()[1], states[1])
    assert G.training and all(torch.equal(tensor, weights[name]) for name, tensor in G.state_dict().items())
    with pytest.raises(UserError, match="needs a mapping network"):
        evaluator(["ppl2_wend"], reals).evaluate(G)


def test_memorization_compares_with_the_training_set_not_the_reference(reals, tmp_path):
    images = random_images(8, seed=9)
    training_set = ImageFolderDataset(write_images(tmp_path / "training", images), xflip=True)
    job, snapshot = evaluator(["memorization"], reals), tmp_path / "network-snapshot-000040.safetensors"
    (line,) = job.evaluate(copier(images), run_dir=tmp_path, snapshot=snapshot, labels_from=training_set)
    assert line["results"]["memorization_copy_rate"] == 1
    assert (line["reference"], line["num_real"], line["snapshot_pkl"]) == ("training", 16, snapshot.name)
    assert json.loads((tmp_path / "metric-memorization.jsonl").read_text()) == line
    assert (tmp_path / "memorization-000040.png").exists()
    assert scores(job.evaluate(copier(images)))["memorization_copy_rate"] == 0


def test_labels_follow_the_data(reals, tmp_path):
    write_images(tmp_path / "classes" / "common", random_images(9))
    write_images(tmp_path / "classes" / "rare", random_images(1))
    labelled, drawn = ImageFolderDataset(tmp_path / "classes", use_labels=True), []
    G = Painter(lambda z, c: drawn.append(c) or torch.randn(len(z), 3, 32, 32), c_dim=2)
    evaluator(["fid_clip"], reals, num_gen=800).evaluate(G, labels_from=labelled)
    assert torch.cat(drawn).mean(0).tolist() == pytest.approx([0.9, 0.1], abs=0.04)
    with pytest.raises(UserError, match="2 label values"):
        evaluator(["fid_clip"], reals).evaluate(G)


class LinearGenerator(nn.Module):
    """w = z at unit length, and the first w lights one region, under noise that must cancel."""

    z_dim, c_dim, img_resolution = 64, 0, 32
    abilities = ("w_space",)

    def __init__(self, rows, columns):
        super().__init__()
        self.mask = torch.zeros(32, 32)
        self.mask[rows, columns] = 1

    def mapping(self, z, c):
        return nn.functional.normalize(z)[:, None]

    def synthesis(self, ws, noise_mode, force_fp32):
        return ws[:, 0, :, None, None] * self.mask + 0.1 * torch.randn(len(ws), 1, 32, 32)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ppl2_wend", 2 / 4),  # Random directions are √2 apart, and the region is a quarter of the image.
        ("ppl_wend", 2),
        ("ppl_wfull", 2),
        ("ppl_zend", (np.pi / 2) ** 2),  # They are a quarter of a circle apart.
        ("ppl_zfull", (np.pi / 2) ** 2),
    ],
)
def test_path_length_of_a_linear_generator(name, expected):
    G = LinearGenerator(slice(12, 28), slice(8, 24))
    (line,) = evaluator([name], None, num_gen=300).evaluate(G)
    assert line["results"][name] * G.z_dim == pytest.approx(expected, rel=0.03)


@pytest.mark.gpu
def test_a_gpu_gets_its_memory_and_random_state_back(reals):
    device = torch.device("cuda", 0)
    G, job = small_generator().to(device), evaluator(ONE_OF_EACH, reals, device)
    first = scores(job.evaluate(G))
    memory, state = torch.cuda.memory_allocated(), torch.cuda.get_rng_state()
    assert scores(job.evaluate(G)) == pytest.approx(first, rel=1e-4)
    assert torch.cuda.memory_allocated() == memory and torch.equal(torch.cuda.get_rng_state(), state)
