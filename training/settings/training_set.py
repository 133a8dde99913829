"""A run's record of its training images: where they lay and what they were. It stays in the run folder."""

import json
import os
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from dnnlib import UserError
from dnnlib.flags import Kwargs
from training.data.files import some_of
from training.dataset import ImageFolderDataset

FILE = "training_set.json"


class Changed(UserError):
    """Says how a set differs from the one that a run trained on."""


def record(dataset: ImageFolderDataset, run_dir: Path) -> str:
    relative = os.path.relpath(dataset.path.resolve(), run_dir.resolve())
    return json.dumps({"relative_path": relative, "files": dataset.checksums()}, indent=0) + "\n"


def locate(run_dir: Path, path: str) -> str:
    """`path`, or where the images are now if they moved together with the run."""
    if not Path(path).exists() and (relative := _read(run_dir).get("relative_path")):
        moved = (run_dir.resolve() / relative).resolve()
        return str(moved) if moved.exists() else path
    return path


def reopen(
    kwargs: Kwargs, content_hash: str, run_dir: Path | None, whole: bool = False
) -> tuple[ImageFolderDataset, Kwargs]:
    """The set that has this hash, and the arguments that open it. With `whole`, not only a subset counts."""
    before = _read(run_dir).get("files") if run_dir else None
    dataset = ImageFolderDataset(**kwargs)
    if dataset.content_hash != content_hash and before is None and dataset.left_out_any:
        kwargs = kwargs | {"unfiltered": True}  # As the first release read it.
        dataset = ImageFolderDataset(**kwargs)
    differences = _differences(before, dataset.checksums()) if before else []
    if dataset.content_hash != content_hash or (whole and differences):
        unknown = "the labels or the order of the images" if before else "the images or their labels"
        raise Changed(f"in {dataset.path}, {'; '.join(differences) or f'{unknown} changed'}")
    return dataset, kwargs


def _differences(before: dict[str, int], now: dict[str, int]) -> list[str]:
    """A file that only has another name is no difference."""
    lost, gained = Counter(before.values()), Counter(now.values())
    lost, gained = lost - gained, gained - lost
    groups = {
        "added": [name for name in now if name not in before and now[name] in gained],
        "missing": [name for name in before if name not in now and before[name] in lost],
        "changed": [name for name in now if before.get(name, now[name]) != now[name]] if gained else [],
    }
    return [f"{how}: {some_of(names)}" for how, names in groups.items() if names]


def _read(run_dir: Path) -> dict[str, Any]:
    """Empty if the record is absent or damaged. The hash still guards the run."""
    with suppress(OSError, ValueError, TypeError, LookupError):
        found = json.loads((run_dir / FILE).read_bytes())
        files = {name: int(checksum) for name, checksum in dict(found["files"]).items()}
        return {"relative_path": str(found["relative_path"]), "files": files}
    return {}
