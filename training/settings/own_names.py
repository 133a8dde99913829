"""How a command names a class of the user's own: `module:Class`, or `module:Class(name=literal, ...)`."""

import ast
import re
from typing import Any, NamedTuple

import click

from dnnlib import UserError
from dnnlib.flags import CommaList

MAX_LENGTH = 2000
NOT_PYTHON = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)


class OwnName(NamedTuple):
    module: str
    attribute: str
    arguments: dict[str, Any]

    def __str__(self) -> str:
        """The same for every way to write it."""
        arguments = ", ".join(f"{name}={value!r}" for name, value in sorted(self.arguments.items()))
        return f"{self.bare}({arguments})" if arguments else self.bare

    @property
    def bare(self) -> str:
        return f"{self.module}:{self.attribute}"


def is_own(name: str) -> bool:
    return ":" in name


def parse(text: str) -> OwnName:
    """Nothing is imported or run."""
    found = re.fullmatch(r"([\w.]+):(\w+)\s*(\(.*\))?", text, re.DOTALL)
    if not found or not all(part.isidentifier() for part in (*found[1].split("."), found[2])):
        raise UserError(f"{text!r} does not name a class as in mine:Dim, or mine:Dim(strength=0.3)")
    if found[1].endswith(".py"):
        raise UserError(
            f"{text!r} names a file; write the module, as in {found[1].removesuffix('.py')}:{found[2]}"
        )
    try:
        call: Any = ast.parse(f"_{found[3] or '()'}", mode="eval").body
        arguments = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
        plain = isinstance(call.func, ast.Name) and not call.args and len(arguments) == len(call.keywords)
        # A set has no one spelling, and 1e999 is spelled inf, which is no literal.
        plain = plain and not any(isinstance(node, ast.Set) for node in ast.walk(call))
        if plain and None not in arguments and ast.literal_eval(repr(arguments)) == arguments:
            return OwnName(found[1], found[2], arguments)
    except (*NOT_PYTHON, AttributeError):
        pass
    raise UserError(f"the arguments in {text!r} must be named literals, as in (strength=0.3, sides=(2, 4))")


def split(text: str) -> list[str]:
    """At the commas between names, not at those between a class's arguments."""
    if len(text) > MAX_LENGTH:
        raise UserError(f"a list of classes can have at most {MAX_LENGTH:,} characters")
    names: list[str] = []
    for piece in text.split(","):
        if names and _is_unfinished(names[-1]):
            names[-1] += f",{piece}"
        else:
            names.append(piece)
    return [str(parse(name)) if is_own(name) else name for name in map(str.strip, names) if name]


def _is_unfinished(name: str) -> bool:
    try:
        ast.parse(f"_{name[name.index('(') :]}" if "(" in name else "_", mode="eval")
    except NOT_PYTHON:
        return True
    return False


class NameList(CommaList):
    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[str, ...]:
        try:
            return super().convert(split(value) if is_own(value) else value, param, ctx)
        except UserError as error:
            self.fail(f"{error}.", param, ctx)
