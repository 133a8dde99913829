"""Each feature as the command that users call, for any amount of work, and the inputs that it needs."""

import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]

# Sizes that nothing was tuned for: odd photos, and widths and batches that are no powers of two.
PHOTO_SIZE = (431, 287)
TRAIN = "train --mirror=1 --aug=dani --reject=qaddrs --metrics=none --compile=off --batch=6 --tick=100"
STYLEGAN2 = "--resolution=32 --cbase=768 --cmax=40"
PROJECTED = "--resolution=64 --cbase=3072 --cmax=48 --features=resnet18.a1_in1k --features-res=96"


@dataclass(frozen=True)
class Workshop:
    """Makes each input once, when a command first names it."""

    folder: Path
    device: str
    run: Callable[[list[str]], object]

    def command(self, line: str) -> list[str]:
        script, *arguments = shlex.split(line)
        return [sys.executable, str(ROOT / f"{script}.py"), *arguments]

    def photos(self, count: int) -> str:
        folder, dice = self.folder / f"photos{count}", np.random.default_rng(0)
        if not folder.exists():
            folder.mkdir()
            for index in range(count):
                coarse = Image.fromarray(dice.integers(256, size=(24, 36, 3), dtype=np.uint8))
                coarse.resize(PHOTO_SIZE, Image.Resampling.BICUBIC).save(folder / f"{index}.jpg", quality=90)
        return folder.name

    def train(self, flags: str, images: int, name: str, photos: int = 50) -> str:
        place = f"--data={self.photos(photos)} --run-dir={name} --device={self.device}"
        return f"{TRAIN} {place} {flags} --kimg={images / 1000}"

    def model(self, flags: str = STYLEGAN2, name: str = "model") -> str:
        if not (self.folder / name).exists():
            self.run(self.command(self.train(flags, 6, name)))
        return name

    def using_model(self, script: str, name: str) -> str:
        return f"{script} --network={self.model()} --device={self.device} --outdir={name}"


@dataclass(frozen=True)
class Feature:
    unit: str
    small: int  # The large amount is ten times this.
    line: Callable[[Workshop, int, str], str]  # From the amount, and a free name for the output.


def _training(flags: str) -> Feature:
    return Feature("images shown", 36, lambda shop, n, out: shop.train(flags, n, out))


def _resume(shop: Workshop, millions: int, name: str) -> str:
    """One more iteration of a run with about so many million parameters."""
    width = {2: 100, 20: 400}[millions]
    shop.model(f"--resolution=16 --cbase={16 * width} --cmax={width}", name)
    return f"train --resume={name} --kimg=0.012"


FEATURES = {
    "dry-run": Feature("photos", 100, lambda shop, n, out: shop.train("--dry-run", 6, out, photos=n)),
    "loading": Feature("photos", 100, lambda shop, n, out: shop.train(STYLEGAN2, 6, out, photos=n)),
    "stylegan2": _training(STYLEGAN2),
    "low_shot": _training(f"--cfg=low_shot {STYLEGAN2}"),
    "insgen": _training(f"--cfg=insgen {STYLEGAN2}"),
    "fastgan": _training(f"--cfg=fastgan {PROJECTED}"),
    "fastgan_lite": _training(f"--cfg=fastgan_lite {PROJECTED}"),
    "resume": Feature("million parameters", 2, _resume),
    "generate": Feature(
        "seeds", 150, lambda shop, n, out: f"{shop.using_model('generate', out)} --seeds=1-{n}"
    ),
    "video": Feature(
        "frames",
        150,
        lambda shop, n, out: f"{shop.using_model('generate', out)} --seeds=1-3 --video --frames={n // 3}",
    ),
    "metrics": Feature(
        "samples",
        15,
        lambda shop, n, out: (
            f"{shop.using_model('calc_metrics', out)} --metrics=fd_dinov2,memorization --dinov2=small "
            f"--num-gen={n}"
        ),
    ),
    "dataset_tool": Feature(
        "photos",
        100,
        lambda shop, n, out: (
            f"dataset_tool --source={shop.photos(n)} --dest={out}.zip --transform=center-crop "
            "--width=128 --height=128"
        ),
    ),
}
