"""An argument that gives one tensor: a file, a tensor in an archive or a model, or a literal."""

import json
import os
import re
from pathlib import Path
from typing import Any

from ndwire.cli.checkpoints import weight_map
from ndwire.cli.formats import ARCHIVES, FORMATS, UNSUPPORTED, file_errors, format_of
from ndwire.cli.literals import parse_literal, to_input
from ndwire.cli.readers import Entry, tensors_in
from ndwire.errors import InvalidArgument, quote, unknown
from ndwire.wire.tensors import Array

_SUFFIXES = "|".join(map(re.escape, (*ARCHIVES, ".json", *UNSUPPORTED)))


def to_path(text: str) -> Path:
    # Unlike pathlib's, the functions of os.path leave a bad name for the read to report.
    return Path(os.path.expanduser(text))  # noqa: PTH111


def split_file(text: str) -> tuple[Path, str | None]:
    """Splits `FILE:NAME` into a path and a tensor's name, which is None if there is none."""
    match = re.fullmatch(f"(.*?(?:{_SUFFIXES})):(.*)", text, re.IGNORECASE | re.DOTALL)
    if match and not os.path.lexists(to_path(text)):
        return to_path(match[1]), match[2]
    return to_path(text), None


def is_file(text: str) -> bool:
    """Whether the argument names something that exists."""
    return os.path.lexists(split_file(text)[0])


def read_input(text: str) -> Any:
    """Reads the tensor, list or number that a command-line argument gives."""
    path, name = split_file(text)
    if format_of(path) not in (*FORMATS, *UNSUPPORTED):
        try:
            return to_input(parse_literal(text))
        except (ValueError, RecursionError) as cause:
            if not (text and is_file(text)):
                raise InvalidArgument(
                    f"{quote(text)} is neither a file ({', '.join(FORMATS)}) nor numbers: {cause}"
                ) from None
    with file_errors("read", path):
        if path.is_dir():
            raise ValueError("it is a folder; name a file in it, or use `ndwire job submit`")
        if format_of(path) == ".json":
            if name is None:
                return _read_json(path)
            shards = weight_map(path)
            if name not in shards:
                raise ValueError(unknown("tensor", name, shards))
            path = shards[name]
    with file_errors("read", path):
        return read_entry(_pick(tensors_in(path, sparse_parts=name is not None), name))


def _read_json(path: Path) -> Any:
    try:
        value = json.loads(path.read_bytes())
    except json.JSONDecodeError as cause:
        raise ValueError(f"it is not JSON: {cause}") from None
    if isinstance(value, dict) and "weight_map" in value:
        raise _ambiguous(list(weight_map(path)))
    return to_input(value)


def _ambiguous(names: list[str]) -> ValueError:
    return ValueError(f"it holds {len(names)} tensors, {quote(names[:8])}; pick one with FILE:NAME")


def _pick(entries: list[Entry], name: str | None) -> Entry:
    """Returns the entry with that name, or the only entry if no name is given."""
    if name is None and len(entries) == 1:
        return entries[0]
    by_name = {entry.name or "": entry for entry in entries}
    if name is None:
        raise _ambiguous(list(by_name))
    if name not in by_name:
        raise ValueError(unknown("tensor", name, by_name))
    return by_name[name]


def read_entry(entry: Entry) -> Array:
    """Reads an entry's tensor, and raises if it cannot be read."""
    if isinstance(tensor := entry.read(), InvalidArgument):
        raise tensor
    return tensor
