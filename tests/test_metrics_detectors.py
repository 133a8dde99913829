"""The real detectors: their weights files, their agreement with their libraries, and what they can see."""

import functools
import hashlib
import http.server
import io
import json
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch_fidelity
import torchvision
from PIL import Image, ImageFilter
from safetensors.torch import load_file
from torch_fidelity import feature_extractor_inceptionv3, feature_extractor_vgg16, sample_similarity_lpips

from dnnlib import download
from metrics.detectors import DETECTORS, Lpips, Weights, resize_like_pillow
from tests.helpers import invoke, refusal, relative_error, shared
from tests.metrics_helpers import random_images, small_generator, use_real_weights, write_images
from training.dataset import ImageFolderDataset
from training.models.snapshots import save_snapshot


def calc(*flags):
    lines = [json.loads(line) for line in invoke("calc_metrics", *flags).stdout.splitlines()]
    scores = {key: value for line in lines for key, value in line["results"].items()}
    print(*flags, scores)
    return scores


def pillow_image(image):
    return Image.fromarray(np.asarray(image).transpose(1, 2, 0))


@pytest.fixture(scope="module")
def random_inception():
    """A weights file in the published one's format."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(feature_extractor_inceptionv3, "load_state_dict_from_url", lambda *args, **kwargs: None)
        patch.setattr(torch_fidelity.FeatureExtractorInceptionV3, "load_state_dict", lambda *args: None)
        state = torch_fidelity.FeatureExtractorInceptionV3("inception", ["2048"]).state_dict()
    random = torch.Generator().manual_seed(0)
    for tensor in state.values():
        if tensor.ndim > 1:
            torch.nn.init.kaiming_normal_(tensor, generator=random)
    torch.save(state, file := io.BytesIO())
    return file.getvalue()


@pytest.fixture
def server(monkeypatch, tmp_path, random_inception):
    """Serves the random Inception in place of the published one. Returns the file that it serves."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FRUGAN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(http.server.SimpleHTTPRequestHandler, "log_message", lambda *args: None)
    (tmp_path / "inception.pth").write_bytes(random_inception)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as host:
        threading.Thread(target=host.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{host.server_port}/inception.pth"
        weights = Weights(url, hashlib.sha256(random_inception).hexdigest())
        monkeypatch.setitem(DETECTORS, "inception", replace(DETECTORS["inception"], weights=(weights,)))
        yield tmp_path / "inception.pth"
        host.shutdown()


def test_prefetched_inception_scores_offline_as_torch_fidelity_does(server, tmp_path):
    sets = [random_images(3, seed=seed) for seed in (0, 1)]
    write_images(tmp_path / "fakes", sets[0])
    write_images(tmp_path / "reals", sets[1])
    theirs = torch_fidelity.FeatureExtractorInceptionV3("inception", ["2048", "logits_unbiased"], server)
    (fakes, logits), (reals, _) = (theirs(torch.from_numpy(images)) for images in sets)
    assert "Verified" in invoke("calc_metrics", "--prefetch").stdout
    server.unlink()
    line = json.loads(invoke("calc_metrics", "--generated=fakes", "--data=reals").stdout)
    a, b = (x.double() - x.double().mean(0) for x in (fakes, reals))
    spread = a.square().sum() + b.square().sum() - 2 * torch.linalg.matrix_norm(a @ b.T, "nuc")
    expected = (fakes.double().mean(0) - reals.double().mean(0)).square().sum() + spread / 3
    assert line["results"]["fid50k_full"] == pytest.approx(float(expected), rel=1e-4)
    assert line["detector_sha256"] == DETECTORS["inception"].weights[0].sha256
    ours = DETECTORS["inception"].load()(torch.from_numpy(sets[0][:1]))
    assert relative_error(ours["logits"], logits[:1]) < 1e-5


def test_missing_truncated_and_wrong_weights_are_named(server, tmp_path, random_inception):
    write_images(tmp_path / "reals", random_images(3))
    flags, url = ("--generated=reals", "--data=reals"), DETECTORS["inception"].weights[0].url
    place = download.cache_path(url)
    server.write_bytes(random_inception[:1000])
    assert "SHA-256" in refusal("calc_metrics", *flags) and not place.exists()
    server.unlink()
    message = refusal("calc_metrics", *flags)
    assert url in message and str(place) in message
    for content in (random_inception[:-1], b"another network"):
        place.write_bytes(content)
        for command in (flags, ("--prefetch",)):
            message = refusal("calc_metrics", *command)
            assert str(place) in message and "SHA-256" in message


def test_the_published_addresses_are_torch_fidelitys():
    (inception,) = DETECTORS["inception"].weights
    assert inception.url == feature_extractor_inceptionv3.URL_INCEPTION_V3
    assert inception.url.endswith(f"-{inception.sha256[:8]}.pth")
    assert DETECTORS["lpips"].weights[1].url == sample_similarity_lpips.URL_VGG16_LPIPS


@pytest.mark.parametrize("size", [32, 256, 1024])
def test_resizing_matches_pillow(size):
    image = torch.randint(256, (3, size, size), dtype=torch.uint8)
    expected = np.asarray(pillow_image(image).resize((224, 224), Image.Resampling.BICUBIC))
    errors = np.abs(resize_like_pillow(image[None])[0].permute(1, 2, 0).numpy() - expected)
    assert errors.max() <= 2 and errors.mean() < 0.01  # A tie can round either way in each of two passes.


def test_dinov2_tells_copies_from_new_images(monkeypatch, tmp_path):
    use_real_weights(monkeypatch, "dinov2-small")
    images = ImageFolderDataset(shared("data/100-shot-obama.zip")).images([0, 20, 40, 60, 80])
    write_images(tmp_path / "reals", images[:4])
    write_images(tmp_path / "fakes", [images[0], images[1, :, :, ::-1], images[4]], "jpg")
    monkeypatch.chdir(tmp_path)
    scores = calc("--generated=fakes", "--data=reals", "--metrics=memorization", "--dinov2=small")
    assert scores["memorization_copy_rate"] == pytest.approx(2 / 3)


@pytest.mark.slow
def test_clip_matches_open_clips_own_loading_and_preprocessing(monkeypatch):
    import open_clip

    use_real_weights(monkeypatch, "clip")
    name, (weights,) = "ViT-B-32-quickgelu", DETECTORS["clip"].weights
    assert open_clip.get_pretrained_cfg(name, "openai")["hf_hub"] in weights.url
    model, _, prepare = open_clip.create_model_and_transforms(name, str(download.fetch(weights.url)))
    images = torch.from_numpy(random_images(2, size=256))
    expected = model.eval().encode_image(torch.stack([prepare(pillow_image(image)) for image in images]))
    assert relative_error(DETECTORS["clip"].load()(images)["features"], expected) < 1e-3


@pytest.mark.slow
def test_vgg_and_lpips_match_torch_fidelity(monkeypatch, tmp_path):
    use_real_weights(monkeypatch, "vgg")
    (path,) = DETECTORS["vgg"].fetch()
    names = {"pre_logits.fc1": "classifier.0", "pre_logits.fc2": "classifier.3", "head.fc": "classifier.6"}
    with torch.device("meta"):
        vgg = torchvision.models.vgg16()
    state = {}
    for key, tensor in load_file(path).items():
        layer, _, kind = key.rpartition(".")
        key = f"{names.get(layer, layer)}.{kind}"
        state[key] = tensor.reshape(vgg.get_parameter(key).shape)
    vgg.load_state_dict(state, assign=True)
    widths = (64, 128, 256, 512, 512)
    calibration = {f"lin{i}.model.1.weight": torch.rand(1, width, 1, 1) for i, width in enumerate(widths)}
    torch.save(calibration, tmp_path / "calibration.pth")
    monkeypatch.setattr(sample_similarity_lpips, "load_state_dict_from_url", lambda *a, **k: calibration)
    for module in (sample_similarity_lpips, feature_extractor_vgg16):
        monkeypatch.setattr(module, "torchvision_load_pretrained_vgg16", lambda: vgg)

    images = torch.from_numpy(random_images(4, size=64))
    (expected,) = torch_fidelity.FeatureExtractorVGG16("vgg", ["fc2_relu"])(images[:2])
    assert relative_error(DETECTORS["vgg"].load()(images[:2])["features"], expected) < 1e-3  # float16.
    expected = torch_fidelity.SampleSimilarityLPIPS("lpips")(*images.chunk(2))
    actual = Lpips(path, tmp_path / "calibration.pth")(*(images / 127.5 - 1).chunk(2))
    assert relative_error(actual, expected) < 1e-5


@pytest.fixture
def faces(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    images = ImageFolderDataset(shared("data/100-shot-obama.zip")).images(range(100))
    return images[np.random.default_rng(0).permutation(100)]


@pytest.mark.slow
def test_distances_start_at_zero_and_rise_with_blur_and_noise(monkeypatch, tmp_path, faces):
    use_real_weights(monkeypatch, "clip", "dinov2-small")
    faces = faces[:24]
    write_images(tmp_path / "reals", faces)

    def distances(name, images):
        write_images(tmp_path / name, images)
        scores = calc(f"--generated={name}", "--data=reals", "--metrics=fid_clip,fd_dinov2", "--dinov2=small")
        return np.array(list(scores.values()))

    def blur(radius):
        blurred = [pillow_image(face).filter(ImageFilter.GaussianBlur(radius)) for face in faces]
        return np.stack(blurred).transpose(0, 3, 1, 2)

    def noise(deviation):
        return np.random.default_rng(0).normal(faces, deviation).round().clip(0, 255).astype(np.uint8)

    assert (distances("same", faces) < 1e-4).all()
    for spoil, amounts in ((blur, (1, 2, 4)), (noise, (5, 15, 45))):
        series = np.array([distances(f"{spoil.__name__}{amount}", spoil(amount)) for amount in amounts])
        assert (series[0] > 0.1).all() and (np.diff(series, axis=0) > 0).all()


@pytest.mark.slow
def test_a_collapsed_generator_has_no_recall(monkeypatch, tmp_path, faces):
    use_real_weights(monkeypatch, "vgg")
    write_images(tmp_path / "reals", faces[:24])
    write_images(tmp_path / "held-out", faces[24:36])
    jittered = np.random.default_rng(0).normal(faces[[0] * 12], 3).clip(0, 255).astype(np.uint8)
    write_images(tmp_path / "collapsed", jittered)
    varied, collapsed = (
        calc(f"--generated={name}", "--data=reals", "--metrics=pr50k3_full")
        for name in ("held-out", "collapsed")
    )
    assert varied["pr50k3_full_recall"] > 0.5
    assert collapsed["pr50k3_full_recall"] < 0.05 and collapsed["pr50k3_full_precision"] == 1


@pytest.mark.slow
def test_kid_and_is_add_little_to_the_cost_of_fid(server, tmp_path):
    write_images(tmp_path / "reals", random_images(20))
    save_snapshot(tmp_path / "model.safetensors", {"G_ema": small_generator()}, {})
    invoke("calc_metrics", "--prefetch")
    seconds = []
    for names in ("fid50k_full,kid50k_full,is50k", "fid50k_full"):
        start = time.process_time()
        calc("--network=model.safetensors", "--data=reals", f"--metrics={names}", "--num-gen=64")
        seconds.append(time.process_time() - start)
        for file in (tmp_path / "cache" / "features").iterdir():
            file.unlink()
    print(seconds)
    assert seconds[0] < 1.2 * seconds[1]
