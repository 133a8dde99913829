"""Labels from `dataset.json`, or else from sub-folders."""

import json
import re
import unicodedata
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np

from dnnlib import UserError
from training.data.faults import explain
from training.data.files import Files, printable, some_of

LABEL_FILE = "dataset.json"
MAX_CLASSES = 100_000
# The dataset tool and the FFHQ download put a thousand images in each folder. Those are not classes.
SHARDED_NAME = re.compile(r"\d{5}/(img\d{8}|\d{5})\.png")


@dataclass(frozen=True)
class Labels:
    values: np.ndarray  # int64 [N] class numbers, or float64 [N, dim] vectors.
    class_names: list[str]  # Empty if the classes have only numbers.
    origin: str
    empty_folders: tuple[str, ...] = ()  # They would be classes, if they held a readable image.

    @property
    def dim(self) -> int:
        if self.values.ndim == 2:
            return self.values.shape[1]
        return len(self.class_names) or int(self.values.max()) + 1

    def __str__(self) -> str:
        if self.values.ndim == 2:
            return f"vectors of {self.dim} from {self.origin}"
        shown = [*self.class_names[:10], *["..."] * (len(self.class_names) > 10)]
        names = f" ({', '.join(shown)})" if shown else ""
        empty = f"; no readable image, so no class, in {some_of(list(self.empty_folders))}"
        classes = f"{self.dim} class{'es' * (self.dim != 1)} from {self.origin}{names}"
        return classes + empty if self.empty_folders else classes


class NoLabels(UserError):
    """The set has no labels, as opposed to faulty ones."""


def read_labels(files: Files, names: list[str]) -> Labels:
    """The labels of the named images, in their order."""
    # Zipping a folder wraps its contents in one more level, so start from the folder that holds all images.
    folders = zip(min(names).split("/")[:-1], max(names).split("/")[:-1], strict=False)
    top = "".join(f"{first}/" for first, _ in takewhile(lambda pair: pair[0] == pair[1], folders))
    for other in sorted(files.other_names, key=len):
        prefix = other.removesuffix(LABEL_FILE)
        if other.rpartition("/")[2] == LABEL_FILE and top.startswith(prefix):
            return _from_file(files, other, [name.removeprefix(prefix) for name in names])
    labels = _from_folders(files, [name.removeprefix(top) for name in names])
    used = {name.removeprefix(top).partition("/")[0] for name in (*names, *files.own_output)}
    beside = {name.removeprefix(top).partition("/")[0] for name in files.folders if name.startswith(top)}
    return replace(labels, empty_folders=tuple(sorted(beside - used - {""})))


def _from_folders(files: Files, names: list[str]) -> Labels:
    loose = [name for name in names if "/" not in name]
    if len(loose) == len(names) or all(map(SHARDED_NAME.fullmatch, names)):
        raise NoLabels(f"{files.path} has no labels: it needs a {LABEL_FILE}, or a sub-folder for each class")
    if loose:
        raise NoLabels(f"the sub-folders of {files.path} are not classes: {printable(loose[0])} lies in none")
    return _from_class_names([name.partition("/")[0] for name in names], "sub-folders")


def _from_class_names(classes: list[str], origin: str) -> Labels:
    classes = [printable(unicodedata.normalize("NFC", name)) for name in classes]
    class_names = sorted(set(classes))
    if all(name.isdecimal() for name in class_names):
        class_names.sort(key=int)  # So that the folder 10 is class 10, and not class 2.
    numbers = {name: number for number, name in enumerate(class_names)}
    return Labels(np.array([numbers[name] for name in classes], np.int64), class_names, origin)


def _from_file(files: Files, file_name: str, names: list[str]) -> Labels:
    where = f"{files.path}/{printable(file_name)}"
    try:
        document = json.loads(files.read(file_name))
    except json.JSONDecodeError as error:
        raise UserError(f"{where}, {_syntax_fault(error)}") from error
    except Exception as error:  # As many types as zipfile, zlib and the text codecs raise.
        raise UserError(f"cannot read {where}: {explain(error)}") from error
    if not isinstance(document, dict) or "labels" not in document:
        raise UserError(f'{where} must have the form {{"labels": [["image.png", 0], ...]}}')
    if document["labels"] in (None, [], {}):
        raise NoLabels(f'{where} has no labels: its "labels" entry is empty')
    try:
        return _from_values(_match(document["labels"], names), document.get("class_names", []))
    except ValueError as error:
        raise UserError(f"{where}: {printable(str(error))}") from error


def _syntax_fault(error: json.JSONDecodeError) -> str:
    before = error.doc[: error.pos].rstrip()
    if before.endswith(",") and error.doc[error.pos : error.pos + 1] in ("]", "}"):
        # The parser points at the bracket, which may be lines further down.
        error = json.JSONDecodeError("a trailing comma, which JSON forbids", error.doc, len(before) - 1)
    return f"line {error.lineno}, column {error.colno}: {error.msg}"


def _match(entries: Any, names: list[str]) -> list[tuple[str, Any]]:
    """Each image's name and label. Entries for images that are not there do no harm."""
    if isinstance(entries, dict):
        entries = [list(entry) for entry in entries.items()]
    if not isinstance(entries, list):
        raise ValueError('"labels" must be a list of [name, label] pairs')
    table: dict[str, Any] = {}
    for entry in entries:
        if not (isinstance(entry, list) and len(entry) == 2 and isinstance(entry[0], str)):
            raise ValueError(f"{_excerpt(entry)} is not a [name, label] pair")
        if table.setdefault(_comparable(entry[0]), entry[1]) not in (entry[1],):
            raise ValueError(f"{entry[0]} has two different labels")
    pairs = [(name, table.get(_comparable(name))) for name in names]
    if missing := [name for name, label in pairs if label is None]:
        raise ValueError(f"no label for {missing[0]} ({len(missing):,} of {len(names):,} images have none)")
    return pairs


def _comparable(name: str) -> str:
    """macOS decomposes accents in file names, and Windows writes backslashes."""
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def _from_values(pairs: list[tuple[str, Any]], class_names: Any) -> Labels:
    first_kind = _kind(*pairs[0])
    for name, label in pairs:
        if (kind := _kind(name, label)) != first_kind:
            raise ValueError(f"the label of {name} is {kind}, but that of {pairs[0][0]} is {first_kind}")
    values = [label for _, label in pairs]
    if isinstance(values[0], str):
        return _from_class_names(values, LABEL_FILE)
    if isinstance(values[0], list):
        return Labels(np.array(values, np.float64), [], LABEL_FILE)
    if not (isinstance(class_names, list) and all(isinstance(name, str) for name in class_names)):
        raise ValueError('"class_names" must be a list of names')
    if class_names and max(values) >= len(class_names):
        raise ValueError(f'"class_names" has no name for class {max(values)}')
    return Labels(np.array(values, np.int64), list(map(printable, class_names)), LABEL_FILE)


def _kind(name: str, label: Any) -> str:
    largest = float(np.finfo(np.float32).max)
    if isinstance(label, str):
        return "a class name"
    if type(label) in (int, float) and 0 <= label < MAX_CLASSES and label == int(label):
        return "a class number"
    if (
        isinstance(label, list)
        and label
        and all(type(x) in (int, float) and abs(x) <= largest for x in label)
    ):
        return f"a vector of {len(label)}"
    raise ValueError(
        f"the label of {name}, {_excerpt(label)}, is not a class number from 0 to {MAX_CLASSES - 1:,}, "
        "a class name or a list of finite numbers"
    )


def _excerpt(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else text[:57] + "..."
