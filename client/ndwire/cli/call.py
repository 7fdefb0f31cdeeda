"""`ndwire call`."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from ndwire.cli import writers
from ndwire.cli.connecting import Connect, with_connection
from ndwire.cli.formats import ARCHIVES, format_of
from ndwire.cli.inputs import is_file, read_entry, read_input, split_file
from ndwire.cli.literals import read_attribute
from ndwire.cli.options import AsJson, parse_timeout
from ndwire.cli.readers import tensors_in
from ndwire.errors import InvalidArgument, quote, unknown
from ndwire.ops import find_op
from ndwire.ops.dtypes import BFLOAT16
from ndwire.ops.record import Op
from ndwire.wire.tensors import Array, spec_of


def _whole_archive(op: Op, text: str) -> dict[str, Array]:
    """Reads an archive as several named inputs, if each tensor is named after one of the op's.

    Returns an empty dict for any other argument.
    """
    path, name = split_file(text)
    if name is not None or format_of(path) not in ARCHIVES:
        return {}
    entries = {entry.name or "": entry for entry in tensors_in(path)}
    if len(entries) < 2 or not entries.keys() <= set(op.taking(len(entries)).input_names):
        return {}
    return {name: read_entry(entry) for name, entry in entries.items()}


def _parse(op: Op, arguments: list[str]) -> tuple[list[Any], dict[str, Any]]:
    """Reads the command's arguments as the op's positional inputs and its keyword arguments."""
    attributes = [attribute.name for attribute in op.attributes]
    positional: list[Any] = []
    named: dict[str, Any] = {}
    for text in arguments:
        name, equals, value = text.partition("=")
        if text.startswith("--"):
            raise InvalidArgument(f"no such option {quote(name)}; an attribute is NAME=VALUE")
        if equals and name in op.taking(len(arguments)).input_names:
            found = {name: read_input(value)}
        elif equals and name in attributes:
            found = {name: read_attribute(value)}
        elif equals and name.isidentifier() and not is_file(text):
            known = (*attributes, *op.input_names)
            raise InvalidArgument(f"{op.name}: {unknown('input or attribute', name, known)}")
        elif not (found := _whole_archive(op, text)):
            positional.append(read_input(text))
        if repeated := found.keys() & named.keys():
            raise InvalidArgument(f"{op.name}: {min(repeated)} is given twice")
        named |= found
    return positional, named


def show(name: str, array: Array) -> str:
    """Formats an array for the terminal, under a line with its name, dtype and shape."""
    shown = array.astype(np.float32) if array.dtype == BFLOAT16 else array
    return f"{name}: {spec_of(array)}\n{np.array2string(shown, floatmode='unique')}"


@with_connection
def call(
    connect: Connect,
    op: Annotated[str, typer.Argument(metavar="OP", help="An op from `ndwire ops`.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="INPUT...",
            help="a.npy, a.json, FILE.npz[:NAME], FILE.safetensors[:NAME], INDEX.json:NAME, a "
            "number or a list. NAME=VALUE gives an input or an attribute by name.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Write a .npy, .npz, .safetensors or .json file."),
    ] = None,
    outputs: Annotated[
        str | None, typer.Option(metavar="NAMES", help="The outputs wanted, between commas.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(envvar="NDWIRE_DEVICE", help="cpu, cuda or cuda:N.")
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(
            envvar="NDWIRE_TIMEOUT",
            parser=parse_timeout,
            metavar="TIME",
            help="A deadline, in seconds or such as 5m.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run one op on a server, and print or write its result."""
    record = find_op(op)
    names = [name.strip() for name in outputs.split(",")] if outputs else record.output_names
    if output:
        writers.check_destination(output, len(names))
    inputs, named = _parse(record, arguments or [])
    with connect() as client:
        results = client.call(op, *inputs, outputs=names, device=device, timeout=timeout, **named)
    arrays = dict(zip(names, results, strict=True))
    if output:
        writers.write_file(output, arrays)
    elif as_json:
        print(writers.to_json(arrays))
    else:
        print("\n".join(show(name, array) for name, array in arrays.items()))
