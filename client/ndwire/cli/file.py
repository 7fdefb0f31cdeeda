"""`ndwire file`."""

from typing import Annotated

import typer

from ndwire._store.files import FileInfo
from ndwire._store.selection import selection
from ndwire.cli.connecting import Connect, with_connection
from ndwire.cli.options import AsJson, group
from ndwire.cli.tables import print_json, print_table
from ndwire.errors import format_size

app = group("See the tensors in the files of a server's mounts.")


def _row(info: FileInfo) -> tuple[str, str, str, str]:
    if info.shape is None:
        return info.key, "", "", str(info.error)
    return info.key, f"{info.dtype}{list(info.shape)}", format_size(info.nbytes), ""


@app.command("list")
@with_connection
def list_files(
    connect: Connect,
    globs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[GLOB]...", help="Such as 'data/**/*.npy'. By default, all."),
    ] = None,
    match: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Only tensors whose name or key fits one of these."),
    ] = None,
    ndim: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Only tensors with this many axes.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List tensors, from the headers of their files."""
    with connect() as client:
        found = client.files._each(selection(globs or "**", match, ndim))
        if as_json:
            print_json(list(found))
        else:
            print_table(("key", "tensor", "size", "error"), map(_row, found))


@app.command()
@with_connection
def mounts(connect: Connect, as_json: AsJson = False) -> None:
    """List the mounts that you may use."""
    with connect() as client:
        found = client.files.mounts()
    if as_json:
        print_json(found)
    else:
        print_table(("name", "writable"), ((each.name, "yes" * each.writable) for each in found))
