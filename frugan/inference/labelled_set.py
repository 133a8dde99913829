"""A folder for each class and a manifest, as torchvision's `ImageFolder` and Hugging Face's read them."""

import json
import re
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

from dnnlib import UserError, outputs
from frugan.inference.labels import Label
from training.data.files import IMAGE_SUFFIXES

MANIFEST = "metadata.jsonl"
# What every file system keeps as it is, and no reader takes for a hidden or a special folder.
PLAIN_NAME = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)$)[^\W_]([\w -]{0,58}\w)?", re.IGNORECASE)


def folder_names(labels: Sequence[Label]) -> list[str]:
    names: dict[str, str] = {}
    for label in labels:
        name = label.text if PLAIN_NAME.fullmatch(label.text) else f"class-{label.name}"
        name = name if name.casefold() not in names else f"{name}-{label.class_index}"
        names[name.casefold()] = name
    return list(names.values())


def require_no_strays(outdir: Path, planned: Container[Path]) -> None:
    """Readers would take them for a part of the set."""
    found = (path for path in outdir.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES)
    if stray := next((path for path in found if path not in planned), None):
        raise UserError(f"{stray} would not belong to this set; name an empty --outdir")


def write_manifest(outdir: Path, pictures: Mapping[Path, tuple[Label, int]]) -> None:
    with outputs.replacing(outdir / MANIFEST, "manifest") as partial, partial.open("w", newline="\n") as file:
        for path, (label, seed) in pictures.items():
            row = {
                "file_name": path.relative_to(outdir).as_posix(),
                "label": label.text,
                "class_index": label.class_index,
                "seed": seed,
                "origin": str(outputs.Mark("manifest")),
            }
            print(json.dumps(row), file=file)
