"""Open a model from wherever the user has it: a file of any known kind, a run folder or an address."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from dnnlib import EasyDict, UserError, download
from dnnlib.addresses import is_url, without_secrets
from dnnlib.errors import gist
from torch_utils.persistence import DamagedFile
from training.models import from_run
from training.models.pickle_reader import load_pickle
from training.models.snapshots import NETWORKS, load_snapshot
from training.run import choice, run_files

NVIDIA_SOURCE_NETS = (
    "https://nvlabs-fi-cdn.nvidia.com/stylegan2-ada-pytorch/pretrained/transfer-learning-source-nets"
)
SHORT_NAMES = {
    "ffhq256": f"{NVIDIA_SOURCE_NETS}/ffhq-res256-mirror-paper256-noaug.pkl",
    "ffhq512": f"{NVIDIA_SOURCE_NETS}/ffhq-res512-mirror-stylegan2-noaug.pkl",
    "ffhq1024": f"{NVIDIA_SOURCE_NETS}/ffhq-res1024-mirror-stylegan2-noaug.pkl",
    "celebahq256": f"{NVIDIA_SOURCE_NETS}/celebahq-res256-mirror-paper256-kimg100000-ada-target0.5.pkl",
    "lsundog256": f"{NVIDIA_SOURCE_NETS}/lsundog-res256-paper256-kimg100000-noaug.pkl",
}

# How the files start that people mistake for a model.
OTHER_FILES = {
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to get the model",
    b"PK\x03\x04": "a zip archive; unpack it first",
    b"\x89HDF": "a Keras or HDF5 file, which Frugan cannot run",
    b"\x93NUMPY": "a NumPy array",
    b"\x1f\x8b": "a gzip archive; unpack it first",
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
}


class Wanted(NamedTuple):
    required: tuple[str, ...]
    optional: tuple[str, ...]


def load_networks(
    source: str | Path, names: Iterable[str] = NETWORKS, optional: Iterable[str] = ()
) -> EasyDict:
    """The named networks, on the CPU, frozen and in evaluation mode. No code in the file is run.

    Also the entries of `model_info`, `path`, and `choice`: for a run folder, which file was taken and why.
    Where another program's file cannot give one of `optional`, `lacking` has the reason under its name.
    """
    source, wanted = str(source), Wanted(tuple(names), tuple(optional))
    if source in SHORT_NAMES and not Path(source).is_file():
        source = SHORT_NAMES[source]
    path = download.local_path(source)
    if path.is_dir():
        return _of_run(path, wanted)
    try:
        return _read(path, wanted)
    except DamagedFile as error:
        # A server that announces no length can break off unnoticed.
        if is_url(source) and download.forget(path):
            raise UserError(f"{error}; this download of {without_secrets(source)} was deleted") from error
        raise


def open_model(source: str | Path, names: Iterable[str] = NETWORKS, optional: Iterable[str] = ()) -> EasyDict:
    """`load_networks` for a command, which says what it took from a run folder."""
    networks = load_networks(source, names, optional)
    if networks.choice:
        print(networks.choice)
    return networks


def _of_run(folder: Path, wanted: Wanted) -> EasyDict:
    faults: list[UserError] = []
    for path, reason in choice.candidates(folder):
        try:
            networks = _read(path, wanted)
        except UserError as error:
            if path.exists() and not isinstance(error, DamagedFile):  # A live run may just have replaced it.
                raise
            faults.append(error)
            continue
        moment = "" if networks.kimg is None else f", at {networks.kimg:g} kimg"
        lines = [*(f"Passed over: {fault}" for fault in faults), f"Using {path}, {reason}{moment}"]
        networks.choice = "\n".join(lines)
        return networks
    raise faults[0]


def _read(path: Path, wanted: Wanted) -> EasyDict:
    try:
        return EasyDict(_read_by_kind(path, wanted), path=path, choice=None)
    except OSError as error:
        hint = "" if path.suffix or len(path.parts) > 1 else f"; the short names are {', '.join(SHORT_NAMES)}"
        raise UserError(f"cannot open the model {path}: {error.strerror}{hint}") from error


def _read_safetensors(path: Path, names: tuple[str, ...]) -> EasyDict:
    try:
        if path.name.startswith(run_files.STATE_PREFIX):
            return from_run.load_state(path, names)
        networks = load_snapshot(path, names)
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        cause = f"{type(error).__name__}: {gist(error)}"
        raise UserError(f"{path} is a snapshot whose networks cannot be rebuilt ({cause})") from error
    if networks.training_set_hash is None:
        from_run.complete_format_1(networks, path)
    return networks


def _read_by_kind(path: Path, wanted: Wanted) -> EasyDict:
    with path.open("rb") as file:
        head = file.read(512)
    if head[8:10] == b'{"':  # safetensors: the header's length in eight bytes, then JSON.
        return _read_safetensors(path, wanted.required + wanted.optional)
    kind = next((kind for start, kind in OTHER_FILES.items() if head.startswith(start)), None)
    if head.startswith(b"\x80") or re.match(rb"PK\x03\x04.{26}[^/]*/(data\.pkl|version)", head, re.DOTALL):
        return load_pickle(path, *wanted)
    if path.suffix.lower() == ".onnx":
        kind = "an ONNX graph, which onnxruntime runs"
    if download.is_web_page(head):
        kind = "an HTML page, probably a download's error or login page"
    raise DamagedFile(
        f"{path} is not a model that Frugan opens: it is "
        f"{kind or ('of some other format' if head else 'empty')}"
    )
