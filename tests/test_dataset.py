import os
import pickle
import re
import struct
import subprocess
import sys
import tracemalloc
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import ExifTags, Image

from dnnlib import UserError
from tests.dataset_samples import encode, everything, noise, numbered, smooth, write
from tests.helpers import ROOT, shared
from training.data import files, survey
from training.data.parallel import parallel_map
from training.dataset import ImageFolderDataset

either_container = pytest.mark.parametrize("container", ["set", "set.zip"])

# How a camera stores an upright picture under each EXIF orientation, from the standard's table.
STORED_AS = {
    1: lambda x: x,
    2: lambda x: x[:, ::-1],
    3: lambda x: x[::-1, ::-1],
    4: lambda x: x[::-1],
    5: lambda x: x.swapaxes(0, 1),
    6: lambda x: x.swapaxes(0, 1)[::-1],
    7: lambda x: x.swapaxes(0, 1)[::-1, ::-1],
    8: lambda x: x.swapaxes(0, 1)[:, ::-1],
}


def oriented(pixels, orientation, format, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return encode(STORED_AS[orientation](pixels), format, exif=exif, **options)


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def raw_png(width, height, depth, colour_type, rows):
    header = struct.pack(">2I5B", width, height, depth, colour_type, 0, 0, 0)
    chunks = [(b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks)


def oddities():
    """Name: (the file, the pixels that it should give, the largest mean error in grey levels)."""
    rgb = smooth(0)
    grey = rgb[..., 0]
    as_rgb = np.dstack([grey] * 3)
    alpha = smooth(1)[..., :1]
    on_white = alpha / 255 * rgb + (255 - alpha)
    colours = noise(2, 1, 16)[0]
    palette = Image.fromarray(grey // 16)
    palette.putpalette(colours.tobytes())
    from_palette = colours[grey // 16]
    keyed = np.where((grey // 16 == grey[0, 0] // 16)[..., None], 255, from_palette)
    cmyk = Image.frombytes("CMYK", (32, 32), np.dstack([255 - rgb, 0 * grey]).tobytes())
    deep = grey.astype(np.uint16) * 257
    deep_rows = b"".join(b"\0" + (row.astype(np.uint16) * 257).astype(">u2").tobytes() for row in rgb)
    wide = np.pad(rgb, [(0, 0), (9, 9), (0, 0)])
    tall = np.pad(rgb, [(4, 4), (0, 0), (0, 0)], mode="edge")
    jpeg = {"quality": 95, "subsampling": 0}
    return {
        "a/b/c/nested.png": (encode(rgb), rgb, 0),
        "UPPER.JPG": (encode(rgb, "JPEG", **jpeg), rgb, 2),
        "progressive.Jpeg": (encode(rgb, "JPEG", progressive=True, **jpeg), rgb, 2),
        "misnamed.jpg": (encode(rgb), rgb, 0),
        "web.WebP": (encode(rgb, "WEBP", lossless=True), rgb, 0),
        "scan.TIF": (encode(rgb, "TIFF", compression="tiff_lzw"), rgb, 0),
        "paint.Bmp": (encode(rgb, "BMP"), rgb, 0),
        "palette.GIF": (encode(palette, "GIF"), from_palette, 0),
        "moving.gif": (
            encode(palette, "GIF", save_all=True, append_images=[palette.rotate(90)]),
            from_palette,
            0,
        ),
        "keyed.png": (encode(palette, transparency=int(grey[0, 0] // 16)), keyed, 0),
        "grey.png": (encode(grey), as_rgb, 0),
        "bilevel.png": (encode(grey > 128), (as_rgb > 128) * 255, 0),
        "alpha.png": (encode(np.dstack([rgb, alpha])), on_white, 0.5),
        "grey alpha.png": (encode(np.dstack([grey, alpha])), np.dstack([on_white[..., 0]] * 3), 0.5),
        "cmyk.jpg": (encode(cmyk, "JPEG", quality=95), rgb, 2),
        "cmyk.tiff": (encode(cmyk, "TIFF"), rgb, 0),
        "deep.png": (encode(deep), as_rgb, 0),
        "deep big-endian.tif": (encode(deep.astype(">u2"), "TIFF"), as_rgb, 0),
        "deep.pgm": (b"P5 32 32 65535\n" + deep.astype(">u2").tobytes(), as_rgb, 0),
        "deep colour.png": (raw_png(32, 32, 16, 2, deep_rows), rgb, 0),
        "float.tif": (encode(grey.astype(np.float32) / 255, "TIFF"), as_rgb, 0),
        "wide.png": (encode(wide), rgb, 0),
        "portrait.jpg": (oriented(tall, 6, "JPEG", **jpeg), rgb, 2),
        "large.png": (encode(rgb.repeat(3, 0).repeat(3, 1)), rgb, 1),
        "small.png": (encode(smooth(0, 20)), rgb, 2),
        "猫/café ü.png": (encode(rgb), rgb, 0),
    }


JUNK = {
    "__MACOSX/a/._nested.png": b"\0\5\x16\7",
    "._UPPER.JPG": b"\0\5\x16\7",
    ".DS_Store": b"\0",
    "Thumbs.db": b"\0",
    ".ipynb_checkpoints/copy.png": noise(0),
    "notes.txt": "shot list",
}


@either_container
def test_a_messy_set_equals_its_clean_twin(tmp_path, container):
    cases = dict(sorted(oddities().items()))
    dataset = ImageFolderDataset(write(tmp_path / container, {n: c[0] for n, c in cases.items()} | JUNK))
    assert (dataset.name, dataset.resolution, dataset.num_channels) == ("set", 32, 3)
    assert dataset.native_resolution is None
    for (name, (_, twin, tolerance)), image in zip(cases.items(), everything(dataset), strict=True):
        assert np.abs(image.astype(float) - twin).mean() <= tolerance, name
    found, converted, scale, ignored, using = dataset.describe()
    assert "black to white is 0 to 65,535" in scale
    assert found.startswith("Found 26 images")
    for count in "2 cropped", "1 shrunk", "1 enlarged", "5 scaled", "2 from CMYK", "1 turned", "7 from grey":
        assert count in converted
    assert ignored.endswith(": notes.txt")
    assert using == "Using 26 of them at 32x32 RGB"


@pytest.mark.parametrize(("format", "options"), [("PNG", {}), ("TIFF", {}), ("WEBP", {"lossless": True})])
def test_every_exif_orientation_is_applied_once(tmp_path, format, options):
    upright = noise(0, 8, 12)
    contents = {f"{k}.{format}": oriented(upright, k, format, **options) for k in STORED_AS}
    assert (everything(ImageFolderDataset(write(tmp_path, contents))) == upright[:, 2:10]).all()


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_damaged_exif_does_not_cost_the_photo(tmp_path):
    photo = smooth(0)
    contents = {
        f"{n}.{format}": encode(photo, format, exif=exif)
        for n, exif in enumerate([b"Exif\0\0not a header", b"Exif\0\0II*\0\xff\xff\0\0", b"Exif\0\0II"])
        for format in ("JPEG", "PNG", "WEBP")
    }
    assert len(ImageFolderDataset(write(tmp_path, contents))) == 9


def test_one_grey_file_among_colour_is_converted_wherever_it_stands(tmp_path):
    grey = noise(9, channels=1)
    dataset = ImageFolderDataset(write(tmp_path, numbered(3) | {"000.png": grey}))
    assert dataset.num_channels == 3
    assert (everything(dataset)[0] == grey[..., None]).all()


def test_channels_follow_the_data_unless_forced(tmp_path):
    grey, colour = write(tmp_path / "grey", numbered(2, channels=1)), write(tmp_path / "colour", numbered(1))
    assert ImageFolderDataset(grey).images([0]).shape == (1, 1, 8, 8)
    assert (ImageFolderDataset(grey, num_channels=3).images([1]) == noise(1, channels=1)).all()
    luma = noise(0) @ [0.299, 0.587, 0.114]
    assert np.abs(ImageFolderDataset(colour, num_channels=1).images([0]) - luma).max() <= 0.51


@pytest.mark.parametrize(
    ("sizes", "resolution", "native"),
    [
        ([(16, 16)] * 2, 16, 16),
        ([(24, 24)] * 2, 16, 24),
        ([(5, 5), (40, 70), (33, 90)], 32, None),
        ([(17, 17), (20, 20), (300, 300)], 16, None),
        ([(2, 3)], 4, "2x3"),
        ([(2100, 2048)], 1024, "2100x2048"),
        ([(2048, 2048)], 2048, 2048),
    ],
)
def test_default_resolution(tmp_path, sizes, resolution, native):
    contents = {f"{n}.png": encode(Image.new("1", size)) for n, size in enumerate(sizes)}
    dataset = ImageFolderDataset(write(tmp_path, contents))
    assert (dataset.resolution, dataset.native_resolution) == (resolution, native)


@pytest.mark.parametrize("seed", [0, 7])
def test_subset_is_a_sorted_numpy_shuffle_and_mirroring_follows_it(tmp_path, seed):
    order = np.arange(20)
    np.random.RandomState(seed).shuffle(order)
    expected = np.stack([noise(number) for number in sorted(order[:5])])
    dataset = ImageFolderDataset(write(tmp_path, numbered(20)), max_size=5, xflip=True, random_seed=seed)
    assert np.array_equal(everything(dataset), np.concatenate([expected, expected[:, :, ::-1]]))
    with pytest.raises(IndexError):
        dataset.images([10])


def test_the_hash_follows_the_contents_and_not_the_path(tmp_path):
    contents = numbered(6) | {"dataset.json": {"labels": [[f"{n:03}.png", n % 2] for n in range(6)]}}
    folder = write(tmp_path / "a", contents)

    def digest(path=folder, **options):
        return ImageFolderDataset(path, **options).content_hash

    assert digest() == digest(verify=False) == digest(write(tmp_path / "b.zip", contents))
    assert digest() == digest(random_seed=5) == digest(max_size=6)
    changes = [{}, {"xflip": True}, {"resolution": 4}, {"num_channels": 1}, {"use_labels": True}]
    digests = [digest(**change) for change in changes] + [digest(max_size=3, random_seed=s) for s in (0, 1)]
    write(folder, {"dataset.json": {"labels": [[f"{n:03}.png", n // 3] for n in range(6)]}})
    digests.append(digest(use_labels=True))
    write(folder, {"004.png": noise(99)})  # A set rebuilt at the same path.
    digests.append(digest())
    assert len(set(digests)) == len(digests)


@either_container
def test_a_pickled_set_serves_the_same_from_another_directory(tmp_path, container, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / container, numbered(3))
    dataset = ImageFolderDataset(container, xflip=True)
    monkeypatch.chdir(ROOT)
    assert np.array_equal(everything(pickle.loads(pickle.dumps(dataset))), everything(dataset))


def test_links_are_followed_but_not_in_circles(tmp_path):
    folder = write(tmp_path / "set", numbered(2))
    (folder / "more").symlink_to(write(tmp_path / "elsewhere", numbered(3)))
    (folder / "self").symlink_to(folder)
    (folder / "up").symlink_to(tmp_path)
    assert len(ImageFolderDataset(folder)) == 5


def test_the_data_set_does_not_import_torch():
    code = "import sys, training.dataset, training.data.convert; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_real_photos_are_read_pixel_for_pixel():
    path = shared("data/100-shot-obama.zip")
    dataset = ImageFolderDataset(path)
    assert (len(dataset), dataset.resolution) == (100, 256)
    with zipfile.ZipFile(path) as archive:
        last = np.asarray(Image.open(archive.open(max(archive.namelist()))))
    assert np.array_equal(dataset.image(99).transpose(1, 2, 0), last)


@either_container
def test_corrupt_images_are_skipped_and_named_before_any_is_served(tmp_path, container):
    bad = {"cut.jpg": encode(noise(0, 64), "JPEG")[:-900], "empty.png": b"", "page\n.jpg": "<html>404</html>"}
    dataset = ImageFolderDataset(write(tmp_path / container, numbered(4) | bad))
    assert np.array_equal(everything(dataset), list(numbered(4).values()))
    skipped = [line for line in dataset.describe() if line.startswith("Skipped")]
    assert [line.split()[1] for line in skipped] == ["cut.jpg:", "empty.png:", "page\\n.jpg:"]
    assert "truncated" in skipped[0]


def test_pipes_broken_links_and_undecodable_names(tmp_path):
    write(tmp_path, numbered(3) | {os.fsdecode(b"caf\xe9.png"): noise(0)})
    os.mkfifo(tmp_path / "pipe.png")
    (tmp_path / os.fsdecode(b"gone\xff.png")).symlink_to("nowhere")
    for verify in False, True:
        dataset = ImageFolderDataset(tmp_path, verify=verify)
        assert len(dataset) == 4
        assert b"Skipped gone\\udcff.png: No such file" in "\n".join(dataset.describe()).encode()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF"])
def test_whatever_passes_the_check_can_be_served(tmp_path, format):
    random = np.random.default_rng(0)
    good = encode(noise(0, 24), format)
    contents = {f"good{n}.{format}": good for n in range(3)}
    skipped = 0
    for round in range(8):
        for n in range(3):
            data = bytearray(good[: random.integers(len(good))] if n == 0 else good)
            for position in random.integers(len(data) // (1, 1, 8)[n] + 1, size=3):
                data[position : position + 1] = random.bytes(1)
            contents[f"bad{n}.{format}"] = bytes(data)
        dataset = ImageFolderDataset(write(tmp_path / f"{round}.zip", contents), resolution=8)
        assert len(everything(dataset)) >= 3
        skipped += 6 - len(dataset)
    assert skipped > 0


@pytest.mark.parametrize(
    ("good", "bad", "refused"), [(45, 5, False), (44, 6, True), (3, 3, False), (1, 2, True)]
)
def test_many_corrupt_images_refuse_the_set(tmp_path, good, bad, refused):
    write(tmp_path, numbered(good) | {f"bad{n}.heic": b"?" for n in range(bad)})
    if refused:
        with pytest.raises(UserError, match=rf"{bad} of the {good + bad} images .* bad0\.heic"):
            ImageFolderDataset(tmp_path)
    else:
        assert len(ImageFolderDataset(tmp_path)) == good


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("side", [12_000, 100_000])
def test_an_image_past_the_pixel_limit_is_refused_from_its_header(tmp_path, side):
    write(tmp_path, {"huge.png": raw_png(side, side, 8, 2, b"")})
    with pytest.raises(UserError, match=r"huge\.png .*past the limit of 128 megapixels"):
        ImageFolderDataset(tmp_path)


@pytest.mark.parametrize(("claimed", "reason"), [(2 << 30, "past the limit of 512 MiB"), (100, "CRC")])
def test_a_zip_bomb_is_refused_in_bounded_memory(tmp_path, claimed, reason):
    path = write(tmp_path / "bomb.zip", {"bomb.png": bytes(16 << 20)})
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 24, claimed)
    path.write_bytes(data)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=reason):
            ImageFolderDataset(path)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_bad_input_gets_one_clear_line(tmp_path):
    good = write(tmp_path / "good", numbered(3))
    whole = write(tmp_path / "whole.zip", numbered(3)).read_bytes()
    write(tmp_path, {"cut.zip": whole[:-30], "text/a.txt": "", "dead/a.png": "?"})
    write(tmp_path / "nan", {"a.tif": encode(np.float32([[0, np.nan]]), "TIFF")})
    (tmp_path / "empty").mkdir()
    for path, options, message in [
        ("", {}, "path is empty"),
        (tmp_path / "absent", {}, "absent does not exist"),
        (tmp_path / "empty", {}, "holds no images"),
        (tmp_path / "text", {}, "only other files such as a.txt"),
        (tmp_path / "cut.zip", {}, "cut short"),
        (good / "000.png", {}, "neither a folder nor a zip"),
        (tmp_path / "dead", {}, "none of the images"),
        (tmp_path / "nan", {}, "values are not finite"),
        (good, {"max_size": 4}, "--subset=4 must be from 1 to 3"),
        (good, {"resolution": 24}, "--resolution=24 does not work"),
        (good, {"use_labels": True}, "has no labels"),
    ]:
        with pytest.raises(UserError, match=re.escape(message)) as caught:
            ImageFolderDataset(path, **options)
        assert "\n" not in str(caught.value)


@pytest.fixture
def reads(monkeypatch):
    """The names opened, with every set counting as large."""
    monkeypatch.setattr(survey, "CACHED_FROM_IMAGES", 1)
    names = []
    for container in files.Folder, files.Zip:

        def spy(self, name, original=container.open):
            names.append(name)
            return original(self, name)

        monkeypatch.setattr(container, "open", spy)
    return names


@either_container
def test_ranks_share_one_check_until_the_set_changes(tmp_path, container, reads):
    path = write(tmp_path / container, numbered(30))
    with ThreadPoolExecutor(3) as ranks:
        digests = set(ranks.map(lambda _: ImageFolderDataset(path).content_hash, range(3)))
    assert (len(reads), len(digests)) == (30, 1)
    write(path, numbered(30) | {"007.png": b"damaged since"})
    for _ in range(2):
        assert "Skipped 007.png" in "\n".join(ImageFolderDataset(path).describe())


def test_a_cache_that_cannot_be_written_stops_nothing(tmp_path, reads, monkeypatch):
    path = write(tmp_path / "set", numbered(3))
    monkeypatch.setenv("FRUGAN_CACHE_DIR", str(path / "000.png"))
    assert len(ImageFolderDataset(path)) == 3


def test_a_dry_run_reads_a_sample_of_headers(tmp_path, reads, monkeypatch):
    monkeypatch.setattr(survey, "GLANCE_IMAGES", 4)
    dataset = ImageFolderDataset(write(tmp_path / "set.zip", numbered(40)), verify=False)
    assert (len(dataset), dataset.resolution, len(dataset.content_hash)) == (40, 8, 32)
    assert len(reads) == 4


def test_the_parallel_map_keeps_order_and_reads_little_ahead():
    items = iter(range(1000))
    results = parallel_map(lambda x: -x, items, threads=3)
    assert next(results) == 0
    assert items.__length_hint__() > 900
    assert list(results) == [-x for x in range(1, 1000)]
