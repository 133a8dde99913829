"""StyleGAN2's networks as a pickle in NVIDIA's layout.

There each module is a call to `torch_utils.persistence._reconstruct_persistent_obj`, with the source
that defines its class and with its attributes. The source here is our `stylegan2.py`.
"""

import hashlib
import inspect
import io
import pickle
from pathlib import Path
from typing import Any

from torch import nn

from dnnlib import EasyDict, outputs
from training.models import model_info
from training.models.formats.records import RECONSTRUCT
from training.models.snapshots import NETWORKS
from training.networks import stylegan2

DATASET_CLASS = "training.dataset.ImageFolderDataset"
DATASET_KEYS = ("resolution", "use_labels", "max_size", "xflip", "random_seed")  # NVIDIA's, less the path.
PERSISTENCE_VERSION = 6
PROTOCOL = 3  # The last one with no frames, so that a name can be exchanged for a longer one.

# The first line lets Python 3.7 skip the annotations. The last ones make networks that are built
# anew from these classes carry their source when they are pickled in turn.
SOURCE_TEMPLATE = """from __future__ import annotations
{source}

from torch_utils.persistence import persistent_class

for _name, _value in list(globals().items()):
    if isinstance(_value, type) and issubclass(_value, nn.Module):
        globals()[_name] = persistent_class(_value)
"""


def write_pickle(networks: EasyDict, path: Path) -> None:
    content = {name: networks.get(name) for name in (*NETWORKS, *model_info.ENTRIES)}
    dataset = networks.training_set_kwargs
    if dataset is not None:
        dataset = {"class_name": DATASET_CLASS} | {
            key: dataset[key] for key in DATASET_KEYS if key in dataset
        }
    buffer = io.BytesIO()
    _Pickler(buffer).dump(content | {"training_set_kwargs": dataset, "augment_pipe": None})
    # pickle only writes names that it can import, and NVIDIA's function does not exist here.
    ours, theirs = (
        f"c{module}\n{name}\n".encode() for module, name in [(__name__, _reconstruct.__name__), RECONSTRUCT]
    )
    data = buffer.getvalue().replace(ours, theirs, 1)
    # Unpicklers stop before this mark, so a model that is changed and pickled again does not inherit it.
    path.write_bytes(data + bytes(outputs.Mark("export", hashlib.sha256(data).hexdigest())))


def _reconstruct() -> None:
    """Holds the place of NVIDIA's function in the pickle."""


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, PROTOCOL)
        self.source = SOURCE_TEMPLATE.format(source=inspect.getsource(stylegan2))

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, nn.Module):
            return NotImplemented
        arguments = dict(getattr(obj, "init_kwargs", {}))
        if isinstance(obj, stylegan2.Generator):
            # Programs that rebuild it with stylegan3's classes would get other defaults for these.
            arguments["synthesis_kwargs"].setdefault("conv_clamp", None)
            arguments["synthesis_kwargs"].setdefault("num_fp16_res", 0)
        plain = (
            {"channels_last": False} if isinstance(obj, stylegan2.Block) else {}
        )  # Scripts `view` the maps.
        record = {
            "type": "class",
            "version": PERSISTENCE_VERSION,
            "module_src": self.source,
            "class_name": type(obj).__name__,
            "state": vars(obj) | plain | {"_init_args": (), "_init_kwargs": arguments},
        }
        return _reconstruct, (record,)
