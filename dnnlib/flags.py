"""The types of command-line flags, and a reader that knows which flags had an effect."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from dnnlib.paths import user_path
from dnnlib.sizes import Size

Kwargs = dict[str, Any]  # Constructor arguments or flags, as JSON values.

LARGEST = 10**9  # Of any count or amount that a flag takes, so that no product of them overflows.
PROCESSES, SAMPLES = click.IntRange(1, 1024), click.IntRange(1, 10_000_000)


class UserPath(click.Path):
    """A `Path`, in which `~` is the home folder."""

    def __init__(self, **checks: Any) -> None:
        super().__init__(path_type=Path, **checks)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(user_path(value), param, ctx)


class Number(click.FloatRange):
    """A range that also refuses nan."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


class ValueRange(click.ParamType):
    """`LOW,HIGH` as two numbers, or the word `full`."""

    name = "range"

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return "LOW,HIGH"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "full" or not isinstance(value, str):
            return value
        ends = [Number(-1e38, 1e38).convert(end, param, ctx) for end in value.split(",")]
        if len(ends) != 2 or not ends[0] < ends[1]:
            self.fail(f"{value!r} is not the values of black and of white, as in 0,4095.", param, ctx)
        return ends


class Resolution(click.ParamType):
    """A side, or `WIDTHxHEIGHT`."""

    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return Size.of(value).resolution
        except ValueError as error:
            self.fail(f"{error}.", param, ctx)


class CommaList(click.ParamType):
    """`a,b,c` as a tuple of names; `none` or nothing as the empty tuple."""

    name = "list"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[str, ...]:
        if not isinstance(value, str):
            return tuple(value)
        names = tuple(name.strip() for name in value.split(",") if name.strip())
        return () if [name.lower() for name in names] == ["none"] else names


COUNT, WHOLE = click.IntRange(1, LARGEST), click.IntRange(0, LARGEST)
POSITIVE, NON_NEGATIVE, SHARE = Number(1 / LARGEST, LARGEST), Number(0, LARGEST), Number(0, 1)
BELOW_ONE = Number(0, 1, max_open=True)
METAVARS = {bool: "BOOL", COUNT: "N", WHOLE: "N"} | dict.fromkeys(
    (POSITIVE, NON_NEGATIVE, SHARE, BELOW_ONE), "X"
)


def option(name: str, kind: Any, text: str, metavar: str | None = None) -> click.Option:
    """A flag that is None unless it is given. A tuple as `kind` lists its choices."""
    kind = click.Choice(kind) if isinstance(kind, tuple) else kind
    key = name.removeprefix("--").replace("-", "_").lower()
    return click.Option([name, key], type=kind, help=text, metavar=metavar or METAVARS.get(kind))


class Flags:
    """The flags given, with a record of which were read. Read one only where it acts."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given, self.read = given, set[str]()

    def __call__(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return self.given.get(name, default)
