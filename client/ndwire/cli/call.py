"""`ndwire call`."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from ndwire.cli import files
from ndwire.cli.connecting import Connect, connects
from ndwire.cli.options import AsJson
from ndwire.errors import InvalidArgument, quote, unknown
from ndwire.ops import find_op
from ndwire.ops.dtypes import BFLOAT16
from ndwire.ops.record import Op
from ndwire.wire.tensors import Array, spec_of


def to_path(text: str) -> Path:
    # Unlike pathlib's, the functions of os.path leave a bad name for the read to report.
    return Path(os.path.expanduser(text))  # noqa: PTH111


def _split_file(text: str) -> tuple[Path, str | None] | None:
    """The file that an argument names, if it does, and the tensor after its colon."""
    if match := re.fullmatch(r"(.*?\.(?:npz|safetensors)):(.*)", text, re.IGNORECASE | re.DOTALL):
        return to_path(match[1]), match[2]
    path = to_path(text)
    return (path, None) if files.format_of(path) in files.FORMATS else None


def read_input(text: str) -> Any:
    file = _split_file(text)
    if file is None:
        try:
            return files.from_json(text)
        except (ValueError, RecursionError) as cause:
            raise InvalidArgument(
                f"{quote(text)} is neither a file ({', '.join(files.FORMATS)}) nor JSON: {cause}"
            ) from None
    path, name = file
    if files.format_of(path) not in files.ARCHIVES:
        return files.read_file(path)
    if name is None:
        names = files.tensor_names(path)
        if len(names) != 1:
            raise InvalidArgument(
                f"{str(path)!r} holds {len(names)} tensors, {quote(names[:8])}; "
                "pick one with FILE:NAME"
            )
        name = names[0]
    return files.read_tensor(path, name)


def read_attribute(text: str) -> Any:
    """JSON, Python's spelling of booleans, or else the bare word, such as a dtype."""
    try:
        return json.loads({"True": "true", "False": "false"}.get(text, text))
    except (ValueError, RecursionError):
        return float(text) if text in ("inf", "-inf") else text


def _whole_archive(op: Op, text: str) -> dict[str, Array]:
    """An archive's tensors, if there are several and each is named after one of the op's inputs."""
    path, name = _split_file(text) or (Path(), None)
    if name is not None or files.format_of(path) not in files.ARCHIVES:
        return {}
    names = files.tensor_names(path)
    if len(names) < 2 or not set(names) <= set(op.taking(len(names)).input_names):
        return {}
    return {name: files.read_tensor(path, name) for name in names}


def _parse(op: Op, arguments: list[str]) -> tuple[list[Any], dict[str, Any]]:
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


def is_file(text: str) -> bool:
    file = _split_file(text)
    return file is not None and os.path.isfile(file[0])  # noqa: PTH113


def show(name: str, array: Array) -> str:
    shown = array.astype(np.float32) if array.dtype == BFLOAT16 else array
    return f"{name}: {spec_of(array)}\n{np.array2string(shown, floatmode='unique')}"


@connects
def call(
    connect: Connect,
    op: Annotated[str, typer.Argument(metavar="OP", help="An op from `ndwire ops`.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="INPUT...",
            help="a.npy, a.json, FILE.npz[:NAME], FILE.safetensors[:NAME] or a JSON literal. "
            "NAME=VALUE gives an input or an attribute by name.",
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
        float | None, typer.Option(envvar="NDWIRE_TIMEOUT", help="A deadline, in seconds.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run one op on a server, and print or write its result."""
    record = find_op(op)
    names = [name.strip() for name in outputs.split(",")] if outputs else record.output_names
    if output:
        files.check_destination(output, len(names))
    inputs, named = _parse(record, arguments or [])
    with connect() as client:
        results = client.call(op, *inputs, outputs=names, device=device, timeout=timeout, **named)
    arrays = dict(zip(names, results, strict=True))
    if output:
        files.write_file(output, arrays)
    elif as_json:
        print(files.to_json(arrays))
    else:
        print("\n".join(show(name, array) for name, array in arrays.items()))
