"""Open a model from wherever the user has it: a snapshot, an NVIDIA pickle, a run folder or an address."""

import json
from collections.abc import Iterable
from pathlib import Path

from dnnlib import EasyDict, UserError, download
from torch_utils.persistence import DamagedFile
from training.nvidia_pickle import load_pickle
from training.snapshots import NETWORKS, load_snapshot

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
    b"PK\x03\x04": "a zip archive or a torch.save checkpoint",
    b"\x80\x02\x8a\x0a": "a torch.save checkpoint",
    b"\x1f\x8b": "a gzip archive; unpack it first",
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
}


def load_networks(source: str | Path, names: Iterable[str] = NETWORKS) -> EasyDict:
    """The named networks, on the CPU, frozen and in evaluation mode. No code in the file is run.

    Also `class_names` (a list, perhaps empty), `training_set_kwargs` (a dict or None) and `path`.
    """
    source = str(source)
    if source in SHORT_NAMES and not Path(source).is_file():
        source = SHORT_NAMES[source]
    path = download.local_path(source)
    if path.is_dir():
        path = snapshot_of_run(path)
    try:
        networks = _read(path, tuple(names))
    except DamagedFile as error:
        if not download.is_url(source):
            raise
        path.unlink()  # A server that announces no length can break off unnoticed.
        raise UserError(f"{error}; this download of {source} was deleted") from error
    networks.update(
        class_names=list(networks.get("class_names") or []),
        training_set_kwargs=networks.get("training_set_kwargs"),
        path=path,
    )
    return networks


def snapshot_of_run(folder: Path) -> Path:
    """The best snapshot of a run that was scored, and otherwise its newest. Prints the choice."""
    snapshots = sorted(p for p in folder.glob("network-snapshot-*") if p.suffix in (".safetensors", ".pkl"))
    if not snapshots:
        runs = sorted(path.parent for path in folder.glob("*/network-snapshot-*"))
        hint = f"; name one run, such as {runs[-1]}" if runs else ""
        raise UserError(f"{folder} holds no network-snapshot-* file{hint}")
    chosen, reason = snapshots[-1], "the newest snapshot"
    record = folder / "best.json"
    if record.exists():
        try:
            best = json.loads(record.read_bytes())
            best_path, score = folder / best["snapshot"], f"{best['metric']} {best['value']:.4g}"
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{record} is damaged ({error}); name a snapshot file instead") from error
        if best_path in snapshots:
            chosen, reason = best_path, f"the best snapshot ({score})"
        else:
            reason += f", since the best, {best_path.name}, is gone"
    print(f"Using {chosen}, {reason}")
    return chosen


def _read(path: Path, names: tuple[str, ...]) -> EasyDict:
    try:
        with path.open("rb") as file:
            head = file.read(512)
    except OSError as error:
        hint = "" if path.suffix or len(path.parts) > 1 else f"; the short names are {', '.join(SHORT_NAMES)}"
        raise UserError(f"cannot open the model {path}: {error.strerror}{hint}") from error
    if head[8:10] == b'{"':  # safetensors: the header's length in eight bytes, then JSON.
        try:
            return load_snapshot(path, names)
        except (LookupError, RuntimeError, TypeError, ValueError) as error:
            cause = " ".join(repr(error).split())[:160]
            raise UserError(f"{path} is a snapshot whose networks cannot be rebuilt ({cause})") from error
    kind = next((kind for start, kind in OTHER_FILES.items() if head.startswith(start)), None)
    if kind is None and head.startswith(b"\x80"):
        return load_pickle(path, names)
    if download.is_web_page(head):
        kind = "an HTML page, probably a download's error or login page"
    raise DamagedFile(
        f"{path} is not a Frugan snapshot or a StyleGAN2 pickle: it is "
        f"{kind or ('of some other format' if head else 'empty')}"
    )
