"""A copy is a copy, however blurred, noisy or shifted."""

import io
import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from scipy.ndimage import shift

from dnnlib import UserError
from metrics import memorization
from tests.helpers import invoke, shared
from tests.metrics_helpers import random_images, use_real_weights, use_small_detectors, write_images
from torch_utils import likeness
from torch_utils.likeness import FEATURES, PIXELS
from training.data import demo
from training.dataset import ImageFolderDataset

SETS = {"obama": "data/100-shot-obama.zip", "cats": "data/grumpy-64.zip"}


def through_pillow(images, change):
    return np.stack(
        [np.asarray(change(Image.fromarray(x.transpose(1, 2, 0)))).transpose(2, 0, 1) for x in images]
    )


def as_jpeg(image):
    image.save(file := io.BytesIO(), "JPEG", quality=30)
    return Image.open(file)


def noisy(images, sigma):
    return (
        (images + np.random.default_rng(0).normal(0, sigma, images.shape))
        .clip(0, 255)
        .round()
        .astype(np.uint8)
    )


def blurred(images, share):
    return through_pillow(images, lambda image: image.filter(ImageFilter.GaussianBlur(share * image.width)))


def shifted(images, down, across):
    return shift(images, (0, 0, down * images.shape[2], across * images.shape[3]), order=1, mode="nearest")


SPOILERS = {
    "noise 3": lambda x: noisy(x, 3),
    "noise 10": lambda x: noisy(x, 10),
    "blur 3%": lambda x: blurred(x, 1 / 32),
    "blur 6%": lambda x: blurred(x, 1 / 16),
    "shift 3%": lambda x: shifted(x, -0.03, 0.03),
    "shift 2%": lambda x: shifted(x, 0, 0.022),
    "JPEG 30": lambda x: through_pillow(x, as_jpeg),
    "all, mirrored": lambda x: through_pillow(
        noisy(shifted(blurred(x[..., ::-1], 1 / 64), 0.03, 0), 10), as_jpeg
    ),
}


def halves(name, side):
    """Images to train on, and as many unseen ones."""
    dataset = ImageFolderDataset(shared(SETS[name]), side)
    return np.split(dataset.images(np.random.default_rng(0).permutation(len(dataset))), 2)


def pixel_matches(samples, training):
    fakes, reals = (likeness.thumbnails(torch.from_numpy(x.copy())) for x in (samples, training))
    reals = torch.cat([reals, likeness.mirrored(reals)])
    return PIXELS.match(fakes, reals, PIXELS.spacing(reals))


@pytest.mark.parametrize("spoil", SPOILERS)
def test_spoiled_copies_of_random_pictures_are_traced_to_their_originals(spoil):
    training = random_images(30, 64)
    matches = pixel_matches(
        np.concatenate([SPOILERS[spoil](training), random_images(30, 64, seed=1)]), training
    )
    assert matches.is_copy.tolist() == [True] * 30 + [False] * 30
    assert matches.indices[:30].tolist() == [index + 30 * ("mirrored" in spoil) for index in range(30)]


def test_new_drawings_of_the_demos_faces_are_no_copies():
    training, new = (ImageFolderDataset(demo.pictures(cast)).images(range(demo.COUNT)) for cast in (0, 1))
    assert pixel_matches(new, training).is_copy.float().mean() <= 0.1


@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize("side", [32, 64])
def test_pixels_alone_find_spoiled_photos(name, side):
    training, unseen = halves(name, side)
    for spoil in SPOILERS.values():
        assert pixel_matches(spoil(training), training).is_copy.float().mean() >= 0.95
    assert pixel_matches(unseen, training).is_copy.float().mean() <= 0.05


def copy_rate(generated, data, *flags):
    arguments = (f"--generated={generated}", f"--data={data}", "--metrics=memorization", "--dinov2=small")
    return json.loads(invoke("calc_metrics", *arguments, *flags).stdout)["results"]["memorization_copy_rate"]


@pytest.mark.slow
@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize("side", [32, 64, 256])
def test_memorization_flags_spoiled_photos_and_passes_unseen_ones(name, side, tmp_path, monkeypatch):
    use_real_weights(monkeypatch, "dinov2-small")
    monkeypatch.chdir(tmp_path)
    training, unseen = halves(name, side)
    data = write_images(tmp_path / "training", training)
    rates = {
        how: copy_rate(write_images(tmp_path / how, spoil(training)), data) for how, spoil in SPOILERS.items()
    }
    false_alarms = copy_rate(write_images(tmp_path / "unseen", unseen), data)
    print(name, side, rates, "unseen:", false_alarms)
    assert min(rates.values()) >= 0.95 and false_alarms <= 0.05


def test_a_generator_that_redraws_its_images_is_flagged(tmp_path, monkeypatch):
    use_small_detectors(monkeypatch)
    monkeypatch.chdir(tmp_path)
    assert copy_rate(shared("data/obama-redrawn-64.zip"), shared(SETS["obama"]), "--resize") >= 0.95


def test_it_ends_with_a_verdict_and_names_both_files_of_every_copy(tmp_path, monkeypatch):
    use_small_detectors(monkeypatch)
    monkeypatch.chdir(tmp_path)
    reals = random_images(24)
    write_images(tmp_path / "reals", reals)
    write_images(tmp_path / "out", [*random_images(4, seed=1), *reals[:15], reals[20, :, :, ::-1]], "jpg")
    result = invoke("calc_metrics", "--generated=out", "--data=reals", "--metrics=memorization")
    lines = result.stderr.splitlines()
    assert lines[-1] == json.loads(result.stdout)["verdict"]
    assert lines[-1].startswith("It copies: 16 of 20 samples (80%)")
    pairs = {line.split(" (")[0] for line in lines if "is a near copy" in line}
    expected = {f"{index + 4:04}.jpg is a near copy of {index:04}.png" for index in range(15)}
    assert pairs == expected | {"0019.jpg is a near copy of 0020.png, mirrored"}


def test_either_pixels_or_features_make_a_copy():
    features, other_features = torch.randn(2, 40, 128)
    pixels, other_pixels = (
        likeness.thumbnails(torch.from_numpy(random_images(40, seed=seed))) for seed in (0, 1)
    )
    fakes = (
        torch.cat([features[:5], other_features[5:20]]),
        torch.cat([other_pixels[:5], pixels[25:30], other_pixels[10:20]]),
    )
    scores, matches = memorization.examine(fakes, (features, pixels))
    assert scores["copy_rate"] == 0.5 and scores["distance_ratio"] == pytest.approx(1, abs=0.1)
    assert matches.indices[:10].tolist() == [*range(5), *range(25, 30)]
    with pytest.raises(UserError, match="all one picture"):
        memorization.examine(fakes, (features[:1].repeat(8, 1), pixels[:8]))


def test_duplicates_and_symmetric_training_images_do_not_hide_copies():
    originals = torch.randn(20, 128).repeat(3, 1) + 0.05 * torch.randn(60, 128)
    reals = torch.cat([originals, originals + 0.5 * torch.randn(20, 128).repeat(3, 1)])
    assert FEATURES.match(
        originals + 0.4 * torch.randn(60, 128), reals, FEATURES.spacing(reals)
    ).is_copy.all()
    pictures = random_images(10)
    assert pixel_matches(noisy(pictures, 10), noisy(pictures.repeat(3, 0), 2)).is_copy.all()


def test_distances_do_not_depend_on_the_blocks(monkeypatch):
    fakes, reals = torch.randn(300, 16), torch.randn(70, 16)
    monkeypatch.setattr(likeness, "ROWS", 32)
    matches = FEATURES.match(fakes, reals, spacing=1 / FEATURES.copy_ratio)
    expected = torch.cdist(*(x.double() / x.norm(dim=1, keepdim=True) for x in (fakes, reals))).min(1)
    assert torch.equal(matches.indices, expected.indices)
    torch.testing.assert_close(matches.distances, expected.values.float())
