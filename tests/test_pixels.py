"""Pixels mean what a viewer shows, and each image counts once, in train.py and dataset_tool.py alike."""

import json
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, TiffImagePlugin

from tests.dataset_samples import encode, everything, noise, numbered, write
from tests.helpers import invoke, refusal
from tests.metrics_helpers import use_small_detectors
from tests.train_helpers import TINY
from training.data import depth
from training.dataset import ImageFolderDataset

RAMP = np.arange(256).reshape(16, 16)
PAIR = np.stack([RAMP, RAMP // 2])  # The second is darker, and must stay so.


def png16(pixels):
    height, width, channels = pixels.shape
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    header = struct.pack(">2I5B", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    chunks = ((b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b""))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        for kind, body in chunks
    )


def tiff16(pixels, photometric, order="<", deflate=False):
    height, width, channels = np.atleast_3d(pixels).shape
    data = pixels.astype(f"{order}u2").tobytes()
    data = zlib.compress(data) if deflate else data
    tags = {
        256: width,
        257: height,
        258: 16,
        259: 8 if deflate else 1,
        262: photometric,
        273: 8,
        277: channels,
    }
    tags |= {278: height, 279: len(data)}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    start = {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HI", 42, 8 + len(data))
    return start + data + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def planar_tiff16(grey, deflate=False):
    """RGB, with each of its three planes stored as `grey`."""
    plane = grey.astype("<u2").tobytes()
    plane = zlib.compress(plane) if deflate else plane
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.update({256: 16, 257: 16, 258: (16,) * 3, 259: 8 if deflate else 1, 262: 2, 277: 3, 278: 16, 284: 2})
    tags.update({273: (0,) * 3, 279: (len(plane),) * 3})  # Offsets count from the directory's end.
    return b"II*\0\x08\0\0\0" + tags.tobytes(8) + plane


def both_ways(path, tmp_path, *flags, **options):
    """The pixels that training reads, which the dataset tool must write too, and what each said."""
    dataset = ImageFolderDataset(path, **options)
    said = invoke("dataset_tool", f"--source={path}", f"--dest={tmp_path / 'out.zip'}", *flags).stdout
    assert np.array_equal(everything(dataset), everything(ImageFolderDataset(tmp_path / "out.zip")))
    return everything(dataset).astype(int), ("\n".join(dataset.describe()), said)


def colour(values):
    return np.stack([values] * 3, -1)


@pytest.mark.parametrize(
    ("suffix", "save", "ends"),
    [
        ("png", lambda x: encode(np.uint16(np.rint(x * 4095 / 255))), "0 to 4095"),
        ("png", lambda x: encode(np.uint16(x)), "0 to 255"),
        ("png", lambda x: encode(np.uint16(x * 257)), "0 to 65,535"),
        ("png", lambda x: encode(np.uint16(29000 + 8 * x)), "29000 to 31040"),
        ("tif", lambda x: encode(np.float32(x / 255_000), "TIFF"), "0 to 0.001"),
        ("tif", lambda x: encode(np.float32(x * 4000 / 255 - 1000), "TIFF"), "-1000 to 3000"),
        ("tif", lambda x: encode(np.int32(x * 1000 - 5), "TIFF"), "-5 to 254995"),
        ("png", lambda x: png16(colour(np.rint(x * 4095 / 255))), "0 to 4095"),
        ("png", lambda x: png16(np.dstack([colour(x), x * 0 + 65535])), "0 to 255"),
        ("tif", lambda x: tiff16(colour(x * 4), 2), "0 to 1023"),
        ("png", lambda x: png16(np.dstack([x * 4, x * 0 + 65535])), "0 to 1023"),
        ("ppm", lambda x: b"P6 16 16 65535\n" + colour(x * 4).astype(">u2").tobytes(), "0 to 1023"),
        ("tif", lambda x: planar_tiff16(x * 4), "0 to 1023"),
        ("tif", lambda x: planar_tiff16(x * 257), "0 to 65,535"),
        ("tif", lambda x: planar_tiff16(x * 257, deflate=True), "0 to 65,535"),
        ("tif", lambda x: tiff16(colour(x), 2, ">", deflate=True), "0 to 255"),
    ],
)
def test_deep_images_share_one_scale_from_their_range(tmp_path, suffix, save, ends):
    folder = write(tmp_path / "set", {f"{index}.{suffix}": save(image) for index, image in enumerate(PAIR)})
    pixels, logs = both_ways(folder, tmp_path)
    assert np.abs(pixels - PAIR[..., None]).max() <= 1
    assert all(f"black to white is {ends}" in log for log in logs)


@pytest.mark.parametrize(("scale", "deflate"), [(257, False), (257, True), (16, False)])
def test_white_is_zero(tmp_path, scale, deflate):
    pixels, _ = both_ways(
        write(tmp_path / "set", {"a.tif": tiff16(RAMP * scale, 0, deflate=deflate)}), tmp_path
    )
    assert np.abs(pixels[0, ..., 0] - (255 - RAMP)).max() <= 1


def test_what_would_train_on_black_is_refused(tmp_path):
    mixed = write(
        tmp_path / "mixed",
        {"a.png": encode(np.uint16(RAMP * 16)), "b.tif": encode(np.float32(RAMP / 255), "TIFF")},
    )
    planar = write(tmp_path / "planar", {"a.tif": planar_tiff16(RAMP * 16, deflate=True)})
    for folder, cause in ((mixed, "fit no one scale"), (planar, "save it interleaved")):
        assert cause in refusal("train", *TINY, f"--data={folder}")
        assert cause in refusal("dataset_tool", f"--source={folder}", f"--dest={tmp_path / 'out.zip'}")


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.floats(-1e6, 1e6, width=32), min_size=2, max_size=6, unique=True), st.sampled_from([1, 65535])
)
def test_any_set_fills_at_least_half_of_its_scale_and_is_not_clipped(values, white):
    found = depth.range_of_set(depth.Levels(value, value, white) for value in values)
    low, high = (0, white) if found == "full" else found
    assert low <= min(values) and max(values) <= high and max(values) - min(values) >= (high - low) / 2


def test_the_range_flag_reaches_training_its_metrics_and_later_scores(tmp_path, monkeypatch):
    use_small_detectors(monkeypatch)
    folder = write(
        tmp_path / "set", {f"{i}.png": encode(np.uint16(1000 + 4 * x)) for i, x in enumerate(PAIR)}
    )
    pixels, _ = both_ways(folder, tmp_path, "--range=1000,1510", value_range=[1000, 1510])
    assert np.array_equal(pixels[..., 0], np.minimum(2 * PAIR, 255))
    run = tmp_path / "run"
    flags = [*TINY, "--kimg=0.004", "--num-gen=4", "--range=1000,1510", f"--run-dir={run}"]
    assert "black to white is 1000 to 1510" in invoke("train", *flags, f"--data={folder}").stdout
    assert "--range was 1000,1510 and is now 0,9" in refusal("train", f"--resume={run}", "--range=0,9")
    invoke("calc_metrics", f"--network={run}", "--num-gen=4")
    during, after = (json.loads(line) for line in (run / "metric-fid50k_full.jsonl").open())
    assert during["results"] == after["results"] and during["reference_hash"] == after["reference_hash"]
    assert ImageFolderDataset(folder, 8).content_hash != after["reference_hash"]

    plain = write(tmp_path / "plain", numbered(2))
    assert "no effect" in refusal("train", *TINY, "--range=0,9", f"--data={plain}")
    assert "no effect" in refusal(
        "dataset_tool", "--range=0,9", f"--source={plain}", f"--dest={tmp_path / 'x'}"
    )
    assert "black and of white" in refusal("train", "--range=9,0")


# The primaries' XYZ under D50, as columns, from each space's published profile.
SRGB = np.array([[0.43607, 0.38515, 0.14307], [0.22249, 0.71687, 0.06061], [0.01392, 0.09708, 0.71410]])
DISPLAY_P3 = np.array(
    [[0.51512, 0.29198, 0.15710], [0.24120, 0.69225, 0.06657], [-0.00105, 0.04189, 0.78407]]
)
ADOBE_RGB = np.array([[0.60974, 0.20528, 0.14919], [0.31111, 0.62567, 0.06322], [0.01947, 0.06087, 0.74457]])
GAMMA = 563 / 256


def profile(primaries=None, gamma=GAMMA):
    """A minimal ICC profile; a grey one without `primaries`."""

    def xyz(values):
        return b"XYZ " + struct.pack(">4x3i", *(round(65536 * x) for x in values))

    curve, white = b"curv" + struct.pack(">4xIH2x", 1, round(256 * gamma)), xyz((0.9642, 1, 0.8249))
    tags = {b"wtpt": white, b"kTRC": curve}
    if primaries is not None:
        tags = {b"wtpt": white} | {name + b"TRC": curve for name in (b"r", b"g", b"b")}
        tags |= {
            name + b"XYZ": xyz(column) for name, column in zip((b"r", b"g", b"b"), primaries.T, strict=True)
        }
    table, body, start = b"", b"", 132 + 12 * len(tags)
    for name, data in tags.items():
        table, body = table + name + struct.pack(">2I", start + len(body), len(data)), body + data
    space = b"GRAY" if primaries is None else b"RGB "
    header = (
        struct.pack(">I4xI", start + len(body), 0x02100000) + b"mntr" + space + b"XYZ " + bytes(12) + b"acsp"
    )
    return (
        (header.ljust(68, b"\0") + white[8:]).ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + body
    )


def to_light(srgb):
    return np.where(srgb <= 10.31, srgb / 255 / 12.92, ((srgb / 255 + 0.055) / 1.055) ** 2.4)


def stored_in(primaries, srgb):
    return np.uint8(
        np.rint(255 * (to_light(srgb) @ (np.linalg.inv(primaries) @ SRGB).T).clip(0, 1) ** (1 / GAMMA))
    )


@pytest.mark.parametrize("primaries", [DISPLAY_P3, ADOBE_RGB])
def test_colour_profiles_are_converted_to_srgb(tmp_path, primaries):
    seen = 60 + noise(0, 4).repeat(4, 0).repeat(4, 1) // 2
    stored, tagged = stored_in(primaries, seen), {"icc_profile": profile(primaries)}
    contents = {
        "a.png": encode(stored, **tagged),
        "alpha.png": encode(np.dstack([stored, np.full((16, 16), 255, np.uint8)]), **tagged),
        "palette.png": encode(Image.fromarray(stored).quantize(), **tagged),
        "b.webp": encode(stored, "WEBP", lossless=True, **tagged),
        "c.tif": encode(stored, "TIFF", **tagged),
        "d.jpg": encode(stored, "JPEG", quality=100, subsampling=0, **tagged),
    }
    pixels, logs = both_ways(write(tmp_path / "set", contents), tmp_path)
    assert np.abs(stored - seen.astype(int)).max() > 15
    assert np.abs(pixels - seen).mean((1, 2, 3)).max() < 1
    assert all("6 from another colour space to sRGB" in log for log in logs)


def test_a_cameras_adobe_rgb_has_no_profile_but_two_tags(tmp_path):
    seen, exif = 60 + noise(0, 2).repeat(8, 0).repeat(8, 1) // 2, Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ColorSpace: 0xFFFF, ExifTags.IFD.Interop: {1: "R03"}}
    photo = encode(stored_in(ADOBE_RGB, seen), "JPEG", quality=100, subsampling=0, exif=exif)
    assert np.abs(both_ways(write(tmp_path / "set", {"_DSC1.JPG": photo}), tmp_path)[0] - seen).max() <= 3


def test_a_grey_profile_is_followed(tmp_path):
    linear = encode(np.uint8(RAMP), icc_profile=profile(gamma=1))
    pixels, _ = both_ways(write(tmp_path / "set", {"a.png": linear}), tmp_path)
    assert pixels.shape[3] == 1 and np.abs(to_light(pixels[0, ..., 0]) * 255 - RAMP).max() < 2


def test_srgb_and_useless_profiles_change_no_pixel(tmp_path):
    profiles = [ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), b"damaged", profile()]
    contents = {f"{index}.png": encode(noise(0), icc_profile=each) for index, each in enumerate(profiles)}
    pixels, logs = both_ways(write(tmp_path / "set", contents), tmp_path)
    assert (pixels == noise(0)).all() and "sRGB" not in "".join(logs)


def test_folders_that_link_to_one_another_give_each_file_once(tmp_path):
    root = write(tmp_path / "set", {f"{name}/photo.png": noise(ord(name)) for name in "abcdef"})
    for name in "abcdef":
        for other in set("abcdef") - {name}:
            (root / name / other).symlink_to(root / other)
    (root / "a/again.png").symlink_to(root / "f/photo.png")
    (root / "0-first").symlink_to(root / "c")
    dataset = ImageFolderDataset(root, use_labels=True)
    assert [dataset.file_name(index) for index in range(len(dataset))] == [
        f"{name}/photo.png" for name in "abcdef"
    ]
    assert all("links to what is there already" in log for log in both_ways(root, tmp_path)[1])
    assert len(ImageFolderDataset(root / "b")) == 6


def test_further_pages_and_classes_without_images_are_said_alike(tmp_path):
    pages = [Image.fromarray(noise(page)) for page in range(10)]
    contents = {f"{name}/{index}.png": noise(index) for name in ("a", "z") for index in range(3)}
    contents |= {"a/scan.tif": encode(pages[0], "TIFF", save_all=True, append_images=pages[1:])}
    root = write(tmp_path / "set", contents | {"broken/1.png": b"no image", "notes/1.txt": "text"})
    (root / "empty").mkdir()
    for log in both_ways(root, tmp_path, use_labels=True)[1]:
        assert "1 cut to the first of several pages" in log
        assert (
            "2 classes from sub-folders (a, z); no readable image, so no class, in broken, empty, notes"
            in log
        )
    direct, converted = (ImageFolderDataset(path, use_labels=True) for path in (root, tmp_path / "out.zip"))
    assert np.array_equal(direct.labels(range(7)), converted.labels(range(7)))


def test_an_unreadable_image_needs_no_label_in_either_tool(tmp_path):
    labels = {"labels": [[name, 1] for name in numbered(4)]}
    root = write(tmp_path / "set", numbered(4) | {"0.png": b"no image", "dataset.json": labels})
    assert all("2 classes" in log for log in both_ways(root, tmp_path, use_labels=True)[1])
