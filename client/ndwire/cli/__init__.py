"""The `ndwire` command."""

import io
import sys
from typing import Annotated

import typer

from ndwire import Error, Internal, __version__
from ndwire.cli import admin, file, function, job, tensor
from ndwire.cli.backups import verify
from ndwire.cli.call import call
from ndwire.cli.inspect import ops, status
from ndwire.cli.options import group
from ndwire.cli.serve import serve
from ndwire.cli.worker import worker

app = group("Tensor ops over gRPC.")
app.command()(serve)
app.command()(worker)
app.command()(verify)
app.command()(ops)
app.command()(status)
# A negative number is an input, not an option.
app.command(context_settings={"ignore_unknown_options": True})(call)
app.add_typer(job.app, name="job")
app.add_typer(function.app, name="function")
app.add_typer(tensor.app, name="tensor")
app.add_typer(file.app, name="file")
app.add_typer(admin.app, name="admin")


@app.callback(invoke_without_command=True)
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if version:
        print(f"ndwire {__version__}")
        raise typer.Exit


def main() -> None:
    """Runs the command, and reports a failure as one line on stderr."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        app(prog_name="ndwire")
    except (Error, OSError) as failure:
        request = isinstance(failure, Internal) and failure.request_id
        sys.exit(f"ndwire: {failure}" + (f" (request {request})" if request else ""))
