"""What every command shares: one-line errors, `--version`, and being called from Python."""

import io
import sys
from collections.abc import Sequence
from typing import Any

import click

from dnnlib import program
from dnnlib.errors import UserError

CONTEXT = {"help_option_names": ["-h", "--help"], "max_content_width": 110}


def _print_version(ctx: click.Context, _: click.Parameter, asked: bool) -> None:
    if asked:
        click.echo(program.version_line())
        ctx.exit()


VERSION_OPTION = click.Option(
    ["--version"],
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_version,
    help="Show the versions of Frugan and torch, and exit.",
)


class _Program(click.Command):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.context_settings.update(CONTEXT)
        self.help = self.help and program.respelled(self.help)
        self.params.append(VERSION_OPTION)

    def main(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            # As standard error does: a file's name may be no Unicode, and a locale may have no σ.
            sys.stdout.reconfigure(errors="backslashreplace")
        return super().main(*args, **kwargs)


class Command(_Program):
    """Use as `@click.command(cls=Command)`: bad input ends in one line on standard error."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Other code bases write flags such as --noise_sd.
        known = {name.replace("-", "_"): name for param in self.get_params(ctx) for name in param.opts}
        parts = (argument.partition("=") for argument in args)
        args = [
            (known.get(name.replace("-", "_"), name) if name[:2] == "--" else name) + "".join(rest)
            for name, *rest in parts
        ]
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


def parsed(command: click.Command, arguments: Sequence[str]) -> dict[str, Any]:
    """The values that `command` would be called with."""
    try:
        return command.make_context(command.name, list(arguments)).params
    except click.UsageError as error:
        raise UserError(error.format_message()) from None
