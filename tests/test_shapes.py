"""Pictures that are not squares of a power of two, through the whole product."""

import imageio_ffmpeg
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from dnnlib.sizes import Size, size_of
from tests.builders import PROJECTED, QUICK, gradient_of, set_p, trainer_for
from tests.helpers import invoke, refusal
from tests.model_helpers import read_picture, saved_stylegan2
from tests.train_helpers import backbone_flags, quick_flags
from training.dataset import ImageFolderDataset
from training.models.opening import load_networks
from training.report.exhibits import D_VIEW, Exhibit
from training.settings.config import Config


def photos(folder, size, count=6, **saving):
    folder.mkdir()
    for seed in range(count):
        small = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
        Image.fromarray(small).resize(size, Image.Resampling.BICUBIC).save(folder / f"{seed}.jpg", **saving)
    return folder


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 20_000), st.integers(0, 20_000))
def test_the_nearest_sizes_work(width, height):
    size = Size(width, height)
    assert all(each.is_allowed for each in size.nearest_allowed())
    assert Size.of(size.resolution) == size
    if size.is_allowed and width >= 16:
        assert size.nearest_allowed() == [size]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--resolution=100x70"], "96x64 or 112x80 does"),
        (["--resolution=512x64"], "256x64 does"),
        (["--resolution=wide"], "384x256"),
        (["--resolution=32x16", "--cfg=quick"], "--resolution=64x32"),
    ],
)
def test_a_refusal_names_sizes_that_work(tmp_path, flags, cause):
    assert cause in refusal("train", f"--data={photos(tmp_path / 'photos', (90, 60))}", "-n", *flags)


@pytest.mark.parametrize("whole", [(120, 64), (96, 100), (192, 128)])
def test_photos_are_cropped_and_never_stretched(tmp_path, whole):
    served = ImageFolderDataset(photos(tmp_path / "photos", whole), "96x64").image(0).transpose(1, 2, 0)
    expected = ImageOps.fit(Image.open(tmp_path / "photos/0.jpg"), (96, 64), Image.Resampling.LANCZOS)
    assert np.abs(served.astype(int) - np.asarray(expected)).max() <= 1


@pytest.mark.parametrize(
    ("whole", "orientation", "expected"),
    [((150, 100), 1, "96x64"), ((150, 100), 6, "64x96"), ((105, 100), 1, "64"), ((900, 100), 1, "128x64")],
)
def test_quick_takes_the_photos_shape(tmp_path, monkeypatch, whole, orientation, expected):
    monkeypatch.setattr("training.families.quick.Quick.default_resolution", lambda *_: 64)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = f"--data={photos(tmp_path / 'photos', whole, exif=exif)}"
    assert f"them at {Size.of(expected)} " in invoke("train", data, "--cfg=quick", "-n").stdout
    assert "them at 64x64 " in invoke("train", data, "--cfg=auto", "-n").stdout


@pytest.mark.parametrize("family", [{}, {"cfg": "insgen"}, PROJECTED, QUICK | {"without": ["warmup"]}])
@pytest.mark.parametrize("resolution", ["80x144", 48])
def test_every_phase_learns_where_the_grid_does_not_fit_evenly(family, resolution):
    flags = {"resolution": resolution, "aug": ["ada", "diffaug", "dani"], "reject": "qaddrs", "label_dim": 2}
    trainer = trainer_for(**family | flags)
    set_p(trainer, 0.7)
    G = trainer.G_ema
    assert G(torch.randn(1, G.z_dim), torch.eye(2)[:1]).shape[2:] == Size.of(resolution).shape
    for phase in trainer.phases:
        assert 0 < gradient_of(trainer, phase.name).norm() < torch.inf


@pytest.mark.parametrize(
    "family", ["stylegan2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("fastgan", "quick"))]
)
def test_from_photos_to_a_video_and_onnx(tmp_path, family):
    flags = quick_flags(tmp_path) if family == "quick" else backbone_flags(family, tmp_path)
    run, out, data = tmp_path / "run", tmp_path / "out", photos(tmp_path / "photos", (90, 60))
    invoke(
        "train",
        *flags,
        f"--data={data}",
        "--resolution=48x32",
        "--kimg=0.008",
        "--metrics=none",
        f"--run-dir={run}",
    )
    invoke("train", f"--resume={run}", "--kimg=0.012")
    assert Exhibit.load(run / D_VIEW).strips[0].tiles[0].size == (48, 32)
    invoke(
        "generate", f"--network={run}", "--seeds=0-2", "--grid=3", "--video", "--frames=2", f"--outdir={out}"
    )
    assert read_picture(out / "grid.png").shape == (32, 144, 3)
    assert next(imageio_ffmpeg.read_frames(str(out / "video.mp4")))["size"] == (48, 32)
    invoke("export", f"--network={run}", "--trunc=0.5", f"--out={out / 'model.onnx'}")


def test_fine_tuning_changes_the_shape_and_then_keeps_it(tmp_path):
    source, networks = saved_stylegan2(tmp_path)
    flags = [f"--data={photos(tmp_path / 'photos', (90, 60))}", "--batch=2", "--kimg=0.002", "--metrics=none"]
    invoke("train", *flags, f"--resume={source}", "--resolution=32x16", f"--run-dir={tmp_path / 'wide'}")
    G = load_networks(tmp_path / "wide").G
    assert size_of(G) == (32, 16)
    torch.testing.assert_close(
        G.synthesis.b4.const[:, :, 0], networks["G"].synthesis.b4.const[:, :, 0], atol=0.02, rtol=0
    )
    invoke("train", *flags, f"--resume={tmp_path / 'wide'}", f"--run-dir={tmp_path / 'again'}")
    assert Config.read(tmp_path / "again").experiment.training_set_kwargs["resolution"] == "32x16"
    invoke("export", f"--network={tmp_path / 'again'}", f"--out={tmp_path / 'model.pkl'}")


def test_the_dataset_tool_takes_a_resolution(tmp_path):
    source, dest = photos(tmp_path / "photos", (90, 90)), tmp_path / "set.zip"
    invoke(
        "dataset_tool",
        f"--source={source}",
        f"--dest={dest}",
        "--resolution=48x32",
        "--transform=center-crop",
    )
    converted = ImageFolderDataset(dest).unresized()
    assert np.array_equal(converted.images(range(6)), ImageFolderDataset(source, "48x32").images(range(6)))
