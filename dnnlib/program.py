"""Frugan's version, and its commands spelled as this user calls them."""

import importlib.metadata
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

VERSION = "0.2.0.dev0"
SCRIPTS = "train|generate|calc_metrics|dataset_tool|style_mixing|projector|export|reproduce|report"

_from_python = ContextVar("from_python", default=False)


def versions() -> dict[str, str]:
    return {"frugan": VERSION, "torch": importlib.metadata.version("torch")}


def version_line() -> str:
    return "Frugan {frugan}, torch {torch}".format(**versions())


def words(script: str) -> list[str]:
    """What starts `script`, going by what started this process."""
    started = Path(sys.argv[0])
    if started.name.startswith("frugan-"):
        return [f"frugan-{script.replace('_', '-')}"]
    if re.fullmatch(rf"({SCRIPTS})\.py", started.name):
        return [sys.orig_argv[0], str(started.with_name(f"{script}.py"))]
    return ["python", f"{script}.py"]


def respelled(text: str) -> str:
    """`text` with each `python train.py` and the like as the user would type it."""
    return re.sub(rf"python ({SCRIPTS})\.py", lambda found: shlex.join(words(found[1])), text)


@contextmanager
def called_from_python() -> Iterator[None]:
    token = _from_python.set(True)
    try:
        yield
    finally:
        _from_python.reset(token)


def spelling(name: str) -> str:
    """A flag's name, as a user would type it."""
    return "--DiffAugment" if name == "diffaugment" else f"--{name.replace('_', '-')}"


def train_command(**flags: str | float) -> str:
    if _from_python.get():
        # A class of a script or a notebook can only be given as itself.
        values = {
            name: "<as before>" if "__main__:" in str(value) else repr(value) for name, value in flags.items()
        }
        return f"frugan.train({', '.join(f'{name}={value}' for name, value in values.items())})"
    spelled = (f"{spelling(name)}={value}" for name, value in flags.items())
    return shlex.join([*words("train"), *spelled])
