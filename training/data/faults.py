"""Unreadable images: a few are skipped by name, many stop the job."""

from pathlib import Path

from dnnlib import UserError
from training.data.files import printable

TOLERATED_SHARE = 0.1
TOLERATED_COUNT = 3

Faults = dict[str, str]  # Why each image, by name, cannot be read.


def explain(error: Exception) -> str:
    return printable(getattr(error, "strerror", None) or str(error) or type(error).__name__)


def refuse_if_many(faults: Faults, total: int, path: Path) -> None:
    if len(faults) <= min(max(TOLERATED_COUNT, TOLERATED_SHARE * total), total / 2):
        return
    examples = "; ".join(f"{printable(name)} ({why})" for name, why in list(faults.items())[:3])
    count = "none of the images" if len(faults) == total else f"{len(faults):,} of the {total:,} images"
    verb = "can" if len(faults) == total else "cannot"
    raise UserError(f"{count} in {path} {verb} be read; convert or remove files such as {examples}")


def skipped_lines(faults: Faults) -> list[str]:
    return [f"Skipped {printable(name)}: {why}" for name, why in faults.items()]
