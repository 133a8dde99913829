"""What every command shares: one-line errors, list options and progress bars."""

import sys
from typing import Any

import click
from tqdm import tqdm

from dnnlib.util import UserError

LOG_PROGRESS_SECONDS = 30
CONTEXT = {"help_option_names": ["-h", "--help"], "max_content_width": 110}


class Command(click.Command):
    """Use as `@click.command(cls=Command)`: bad input ends in one line on standard error."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.context_settings.update(CONTEXT)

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


class Group(click.Group):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.context_settings.update(CONTEXT)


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
