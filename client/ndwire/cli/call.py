"""`ndwire call`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import numpy as np
import typer

from ndwire._formats.diagnosis import ARCHIVES, format_of
from ndwire._formats.files import tensors_in
from ndwire._formats.paths import LocalPath
from ndwire.cli import writers
from ndwire.cli.connecting import Connect, with_connection
from ndwire.cli.inputs import is_file, read_entry, read_input, split_file
from ndwire.cli.literals import read_attribute
from ndwire.cli.options import AsJson, parse_timeout
from ndwire.errors import InvalidArgument, printable, quote, unknown
from ndwire.ops import find_op
from ndwire.ops.dtypes import BFLOAT16
from ndwire.wire.tensors import Array, spec_of

Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", help="Write a .npy, .npz, .safetensors or .json file."),
]
OutputNames = Annotated[
    str | None, typer.Option(metavar="NAMES", help="The outputs wanted, between commas.")
]
Device = Annotated[str | None, typer.Option(envvar="NDWIRE_DEVICE", help="cpu, cuda or cuda:N.")]
Timeout = Annotated[
    float | None,
    typer.Option(
        envvar="NDWIRE_TIMEOUT",
        parser=parse_timeout,
        metavar="TIME",
        help="A deadline, in seconds or such as 5m.",
    ),
]

InputNames: TypeAlias = Callable[[int], Sequence[str]]
"""Gives the names of the inputs for a call with so many, since a variadic op's depend on that."""


def _whole_archive(text: str, input_names: InputNames) -> dict[str, Array]:
    """Reads an archive as several named inputs, if each tensor is named after one.

    Returns an empty dict for any other argument.
    """
    path, name = split_file(text)
    if name is not None or format_of(path) not in ARCHIVES:
        return {}
    entries = {entry.name or "": entry for entry in tensors_in(LocalPath(path))}
    if len(entries) < 2 or not entries.keys() <= set(input_names(len(entries))):
        return {}
    return {name: read_entry(entry) for name, entry in entries.items()}


def parse_inputs(
    callee: str, arguments: list[str], input_names: InputNames, attributes: Sequence[str] | None
) -> tuple[list[Any], dict[str, Any]]:
    """Reads the command's arguments as positional inputs and keyword arguments.

    `attributes` is None for a published function, which has only inputs.
    """
    kind = "input" if attributes is None else "attribute"
    inputs, positional, named = input_names(len(arguments)), list[Any](), dict[str, Any]()
    for text in arguments:
        name, equals, value = text.partition("=")
        if text.startswith("--"):
            raise InvalidArgument(f"no such option {quote(name)}; an {kind} is NAME=VALUE")
        if equals and name in inputs:
            found = {name: read_input(value)}
        elif equals and name in (attributes or ()):
            found = {name: read_attribute(value)}
        elif equals and name.isidentifier() and not is_file(text):
            what = "input" if attributes is None else "input or attribute"
            raise InvalidArgument(
                f"{callee}: {unknown(what, name, (*(attributes or ()), *inputs))}"
            )
        elif not (found := _whole_archive(text, input_names)):
            positional.append(read_input(text))
        if repeated := found.keys() & named.keys():
            raise InvalidArgument(f"{callee}: {min(repeated)} is given twice")
        named |= found
    return positional, named


def split_names(text: str | None) -> list[str]:
    return [name.strip() for name in text.split(",")] if text else []


def show(name: str, array: Array) -> str:
    """Formats an array for the terminal, under a line with its name, dtype and shape."""
    shown = array.astype(np.float32) if array.dtype == BFLOAT16 else array
    return f"{name}: {spec_of(array)}\n{np.array2string(shown, floatmode='unique')}"


def deliver(arrays: dict[str, Array], output: Path | None, as_json: bool) -> None:
    """Writes a call's results to a file, or prints them."""
    if output:
        writers.write_file(output, arrays)
    elif as_json:
        print(writers.to_json(arrays))
    else:
        print("\n".join(show(printable(name), array) for name, array in arrays.items()))


@with_connection
def call(
    connect: Connect,
    op: Annotated[str, typer.Argument(metavar="OP", help="An op from `ndwire ops`.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="INPUT...",
            help="a.npy, a.json, a.zarr, FILE.npz[:NAME], FILE.safetensors[:NAME], "
            "INDEX.json:NAME, a number or a list. NAME=VALUE gives an input or an attribute "
            "by name.",
        ),
    ] = None,
    output: Output = None,
    outputs: OutputNames = None,
    device: Device = None,
    timeout: Timeout = None,
    as_json: AsJson = False,
) -> None:
    """Run one op on a server, and print or write its result."""
    record = find_op(op)
    names = split_names(outputs) or record.output_names
    if output:
        writers.check_destination(output, len(names))
    attributes = [attribute.name for attribute in record.attributes]
    inputs, named = parse_inputs(
        op, arguments or [], lambda count: record.taking(count).input_names, attributes
    )
    with connect() as client:
        results = client.call(op, *inputs, outputs=names, device=device, timeout=timeout, **named)
    deliver(dict(zip(names, results, strict=True)), output, as_json)
