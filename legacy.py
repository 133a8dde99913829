"""`load_network_pkl`, under the name that scripts written for NVIDIA's code import."""

import io
import tempfile
from pathlib import Path
from typing import BinaryIO

from dnnlib import EasyDict
from training.models.opening import load_networks
from training.networks.stylegan2 import use_plain_layout


def load_network_pkl(f: BinaryIO | str | Path) -> EasyDict:
    """`G`, `D` and `G_ema` of any model file that Frugan opens. No code in the file is run.

    `f` is a binary file, or anything that `--network` takes. `augment_pipe` is always None.
    `G` and `D` are absent if the file has none that Frugan can build.
    """
    if isinstance(f, io.BufferedReader) and isinstance(f.name, str):
        f = Path(f.name).absolute()
    if isinstance(f, str | Path):
        networks = load_networks(f, ["G_ema"], optional=["G", "D"])
        for name in networks.keys() & {"G", "D", "G_ema"}:
            use_plain_layout(networks[name])
        return EasyDict(networks, augment_pipe=None)
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, "model")).write_bytes(f.read())
        return EasyDict(load_network_pkl(copy), path=None)
