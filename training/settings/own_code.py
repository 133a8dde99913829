"""Import the classes that a command names. No name from a file gets here unless the command has it too."""

import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from dnnlib import UserError
from dnnlib.errors import gist
from training.settings import live_source, own_names, own_source
from training.settings.own_names import OwnName
from training.settings.own_source import Sources

_given: dict[str, type] = {}  # The classes of a call from Python, by name.
_imported: dict[str, Sources] = {}  # What each class was when it was last imported.


@contextmanager
def forgetting_classes() -> Iterator[None]:
    """Around a call in which `name_of` is used."""
    try:
        yield
    finally:
        _given.clear()


def name_of(value: Any) -> str:
    """For a name, a class, or a `functools.partial` of one."""
    if isinstance(value, str):
        return value
    cls, arguments = (
        (value.func, value.keywords) if isinstance(value, partial) and not value.args else (value, {})
    )
    if not isinstance(cls, type):
        raise UserError(
            f"{value!r:.80} is not a name or a class; give arguments as in partial(Dim, strength=0.3)"
        )
    name = OwnName(cls.__module__, cls.__name__, arguments)
    if _given.setdefault(name.bare, cls) is not cls:
        raise UserError(f"two classes are named {name.bare}")
    return str(name)


def is_importable(text: str) -> bool:
    """Whether another process can find the class by its name."""
    name = own_names.parse(text)
    cls = _given.get(name.bare)
    if cls is None:
        return True
    return (
        name.module not in ("__main__", "builtins")
        and cls.__qualname__ == name.attribute
        and bool(own_source.find(name.module))
    )


def sources(text: str) -> Sources:
    name = own_names.parse(text)
    if not is_importable(text):
        return {name.module: live_source.of_class(_given[name.bare])}
    if name.bare in _given and not live_source.matches_file(_given[name.bare]):
        raise UserError(
            f"{name.module} was edited after Python imported it; reload it, or name the class as {text!r}"
        )
    return own_source.sources(name)


def load(text: str, base: type, flag: str) -> tuple[Any, Mapping[str, Any]]:
    """The class and its arguments, both checked."""
    name = own_names.parse(text)
    cls = _given.get(name.bare) or getattr(_import(name), name.attribute, None)
    if cls is None:
        raise UserError(f"{flag}={text}: the module {name.module} has no {name.attribute}")
    if not (isinstance(cls, type) and issubclass(cls, base) and cls is not base):
        raise UserError(f"{flag}={text}: {name.attribute} is not a subclass of frugan.{base.__name__}")
    constructor: Any = next(vars(each)["__init__"] for each in cls.__mro__ if "__init__" in vars(each))
    try:
        if constructor is not vars(base)["__init__"]:
            inspect.signature(constructor).bind(None, **name.arguments)
        elif name.arguments:
            raise TypeError("it takes no arguments")
    except TypeError as error:
        raise UserError(f"{flag}={text}: {error}") from error
    return cls, name.arguments


@contextmanager
def blaming(names: list[str]) -> Iterator[None]:
    """An error inside is taken for one of this code, and gets the last line of it that ran."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        if not names or re.search("out of memory|allocate memory", str(error)):
            raise
        tops = {own_names.parse(name).module.partition(".")[0] for name in names}
        places = [
            f"{frame.f_code.co_filename}, line {line}"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__", "").partition(".")[0] in tops
        ]
        where = places[-1] if places else f"with {', '.join(names)}"
        raise UserError(f"{where}: {type(error).__name__}: {gist(error, 300)}") from error


def _import(name: OwnName) -> Any:
    now, top_level = own_source.sources(name), name.module.partition(".")[0]
    local = own_source.in_current_folder(top_level)
    if local and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # Last, so that nothing there hides a package that Frugan needs.
    if _imported.get(name.bare) != now:  # In a notebook, what is loaded may be older than its file.
        edited = [each for each in now if live_source.edited_since_start(sys.modules.get(each))]
        for stale in now if edited else ():
            sys.modules.pop(stale, None)
    importlib.invalidate_caches()
    reached = importlib.util.find_spec(top_level)
    if (
        local
        and local.origin
        and reached
        and Path(local.origin).resolve() != Path(str(reached.origin)).resolve()
    ):
        raise UserError(f"{local.origin} has the name of a module that is installed already; rename it")
    with blaming([name.bare]):
        module = importlib.import_module(name.module)
    _imported[name.bare] = now
    return module
