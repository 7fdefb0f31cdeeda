"""`ndwire function`."""

from typing import Annotated

import typer

import ndwire
from ndwire._functions.binding import Options
from ndwire.cli import writers
from ndwire.cli.call import Device, Output, OutputNames, Timeout, deliver, parse_inputs, split_names
from ndwire.cli.connecting import Connect, with_connection
from ndwire.cli.inputs import to_path
from ndwire.cli.options import AsJson, Audience, group
from ndwire.cli.tables import local_time, print_json, print_table
from ndwire.errors import format_size

app = group("Publish models under names, and call them.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The function's name on the server.")]
Version = Annotated[int | None, typer.Option(min=1, help="A version. By default, the newest.")]


def _print_functions(functions: list[ndwire.FunctionInfo]) -> None:
    rows = (
        (
            f.name,
            f.version,
            f.source,
            "yes" * f.batched,
            format_size(f.nbytes),
            local_time(f.published),
            ", ".join(f.shared_with),
        )
        for f in functions
    )
    print_table(("name", "version", "source", "batched", "size", "published", "shared with"), rows)


def _describe(info: ndwire.FunctionInfo, as_json: bool) -> None:
    if as_json:
        print_json(info)
        return
    _print_functions([info])
    print(f"\nVersions: {', '.join(map(str, info.versions))}\n")
    inputs = (("optional input" if x.optional else "input", x.name, x.form) for x in info.inputs)
    outputs = (("output", x.name, x.form) for x in info.outputs)
    print_table(("role", "name", "tensor"), (*inputs, *outputs))


@app.command()
@with_connection
def publish(
    connect: Connect,
    name: Name,
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="An .onnx file. Its external weights are read from its folder."
        ),
    ],
    batched: Annotated[
        bool, typer.Option("--batched", help="Its first axis has independent rows to merge.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Store an ONNX model as the name's next version."""
    with connect() as client:
        _describe(client.functions.publish(name, to_path(model), batched=batched).info, as_json)


@app.command("list")
@with_connection
def list_functions(connect: Connect, as_json: AsJson = False) -> None:
    """List your functions, and those that are shared with you."""
    with connect() as client:
        (print_json if as_json else _print_functions)(client.functions.list())


@app.command()
@with_connection
def describe(
    connect: Connect, name: Name, version: Version = None, as_json: AsJson = False
) -> None:
    """Show a function's versions, inputs and outputs."""
    with connect() as client:
        _describe(client.functions.get(name, version).info, as_json)


# A negative number is an input, not an option.
@app.command(context_settings={"ignore_unknown_options": True})
@with_connection
def call(
    connect: Connect,
    name: Name,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="INPUT...",
            help="a.npy, a.json, a.zarr, FILE.npz[:NAME], FILE.safetensors[:NAME], "
            "INDEX.json:NAME, a number or a list. NAME=VALUE gives an input by name.",
        ),
    ] = None,
    version: Version = None,
    output: Output = None,
    outputs: OutputNames = None,
    device: Device = None,
    timeout: Timeout = None,
    as_json: AsJson = False,
) -> None:
    """Run a function, and print or write its result."""
    with connect() as client:
        function = client.functions.get(name, version)
        names = split_names(outputs) or [port.name for port in function.info.outputs]
        if output:
            writers.check_destination(output, len(names))
        ports = [port.name for port in function.info.inputs]
        inputs, named = parse_inputs(name, arguments or [], lambda count: ports, None)
        results = function._call(inputs, named, Options(names, device, timeout))
    deliver(dict(zip(names, results, strict=True)), output, as_json)


@app.command()
@with_connection
def share(
    connect: Connect,
    name: Name,
    tenants: Audience = None,
) -> None:
    """Say who else may call a function, in place of those who could."""
    with connect() as client:
        client.functions.share(name, tenants)


@app.command()
@with_connection
def delete(
    connect: Connect,
    name: Name,
    version: Annotated[int | None, typer.Option(min=1, help="Only this version.")] = None,
) -> None:
    """Remove a function, with all its versions. Jobs that use it go on."""
    with connect() as client:
        client.functions.delete(name, version)
