"""Options that several commands share."""

from typing import Annotated

import typer

Address = Annotated[
    str, typer.Option(envvar="NDWIRE_ADDRESS", metavar="HOST:PORT", help="The server.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
