"""The source of a class that Python holds, which may have no file, or be older than its file."""

import ast
import inspect
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import psutil

PLAIN = (bool, int, float, str, tuple, type(None))


def of_class(cls: type) -> str:
    """Its members, and what they use of its module. A script's whole file also says how long to train."""
    found: dict[str, str] = {}

    def note(name: str, value: Any) -> None:
        if name in found:
            return
        if isinstance(value, PLAIN):
            found[name] = f"{name} = {value!r}"
        elif isinstance(value, type) and value.__module__ == cls.__module__:
            found[name] = ""
            for base in (base for base in value.__mro__ if base.__module__ == cls.__module__):
                for key, member in vars(base).items():
                    if inspect.isfunction(member) or not key.startswith("_"):
                        note(f"{base.__name__}.{key}", getattr(member, "__func__", member))
        elif inspect.isfunction(value) and value.__module__ == cls.__module__:
            found[name] = repr([each for code in _codes(value.__code__) for each in _essence(code)])
            with suppress(OSError, SyntaxError):
                found[name] = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(value))))
            names = {each for code in _codes(value.__code__) for each in code.co_names}
            used = {each: value.__globals__[each] for each in sorted(names & value.__globals__.keys())}
            for key, member in {**used, **inspect.getclosurevars(value).nonlocals}.items():
                note(key, member)

    note(cls.__name__, cls)
    return "\n".join(found.values())


def edited_since_start(module: ModuleType | None) -> bool:
    file = getattr(module, "__file__", None)
    return file is not None and (
        not Path(file).exists() or Path(file).stat().st_mtime > psutil.Process().create_time()
    )


def matches_file(cls: type) -> bool:
    """Whether the methods of the class, and its module's functions and constants, are those in the file."""
    module = sys.modules.get(cls.__module__)
    if module is None or not edited_since_start(module):
        return True
    tree = ast.parse(Path(str(module.__file__)).read_bytes())
    written = {_essence(code) for code in _codes(compile(tree, "", "exec", dont_inherit=True))}
    members = [*vars(cls).values(), *vars(module).values()]
    functions = [
        each for each in members if inspect.isfunction(each) and each.__code__.co_filename == module.__file__
    ]
    constants = {
        node.targets[0].id: node.value.value
        for node in tree.body
        if isinstance(node, ast.Assign)
        and isinstance(node.targets[0], ast.Name)
        and isinstance(node.value, ast.Constant)
    }
    return all(_essence(each.__code__) in written for each in functions) and all(
        vars(module).get(name) == value for name, value in constants.items()
    )


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes(inner)


def _essence(code: CodeType) -> tuple[Any, ...]:
    """All but its place in the file."""
    return (
        code.co_code,
        code.co_names,
        repr([each for each in code.co_consts if not isinstance(each, CodeType)]),
    )
