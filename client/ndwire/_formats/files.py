"""Lists the tensors of a file in any format, and finds the one that a key names."""

import re
from collections.abc import Sequence
from contextlib import closing, suppress

from ndwire._formats.diagnosis import ARCHIVES, BINARY, UNSUPPORTED, ZARR, file_errors, format_of
from ndwire._formats.entry import Entry
from ndwire._formats.numpy_files import npy_entry, npz_entries
from ndwire._formats.paths import FilePath, exists, join
from ndwire._formats.safetensors_files import safetensors_entries
from ndwire._formats.shards import weight_map
from ndwire.errors import error, quote, unknown

ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")
"""A folder that has one of these files is a Zarr array or group."""

_SUFFIXES = "|".join(map(re.escape, (*ARCHIVES, ZARR, ".json", *UNSUPPORTED)))
FILE_AND_NAME = re.compile(f"(.*?(?:{_SUFFIXES}))/?:(.*)", re.IGNORECASE | re.DOTALL)


def is_zarr(folder: FilePath) -> bool:
    for marker in ZARR_MARKERS:
        with suppress(OSError):
            (folder / marker).open().close()
            return True
    return False


def tensors_in(path: FilePath, sparse_parts: bool = False) -> list[Entry]:
    """Lists the tensors of a file or a Zarr folder from the headers, without reading elements.

    A SciPy sparse matrix is refused, unless `sparse_parts` asks for the arrays that store it.
    """
    suffix = format_of(path)
    with file_errors("read", path):
        if suffix not in BINARY and path.is_folder():
            if is_zarr(path):
                return _zarr_entries(path)
            raise ValueError("it is a folder; name a file in it")
        with closing(path.open()) as file:
            match suffix:
                case ".npy":
                    return [npy_entry(path, file)]
                case ".npz":
                    return npz_entries(path, file, sparse_parts)
                case ".safetensors":
                    return safetensors_entries(path, file)
        raise ValueError(f"it is no {', '.join(BINARY[:-1])} or {BINARY[-1]} file")


def _zarr_entries(path: FilePath) -> list[Entry]:
    try:
        from ndwire._formats.zarr_folders import zarr_entries
    except ModuleNotFoundError:
        why = "Zarr needs the storage extra: pip install 'ndwire[storage]'"
        raise error("MISSING_EXTRA", f"cannot read {str(path)!r}: {why}") from None
    return zarr_entries(path)


def find_tensor(path: FilePath, name: str | None) -> Entry:
    """Finds a tensor by its name in a file, a Zarr folder or a shard index.

    A file that holds one tensor needs no name.
    """
    if format_of(path) == ".json":
        shards = weight_map(path)
        with file_errors("read", path):
            if name is None:
                raise _ambiguous(list(shards))
            if name not in shards:
                raise ValueError(unknown("tensor", name, shards))
        path = join(path.parent, shards[name])
    return pick(path, tensors_in(path, sparse_parts=name is not None), name)


def pick(path: FilePath, entries: Sequence[Entry], name: str | None) -> Entry:
    """Returns a file's entry with that name, or its only entry if no name is given."""
    if name is None and len(entries) == 1:
        return entries[0]
    by_name = {entry.name or "": entry for entry in entries}
    with file_errors("read", path):
        if name is None:
            raise _ambiguous(list(by_name))
        if name not in by_name:
            raise ValueError(unknown("tensor", name, by_name))
    return by_name[name]


def _ambiguous(names: list[str]) -> ValueError:
    return ValueError(f"it holds {len(names)} tensors, {quote(names[:8])}; pick one with FILE:NAME")


def parts_of(text: str) -> tuple[str, ...]:
    """Splits a relative path at its slashes. Raises if it could lead out of its root."""
    parts = tuple(part for part in text.split("/") if part not in ("", "."))
    if text.startswith("/") or ".." in parts or "\0" in text or "://" in text or not parts:
        why = "must be a mount's name and then a path inside it, with no '..'"
        raise error("BAD_ARGUMENT", f"{quote(text)} {why}")
    return parts


def split_key(root: FilePath, key: str) -> tuple[tuple[str, ...], str | None]:
    """Splits `FILE:NAME` into the parts of a path under `root`, and a tensor's name or None.

    A file that has the colon in its own name comes first.
    """
    if ":" not in key or "://" in key:
        return parts_of(key), None
    if match := FILE_AND_NAME.fullmatch(key):
        file, name = match.groups()
    else:
        file, _, name = key.partition(":")
    parts = parts_of(file)
    with file_errors("read", path := join(root, parts)):
        is_whole = ".." not in key.split("/") and exists(join(root, parts_of(key)))
        # A Zarr group needs no suffix.
        if is_whole or not (match or (path.is_folder() and is_zarr(path))):
            return parts_of(key), None
    return parts, name
