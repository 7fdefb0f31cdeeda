"""Prints a job's results as a table or as JSON Lines, or writes them to a file."""

import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import ndwire
from ndwire._formats.diagnosis import ARCHIVES, format_of
from ndwire.cli import writers
from ndwire.cli.tables import json_default, print_table
from ndwire.errors import InvalidArgument, printable, quote
from ndwire.ops.dtypes import working_dtype
from ndwire.wire.tensors import Array, spec_of

_LINES = ".jsonl"
_SHOWN_ELEMENTS = 8


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each leaf of a nested result, with its path, such as `:u` or `:0:name`."""
    if isinstance(value, dict | list | tuple):
        names = value if isinstance(value, dict) else getattr(value, "_fields", range(len(value)))
        for name, part in zip(
            names, value.values() if isinstance(value, dict) else value, strict=True
        ):
            yield from _leaves(part, f"{path}:{name}")
    else:
        yield path, value


def _brief(value: Any) -> str:
    """Formats a value for a table's cell. A large array shows only its dtype and shape."""
    if not isinstance(value, np.ndarray):
        return repr(value)
    if value.size > _SHOWN_ELEMENTS:
        return str(spec_of(value))
    return " ".join(
        np.array2string(value.astype(working_dtype(value.dtype)), floatmode="unique").split()
    )


def _cells(item: ndwire.ItemResult) -> tuple[str, str]:
    if item.error:
        return item.key, f"failed: {item.error}"
    parts = (f"{path[1:]}={_brief(x)}" if path else _brief(x) for path, x in _leaves(item.value))
    return item.key, " ".join(parts)


def _line(item: ndwire.ItemResult) -> str:
    """Formats a result as a line of JSON."""

    def default(value: Any) -> Any:
        return writers.to_lists(value) if isinstance(value, np.ndarray) else json_default(value)

    value = item.value._asdict() if hasattr(item.value, "_asdict") else item.value
    fields = {"index": item.index, "key": item.key, "value": value, "error": item.error}
    return json.dumps(fields, default=default) + "\n"


def _arrays(items: Iterable[ndwire.ItemResult]) -> Iterator[tuple[str, Array]]:
    """Yields the results' arrays with their names in an archive. Failures go to stderr."""
    for item in items:
        if item.error:
            print(printable(f"{item.key} failed: {item.error}"), file=sys.stderr)
        for path, value in _leaves(item.value):
            if isinstance(value, np.ndarray | int | float):
                yield item.key + path, np.asarray(value)


def check_destination(output: Path) -> None:
    """Raises unless results can be written in that file's format."""
    if format_of(output) not in (*ARCHIVES, _LINES):
        raise InvalidArgument(f"{quote(str(output))} must end in .npz, .safetensors or {_LINES}")


def write_results(items: Iterable[ndwire.ItemResult], output: Path) -> None:
    if format_of(output) == _LINES:
        with writers.atomic_write(output) as temporary, temporary.open("w") as file:
            file.writelines(map(_line, items))
    else:
        writers.write_archive(output, _arrays(items))


def print_results(items: Iterable[ndwire.ItemResult], as_json: bool, is_final: bool) -> None:
    """Prints results. Those of a job that is still running are not held back to align a table."""
    if as_json:
        sys.stdout.writelines(map(_line, items))
    else:
        print_table(("key", "result"), map(_cells, items), 200 if is_final else 2)
