import errno
import gzip
import io
import json
import os
import pickle
import signal
import struct
import tarfile
import zipfile

import lmdb
import numpy as np
import pytest
from PIL import Image

from tests.dataset_samples import encode, everything, noise, numbered, write
from tests.helpers import invoke, refusal
from training.data import convert
from training.dataset import ImageFolderDataset

either_destination = pytest.mark.parametrize("dest", ["out", "out.zip"])


def converted(source, *flags):
    """The images by name, and the label file, read without the project's code."""
    dest = source.parent / "out.zip"
    invoke("dataset_tool", "--source", source, "--dest", dest, *flags)
    with zipfile.ZipFile(dest) as archive:
        assert {member.compress_type for member in archive.infolist()} == {zipfile.ZIP_STORED}
        files = {name: archive.read(name) for name in archive.namelist()}
    document = json.loads(files.pop("dataset.json"))
    for data in files.values():
        Image.open(io.BytesIO(data)).verify()  # The checksums, which loading ignores.
    return {name: np.asarray(Image.open(io.BytesIO(data))) for name, data in files.items()}, document


@pytest.mark.parametrize("workers", [1, 3])
def test_names_pixels_and_labels(tmp_path, workers):
    labels = [[name, [number, 0.1]] for number, name in enumerate(numbered(40))]
    source = write(tmp_path / "in.zip", numbered(40) | {"dataset.json": {"labels": labels}})
    images, document = converted(source, "--max-images=35", f"--workers={workers}")
    assert list(images) == [f"00000/img000000{number:02}.png" for number in range(35)]
    assert np.array_equal(list(images.values()), list(numbered(35).values()))
    assert document == {"labels": [[name, [number, 0.1]] for number, name in enumerate(images)]}


@either_destination
def test_the_output_trains_like_the_photos_it_came_from(tmp_path, dest):
    contents = {"cat/a.png": noise(0, 20, 31, channels=1), "cat/b.jpg": b"?", "dog/c.png": noise(1, 50, 17)}
    source = write(tmp_path / "in", contents | {"dog/d.webp": encode(noise(2, 9), "WEBP")})
    flags = ["--transform=center-crop", "--width=16", "--height=16"]
    assert (
        "Skipped cat/b.jpg"
        in invoke("dataset_tool", "--source", source, "--dest", tmp_path / dest, *flags).stdout
    )
    before, after = (ImageFolderDataset(path, 16, use_labels=True) for path in (source, tmp_path / dest))
    assert np.array_equal(everything(before), everything(after))
    assert after.class_names == ["cat", "dog"]
    assert after.labels(range(3)).argmax(1).tolist() == [0, 1, 1]


def test_the_box_filter_averages_and_grey_stays_grey(tmp_path):
    source = write(tmp_path / "in", {"a.png": noise(0, 16, 32, channels=1)})
    mean = noise(0, 16, 32, channels=1).reshape(8, 2, 8, 4).mean((1, 3))
    for flags, close in (["--resize-filter=box"], True), ([], False):
        images, document = converted(source, "--width=8", "--height=8", *flags)
        assert (np.abs(images["00000/img00000000.png"] - mean).max() <= 1) == close
        assert document == {"labels": None}


def test_the_wide_crop_adds_bars_and_leaves_out_small_images(tmp_path):
    source = write(
        tmp_path / "in", {"a.png": noise(0, 12, 15), "b.png": noise(1, 8, 16), "c.png": noise(2, 12, 16)}
    )
    images, _ = converted(source, "--transform=center-crop-wide", "--width=16", "--height=12")
    assert list(images) == ["00000/img00000002.png"]
    assert np.array_equal(*images.values(), np.pad(noise(2, 12, 16), [(2, 2), (0, 0), (0, 0)]))


def test_lsun(tmp_path):
    source = tmp_path / "cat_lmdb"
    with lmdb.open(str(source)) as database, database.begin(write=True) as transaction:
        for key, pixels in (b"b", noise(1)), (b"a", noise(0, channels=1)), (b"c", noise(2, 64)):
            transaction.put(key, encode(pixels))
    images, _ = converted(source, "--max-images=2")
    assert np.array_equal(list(images.values()), [np.dstack([noise(0, channels=1)] * 3), noise(1)])
    os.truncate(source / "data.mdb", (source / "data.mdb").stat().st_size - 4096)
    assert "cut short" in refusal("dataset_tool", "--source", source, "--dest", tmp_path / "cut.zip")


def cifar(path, batches):
    with tarfile.open(path, "w:gz") as tar:
        for name, data in batches.items():
            member = tarfile.TarInfo(f"cifar-10-batches-py/{name}")
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return path


def python2_batch(pixels, label):
    """One image, in the opcodes of the real files: Python 2 strings, and NumPy's old module name."""
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R"
        b"(K\1K\1M\0\x0c\x86cnumpy\ndtype\nU\2u1K\0K\1\x87R(K\3U\1|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
        b"\x89T\0\x0c\0\0" + pixels.transpose(2, 0, 1).tobytes() + b"tb"
    )
    return b"\x80\2}(U\4data" + array + b"U\6labels]K" + bytes([label]) + b"au."


def test_cifar10(tmp_path):
    batches = {f"data_batch_{n}": python2_batch(noise(n, 32), n + 2) for n in (4, 1, 3, 5, 2)}
    source = cifar(tmp_path / "cifar-10-python.tar.gz", batches | {"test_batch": b""})
    images, document = converted(source)
    assert np.array_equal(list(images.values()), [noise(n, 32) for n in range(1, 6)])
    assert [label for _, label in document["labels"]] == [3, 4, 5, 6, 7]
    assert document["class_names"][3] == "cat"


def test_a_cifar10_batch_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    source = cifar(tmp_path / "cifar-10-python.tar.gz", {"data_batch_1": pickle.dumps(Payload())})
    assert "mkdir" in refusal("dataset_tool", "--source", source, "--dest", tmp_path / "out.zip")
    assert list(tmp_path.iterdir()) == [source]


def test_mnist(tmp_path):
    digits = np.tile(noise(0, 7 * 28, 28, channels=1).reshape(7, 28, 28), (143, 1, 1))
    source = tmp_path / "train-images-idx3-ubyte.gz"
    source.write_bytes(gzip.compress(struct.pack(">4I", 2051, 1001, 28, 28) + digits.tobytes()))
    assert "train-labels-idx1" in refusal("dataset_tool", "--source", source, "--dest", tmp_path / "out.zip")
    labels = struct.pack(">2I", 2049, 1001) + bytes(range(7)) * 143
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    images, document = converted(source)
    assert np.array_equal(list(images.values()), np.pad(digits, [(0, 0), (2, 2), (2, 2)]))
    assert document["labels"][-1] == ["00001/img00001000.png", 6]
    assert converted(source, "--max-images=1", "--width=8", "--height=8")[0].popitem()[1].shape == (8, 8)


def test_member_paths_never_lead_outside_the_destination(tmp_path):
    source = write(tmp_path / "in.zip", {"../up.png": noise(0), f"{tmp_path}/absolute.png": noise(1)})
    invoke("dataset_tool", "--source", source, "--dest", tmp_path / "out")
    written = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file())
    assert written == ["in.zip", "out/00000/img00000000.png", "out/00000/img00000001.png", "out/dataset.json"]


@either_destination
@pytest.mark.parametrize(
    ("extra", "flags", "message"),
    [
        ({"z.png": noise(0, 16)}, [], "z.png would be 16x16, but 000.png is 8x8"),
        ({"z.png": noise(0, 8, 9)}, [], "z.png would be 9x8, but sides are multiples of 16"),
        ({f"z{n}.png": b"?" for n in range(4)}, [], "4 of the 9 images"),
        ({"dataset.json": '{"labels": [["000.png", 0],]}'}, [], "line 1, column 27: a trailing comma"),
        ({"dataset.json": '{"labels": [["000.png", 0]]}'}, [], "no label for 001.png"),
        ({}, ["--transform=center-crop"], "needs --resolution"),
        ({}, ["--width=24", "--height=24"], "24x24 does not work, but 16 or 32 does"),
        ({}, ["--resolution=16x8"], "16x8 does not work"),
        ({}, ["--transform=center-crop-wide", "--width=16", "--height=8"], "too small for 16x8"),
    ],
)
def test_a_refusal_leaves_nothing_behind(tmp_path, dest, extra, flags, message):
    source = write(tmp_path / "in", numbered(5) | extra)
    assert message in refusal("dataset_tool", "--source", source, "--dest", tmp_path / dest, *flags)
    assert list(tmp_path.iterdir()) == [source]


def disk_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@either_destination
@pytest.mark.parametrize(
    "mishap",
    [disk_full, lambda: signal.raise_signal(signal.SIGTERM), lambda: signal.default_int_handler(2, None)],
    ids=["disk full", "SIGTERM", "Ctrl-C"],
)
def test_an_interrupted_conversion_keeps_what_was_there(tmp_path, dest, mishap, monkeypatch):
    source = write(tmp_path / "in", numbered(5))
    converted(source, "--max-images=2")
    before = (tmp_path / "out.zip").read_bytes()
    monkeypatch.setattr(convert, "label_file", lambda *arguments: mishap())
    invoke("dataset_tool", "--source", source, "--dest", tmp_path / dest, ok=False)
    assert sorted(tmp_path.iterdir()) == [source, tmp_path / "out.zip"]
    assert (tmp_path / "out.zip").read_bytes() == before


def test_the_users_own_files_are_never_overwritten(tmp_path):
    folder, archive = write(tmp_path / "photos", numbered(2)), write(tmp_path / "photos.zip", numbered(3))
    for source, dest, message in [
        (folder, archive, "not marked as Frugan's own"),
        (archive, folder, "new or empty folder"),
        (archive, archive, "must differ"),
        (folder, folder / "converted", "inside --source"),
        (archive, folder / "000.png" / "out.zip", "cannot write"),
    ]:
        assert message in refusal("dataset_tool", "--source", source, "--dest", dest)
    assert (len(ImageFolderDataset(folder)), len(ImageFolderDataset(archive))) == (2, 3)
