"""Writes tensors to .npy, .npz, .safetensors and .json files."""

import json
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.numpy

from ndwire._formats.diagnosis import ARCHIVES, FORMATS, file_errors, format_of
from ndwire.errors import quote
from ndwire.ops.dtypes import BFLOAT16, kind
from ndwire.wire.tensors import Array


def to_json(arrays: Mapping[str, Array]) -> str:
    """Formats arrays as JSON: one as nested lists, and several as an object by name."""
    lists = {name: to_lists(array) for name, array in arrays.items()}
    return json.dumps(lists if len(lists) > 1 else next(iter(lists.values())))


def to_lists(array: Array) -> Any:
    """Converts an array to nested lists for JSON.

    A complex number becomes `[re, im]`, and a non-finite one "nan", "inf" or "-inf".
    """
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], axis=-1)
    if kind(array.dtype) != "f":
        return array.tolist()
    doubles = array.astype(np.float64)
    non_finite = ~np.isfinite(doubles)
    values = doubles.astype(object)
    values[non_finite] = doubles[non_finite].astype(str)
    return values.tolist()


def check_destination(path: Path, count: int) -> None:
    """Raises if `write_file` could not write `count` arrays there, before any work is done."""
    with file_errors("write", path):
        if format_of(path) not in FORMATS:
            raise ValueError(f"its name must end in one of {', '.join(FORMATS)}")
        if format_of(path) == ".npy" and count > 1:
            raise ValueError(f".npy holds one of the {count} outputs; use .npz, or --outputs")
        if not path.parent.is_dir():
            raise ValueError("its folder does not exist")


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Gives a temporary path to write, and moves it over `path` if the `with` block succeeds."""
    with file_errors("write", path), tempfile.TemporaryDirectory(dir=path.parent) as folder:
        temporary = Path(folder, f"draft{format_of(path)}")
        yield temporary
        temporary.replace(path)


def _write_npy(file: IO[bytes], array: Array, form: str) -> None:
    if array.dtype == BFLOAT16:
        raise ValueError(f"{form} cannot name bfloat16; use .safetensors")
    np.lib.format.write_array(file, array, allow_pickle=False)


def _distinct(arrays: Iterable[tuple[str, Array]]) -> Iterator[tuple[str, Array]]:
    """Passes named arrays through, and raises for a name that an archive cannot hold."""
    seen = {"__metadata__"}
    for name, array in arrays:
        if name in seen or "\0" in name:
            raise ValueError(f"the name {quote(name)} repeats, or is one that it cannot hold")
        seen.add(name)
        yield name, array


def write_archive(path: Path, arrays: Iterable[tuple[str, Array]]) -> None:
    """Writes named arrays to a .npz or .safetensors file.

    A .npz is written an array at a time, but a .safetensors file is built whole in memory.
    """
    with atomic_write(path) as temporary:
        if format_of(path) == ".safetensors":
            # Its own `save_file` ignores the umask.
            temporary.write_bytes(safetensors.numpy.save(dict(_distinct(arrays))))
            return
        with zipfile.ZipFile(temporary, "w") as archive:
            for name, array in _distinct(arrays):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    _write_npy(member, array, ".npz")


def write_file(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes arrays in the format that the path's suffix names."""
    if format_of(path) in ARCHIVES:
        write_archive(path, arrays.items())
        return
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        if format_of(path) == ".npy":
            _write_npy(file, next(iter(arrays.values())), ".npy")
        else:
            file.write(f"{to_json(arrays)}\n".encode())
