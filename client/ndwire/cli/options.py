"""Options that several commands share."""

from typing import Annotated

import typer

Address = Annotated[
    str, typer.Option(envvar="NDWIRE_ADDRESS", metavar="HOST:PORT", help="The server.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


def group(summary: str) -> typer.Typer:
    return typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
