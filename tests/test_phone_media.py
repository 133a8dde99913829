"""HEIC photos, videos and addresses as data."""

import subprocess
import zipfile

import imageio_ffmpeg
import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.helpers import invoke, refusal
from tests.model_helpers import serving
from tests.test_shapes import photos
from training.dataset import ImageFolderDataset


def ffmpeg(*arguments):
    subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", *map(str, arguments)], check=True)


@pytest.mark.parametrize("orientation", [1, 6])
def test_heic_gives_what_a_jpeg_gives(tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    folder = photos(tmp_path / "photos", (96, 64), count=1, exif=exif, quality=98)
    Image.open(folder / "0.jpg").save(folder / "1.HEIC", quality=95, exif=exif.tobytes())
    jpeg, heic = ImageFolderDataset(folder).unresized().images([0, 1]).astype(int)
    assert heic.shape[1:] == ((64, 96) if orientation == 1 else (96, 64))
    assert np.abs(jpeg - heic).mean() < 3


def test_a_video_gives_each_of_its_views_once_and_upright(tmp_path):
    stills = photos(tmp_path / "stills", (96, 64), count=4, quality=98)
    twice = ["-stream_loop", 1, "-framerate", 1, "-i", stills / "%d.jpg", "-vf", "fps=10,noise=alls=8:allf=t"]
    ffmpeg(*twice, "-pix_fmt", "yuv420p", "-preset", "ultrafast", tmp_path / "lying.mp4")
    ffmpeg("-display_rotation", 90, "-i", tmp_path / "lying.mp4", "-c", "copy", tmp_path / "IMG 1.MOV")
    frames = ImageFolderDataset(tmp_path / "IMG 1.MOV").unresized()
    assert (len(frames), frames.resolution, frames.name) == (4, "64x96", "IMG 1")
    expected = np.rot90(ImageFolderDataset(stills).unresized().images(range(4)), axes=(2, 3))
    assert np.abs(frames.images(range(4)).astype(int) - expected).mean() < 10
    invoke("dataset_tool", f"--source={tmp_path / 'IMG 1.MOV'}", f"--dest={tmp_path / 'frames.zip'}")


def test_a_file_that_only_calls_itself_a_video(tmp_path):
    ffmpeg("-f", "lavfi", "-i", "testsrc=d=1:s=32x32", tmp_path / "other.mp4")
    for content in (
        b"",
        b"ffconcat version 1.0\nfile other.mp4\n",
        (tmp_path / "other.mp4").read_bytes()[:200],
    ):
        (tmp_path / "clip.mp4").write_bytes(content)
        assert "cannot read the video" in refusal("train", f"--data={tmp_path / 'clip.mp4'}", "-n")


def test_data_can_be_an_address(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        for path in photos(tmp_path / "photos", (16, 16)).iterdir():
            archive.write(path, path.name)
    flags = ["--cfg=auto", "--cmax=8", "--batch=2", "--metrics=none", f"--run-dir={tmp_path / 'run'}"]
    with serving((tmp_path / "set.zip").read_bytes()) as (url, requests):
        for kimg in (0.002, 0.004):
            invoke("train", f"--data={url}?token=hidden", *flags, f"--kimg={kimg}")
    assert len(requests) == 1 and "hidden" not in (tmp_path / "run/training_options.json").read_text()


def test_a_large_photo_is_decoded_once(tmp_path):
    dataset = ImageFolderDataset(photos(tmp_path / "photos", (1200, 900), count=1), 32, xflip=True)
    first = dataset.image(0)
    (tmp_path / "photos/0.jpg").unlink()
    assert np.array_equal(dataset.image(1), first[:, :, ::-1])


def test_flags_may_have_underscores(tmp_path):
    flags = [f"--data={photos(tmp_path / 'my_photos', (32, 32))}", "--cfg", "fastgan", "--aug=dani", "-n"]
    assert '"sigma": 0.25' in invoke("train", *flags, "--d_pos", "first", "--noise_sd=0.25").stdout
