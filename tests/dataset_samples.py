"""Pictures, folders and zips for the tests of the data set, the loader and the dataset tool."""

import io
import json
import zipfile

import numpy as np
from PIL import Image


def noise(seed, height=8, width=None, channels=3):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width or height, channels), np.uint8)
    return pixels[..., 0] if channels == 1 else pixels


def smooth(seed, side=32):
    """Survives JPEG, and differs from each of its rotations and mirror images."""
    return np.asarray(Image.fromarray(noise(seed, 3)).resize((side, side), Image.Resampling.BILINEAR))


def encode(image, format="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


def write(path, contents):
    """A folder, or a zip if the name says so. Arrays become PNGs and dicts JSON."""
    files = {}
    for name, content in contents.items():
        if isinstance(content, dict):
            content = json.dumps(content)
        files[name] = content.encode() if isinstance(content, str) else content
        if isinstance(content, np.ndarray):
            files[name] = encode(content)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in files.items():
                archive.writestr(name, data)
    else:
        for name, data in files.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(data)
    return path


def numbered(count, **options):
    return {f"{number:03}.png": noise(number, **options) for number in range(count)}


def everything(dataset):
    """[N, H, W, C]"""
    return dataset.images(range(len(dataset))).transpose(0, 2, 3, 1)
