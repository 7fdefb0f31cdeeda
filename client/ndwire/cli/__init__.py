"""The `ndwire` command."""

import sys
from typing import Annotated

import typer

from ndwire import Error, __version__
from ndwire.cli.call import call
from ndwire.cli.inspect import ops, status
from ndwire.cli.serve import serve

app = typer.Typer(
    help="Tensor ops over gRPC.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(serve)
app.command()(ops)
app.command()(status)
# A negative number is an input, not an option.
app.command(context_settings={"ignore_unknown_options": True})(call)


@app.callback(invoke_without_command=True)
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if version:
        print(f"ndwire {__version__}")
        raise typer.Exit


def main() -> None:
    try:
        app(prog_name="ndwire")
    except Error as failure:
        sys.exit(f"ndwire: {failure}")
