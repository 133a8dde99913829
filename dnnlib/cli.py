"""What every command shares: one-line errors, list options and progress bars."""

import io
import math
import sys
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from dnnlib.util import UserError, user_path

LOG_PROGRESS_SECONDS = 30
LARGEST = 10**9  # Of any count or amount that a flag takes, so that no product of them overflows.
PROCESSES, SAMPLES = click.IntRange(1, 1024), click.IntRange(1, 10_000_000)
CONTEXT = {"help_option_names": ["-h", "--help"], "max_content_width": 110}


class _Program(click.Command):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.context_settings.update(CONTEXT)

    def main(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            # As standard error does: a file's name may be no Unicode, and a locale may have no σ.
            sys.stdout.reconfigure(errors="backslashreplace")
        return super().main(*args, **kwargs)


class Command(_Program):
    """Use as `@click.command(cls=Command)`: bad input ends in one line on standard error."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            raise click.UsageError(error.format_message()) from None  # Without the usage banner.

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UserError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(error.exit_code)
        except OSError as error:
            if error.filename is None:
                raise
            click.echo(f"Error: {error.filename}: {error.strerror}", err=True)
            ctx.exit(UserError.exit_code)


class Group(_Program, click.Group):
    pass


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


def progress_bar(description: str, total: float | None, unit: str = "img", show: bool = True) -> tqdm:
    """A bar with the time left, on standard error. In a log it updates twice a minute."""
    interval = 0.2 if sys.stderr.isatty() else LOG_PROGRESS_SECONDS
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        disable=not show,
        leave=False,
        mininterval=interval,
        maxinterval=LOG_PROGRESS_SECONDS,
        delay=interval,
        dynamic_ncols=True,
    )
