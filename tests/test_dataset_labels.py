import re
import unicodedata

import numpy as np
import pytest

from dnnlib import UserError
from tests.dataset_samples import noise, numbered, write
from training.dataset import ImageFolderDataset


def classes(dataset):
    labels = dataset.labels(range(len(dataset)))
    assert labels.dtype == np.float32 and (labels.sum(1) == 1).all()
    return labels.argmax(1).tolist()


def labelled(path, labels, **more):
    pairs = [[f"{number:03}.png", label] for number, label in enumerate(labels)][::-1]
    return write(path, numbered(len(labels)) | {"dataset.json": {"labels": pairs, **more}})


def test_class_numbers_follow_their_images_through_subset_and_mirroring(tmp_path):
    labels = [3, 0, 1, 1, 0, 5]
    dataset = ImageFolderDataset(labelled(tmp_path, labels), use_labels=True, max_size=3, xflip=True)
    assert (dataset.label_dim, dataset.class_names) == (6, [])
    corners = [noise(number)[0, 0].tolist() for number in range(6)]
    chosen = [corners.index(image[:, 0, 0].tolist()) for image in dataset.images(range(3))]
    assert classes(dataset) == [labels[number] for number in chosen] * 2


def test_vectors(tmp_path):
    dataset = ImageFolderDataset(labelled(tmp_path, [[0.5, -1], [2, 0]]), use_labels=True)
    assert dataset.labels([1, 0]).tolist() == [[2, 0], [0.5, -1]]


def test_class_names_in_the_file(tmp_path):
    named = ImageFolderDataset(labelled(tmp_path / "a", ["dog", "cat", "dog"]), use_labels=True)
    listed = ImageFolderDataset(
        labelled(tmp_path / "b", [1, 0, 1], class_names=["cat", "dog"]), use_labels=True
    )
    assert named.class_names == listed.class_names == ["cat", "dog"]
    assert classes(named) == classes(listed) == [1, 0, 1]


@pytest.mark.parametrize("wrapper", ["", "export/pets/"])
def test_sub_folders_are_classes(tmp_path, wrapper):
    names = ["dog/a.png", "cat/2020/b.png", "cat/c.png", "cat-like/d.png"]
    contents = {wrapper + name: noise(0) for name in names} | {"__MACOSX/cat/._c.png": b"?"}
    dataset = ImageFolderDataset(write(tmp_path / "pets.zip", contents), use_labels=True)
    assert dataset.class_names == ["cat", "cat-like", "dog"]
    assert classes(dataset) == [1, 0, 0, 2]


def test_numbered_folders_keep_their_numbers(tmp_path):
    dataset = ImageFolderDataset(
        write(tmp_path, {f"{n}/a.png": noise(n) for n in range(12)}), use_labels=True
    )
    assert dataset.class_names == [str(n) for n in range(12)]


def test_a_zip_from_macos_with_a_label_file_from_windows(tmp_path):
    decomposed = unicodedata.normalize("NFD", "café").encode()
    text = '{"labels": [["café\\\\a.png", 1], ["./b.png", 0], ["deleted.png", 9]]}'
    contents = {
        "set/XXXXXX/a.png": noise(0),
        "set/b.png": noise(1),
        "set/dataset.json": text.encode("utf-8-sig"),
    }
    path = write(tmp_path / "set.zip", contents)
    path.write_bytes(path.read_bytes().replace(b"XXXXXX", decomposed))  # UTF-8 with no flag to say so.
    assert classes(ImageFolderDataset(path, use_labels=True)) == [0, 1]


def test_a_skipped_image_does_not_shift_the_labels(tmp_path):
    write(labelled(tmp_path, [0, 1, 2, 3]), {"001.png": b"damaged"})
    assert classes(ImageFolderDataset(tmp_path, use_labels=True)) == [0, 2, 3]


def test_unused_labels_are_pointed_out(tmp_path):
    dataset = ImageFolderDataset(labelled(tmp_path, [0, 1]))
    assert dataset.labels([0, 1]).shape == (2, 0)
    assert "Labels exist, use --cond=1 to train on them: 2 classes from dataset.json" in dataset.describe()


def test_a_trailing_comma_is_named_with_its_file_and_line(tmp_path):
    text = '{"labels": [\n  ["000.png", 0],\n  ["001.png", 1],\n\n]}'
    write(tmp_path, numbered(2) | {"dataset.json": text})
    message = "dataset.json, line 3, column 17: a trailing comma"
    with pytest.raises(UserError, match=message):
        ImageFolderDataset(tmp_path, use_labels=True)
    assert message in "\n".join(ImageFolderDataset(tmp_path).describe())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1, column 1"),
        (b'{"labels": [["caf\xe9.png", 0]]}', "can't decode"),
        ("[]", "must have the form"),
        ('{"labels": null}', "has no labels"),
        ('{"labels": [0, 1]}', "0 is not a [name, label] pair"),
        ('{"labels": [["000.png", 0]]}', "no label for 001.png (1 of 2"),
        ('{"labels": [["000.png", 0], ["000.png", 1], ["001.png", 0]]}', "two different labels"),
        ('{"labels": {"000.png": 0, "001.png": -1}}', "001.png, -1, is not"),
        ('{"labels": {"000.png": 0, "001.png": 0.5}}', "001.png, 0.5, is not"),
        ('{"labels": {"000.png": 0, "001.png": 1e12}}', "from 0 to 99,999"),
        ('{"labels": {"000.png": [0], "001.png": [NaN]}}', "001.png, [NaN], is not"),
        (
            '{"labels": {"000.png": [0], "001.png": [0, 1]}}',
            "a vector of 2, but that of 000.png is a vector of 1",
        ),
        ('{"labels": {"000.png": 0, "001.png": 2}, "class_names": ["a", "b"]}', "no name for class 2"),
    ],
)
def test_faulty_label_files(tmp_path, text, message):
    write(tmp_path, numbered(2) | {"dataset.json": text})
    with pytest.raises(UserError, match=rf"dataset\.json.*{re.escape(message)}"):
        ImageFolderDataset(tmp_path, use_labels=True)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["00000/img00000000.png", "00001/img00001000.png"], "has no labels"),
        (["cat/a.png", "dog/a.png", "stray.png"], "stray.png lies in none"),
    ],
)
def test_folders_that_are_not_classes(tmp_path, names, message):
    write(tmp_path, dict.fromkeys(names, noise(0)))
    assert not any("Labels" in line for line in ImageFolderDataset(tmp_path).describe())
    with pytest.raises(UserError, match=message):
        ImageFolderDataset(tmp_path, use_labels=True)
