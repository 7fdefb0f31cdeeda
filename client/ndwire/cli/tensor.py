"""`ndwire tensor`."""

from pathlib import Path
from typing import Annotated

import typer

import ndwire
from ndwire.cli import writers
from ndwire.cli.call import show
from ndwire.cli.connecting import Connect, with_connection
from ndwire.cli.inputs import read_input
from ndwire.cli.options import AsJson, Audience, group
from ndwire.cli.tables import local_time, print_json, print_table
from ndwire.errors import format_size, printable

app = group("Keep tensors on a server, under names.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The tensor's name on the server.")]


def _print_tensors(tensors: list[ndwire.TensorInfo]) -> None:
    # The last column is left out unless something is shared.
    width = None if any(t.shared_with for t in tensors) else -1
    rows = (
        (
            t.name,
            f"{t.dtype}{list(t.shape)}",
            format_size(t.nbytes),
            local_time(t.saved),
            "yes" * t.resident,
            " ".join(t.shared_with),
        )[:width]
        for t in tensors
    )
    print_table(("name", "tensor", "size", "saved", "in memory", "shared with")[:width], rows)


# A negative number is an input, not an option.
@app.command(context_settings={"ignore_unknown_options": True})
@with_connection
def put(
    connect: Connect,
    name: Name,
    argument: Annotated[
        str,
        typer.Argument(
            metavar="INPUT",
            help="a.npy, a.json, a.zarr, FILE.npz[:NAME], FILE.safetensors[:NAME], "
            "INDEX.json:NAME, a number or a list.",
        ),
    ],
    as_json: AsJson = False,
) -> None:
    """Save a tensor, in place of any with that name."""
    array = read_input(argument)
    with connect() as client:
        info = client.tensors.put(name, array)
    if as_json:
        print_json(info)
    else:
        _print_tensors([info])


@app.command()
@with_connection
def append(
    connect: Connect,
    name: Name,
    argument: Annotated[
        str, typer.Argument(metavar="ROWS", help="As for `put`, and of the tensor's dtype.")
    ],
    as_json: AsJson = False,
) -> None:
    """Add rows to the end of a tensor."""
    rows = read_input(argument)
    with connect() as client:
        info = client.tensors.append(name, rows)
    if as_json:
        print_json(info)
    else:
        _print_tensors([info])


@app.command()
@with_connection
def get(
    connect: Connect,
    name: Name,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Write a .npy, .npz, .safetensors or .json file."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print or write a tensor."""
    if output:
        writers.check_destination(output, 1)
    with connect() as client:
        array = client.tensors.get(name).numpy()
    if output:
        writers.write_file(output, {name: array})
    else:
        print(writers.to_json({name: array}) if as_json else show(printable(name), array))


@app.command("list")
@with_connection
def list_tensors(
    connect: Connect,
    prefix: Annotated[
        str, typer.Argument(metavar="[PREFIX]", help="Only names that start with it.")
    ] = "",
    shared: Annotated[
        bool, typer.Option("--shared", help="List those that others share with you.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List the tensors, by name."""
    with connect() as client:
        (print_json if as_json else _print_tensors)(client.tensors.list(prefix, shared=shared))


@app.command()
@with_connection
def share(
    connect: Connect,
    name: Name,
    tenants: Audience = None,
) -> None:
    """Say who else may read a tensor, in place of those who could."""
    with connect() as client:
        client.tensors.share(name, tenants)


@app.command()
@with_connection
def delete(
    connect: Connect,
    name: Name,
) -> None:
    """Remove a tensor. Jobs that use it keep its value."""
    with connect() as client:
        client.tensors.delete(name)
