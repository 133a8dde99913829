"""The names of a run's snapshots, samples and states. No torch here."""

import re
from pathlib import Path

from dnnlib.outputs import SNAPSHOT_PREFIX, STAMP, STATE_PREFIX, SUFFIX

BEST_FILE, STATUS_FILE = "best.json", "status.json"


def stamp(images: int, exact: bool) -> str:
    """The kimg, and if `exact` the remaining images after it."""
    kimg, rest = divmod(images, 1000)
    return f"{kimg:06}_{rest:03}" if exact else f"{kimg:06}"


def snapshot_name(stamp: str) -> str:
    return f"{SNAPSHOT_PREFIX}{stamp}{SUFFIX}"


def samples_name(snapshot: str) -> str:
    return f"fakes{snapshot.removeprefix(SNAPSHOT_PREFIX).removesuffix(SUFFIX)}.png"


def state_name(images: int) -> str:
    return f"{STATE_PREFIX}{images:012}{SUFFIX}"


def snapshots(folder: Path, suffixes: str = SUFFIX) -> list[Path]:
    """Oldest first. A copy that the user has given a longer name is none of the run's."""
    return _matching(folder, rf"{SNAPSHOT_PREFIX}{STAMP}({suffixes})")


def states(folder: Path) -> list[Path]:
    return _matching(folder, rf"{STATE_PREFIX}\d+{SUFFIX}")


def kimg_of(name: str) -> float | None:
    """From the name of a snapshot, of its samples or of a state."""
    if not (match := re.search(r"(\d{6,})(?:_(\d{3}))?\.\w+$", name)):
        return None
    images = int(match[1]) if STATE_PREFIX in name else 1000 * int(match[1]) + int(match[2] or 0)
    return images / 1000


def _matching(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.glob("*") if re.fullmatch(pattern, path.name))
