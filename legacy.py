"""`load_network_pkl`, under the name that scripts written for NVIDIA's code import."""

import io
import shutil
import tempfile
from pathlib import Path
from typing import BinaryIO

from dnnlib import EasyDict
from training.models.opening import load_networks


def load_network_pkl(f: BinaryIO | str | Path) -> EasyDict:
    """`G`, `D` and `G_ema` of a StyleGAN2 pickle or a Frugan snapshot. No code in the file is run.

    `f` is a binary file, or anything that `--network` takes. `augment_pipe` is always None.
    """
    if isinstance(f, io.BufferedReader) and isinstance(f.name, str):
        f = Path(f.name).absolute()
    if isinstance(f, str | Path):
        return EasyDict(load_networks(f), augment_pipe=None)
    with tempfile.NamedTemporaryFile() as copy:  # safetensors reads its metadata from a path only.
        shutil.copyfileobj(f, copy)
        copy.flush()
        return EasyDict(load_network_pkl(copy.name), path=None)
