"""Reads the tensors in .npy, .npz and .safetensors files. Nothing is ever unpickled."""

import json
import math
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, NamedTuple

import numpy as np

from ndwire.cli.formats import BINARY, file_errors, format_of
from ndwire.errors import InvalidArgument, quote
from ndwire.ops.dtypes import BFLOAT16, Dtype
from ndwire.ops.spec import Shape
from ndwire.wire.tensors import Array

_TRUNCATED = "it is truncated, as an incomplete download is; copy or download it again"
_OBJECTS = (
    "holds pickled Python objects, which are never loaded; save it as an array of numbers, or "
    "each of its parts as one"
)
_SAFETENSORS_DTYPES: dict[str, Dtype] = {
    "BOOL": np.dtype(bool),
    "BF16": BFLOAT16,
    "C64": np.dtype("<c8"),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
}
# The limit that the format sets.
_MAX_HEADER_BYTES = 100_000_000
_SPARSE_MEMBERS = {"format", "shape", "data"}
_SPARSE_INDICES = {"indptr", "row", "coords", "offsets"}


class Entry(NamedTuple):
    """A tensor in a file, as its header describes it."""

    path: Path
    name: str | None
    """Its name in an archive."""
    dtype: Dtype | None
    """Its dtype, or None if the tensor cannot be read."""
    shape: Shape | None
    """Its shape, or None if even its header cannot be read."""
    load: Callable[[], Array | InvalidArgument]

    def read(self) -> Array | InvalidArgument:
        """Reads the tensor.

        A fault of this tensor alone is returned, and one of the file is raised.
        """
        with file_errors("read", self.path):
            return self.load()


def tensors_in(path: Path, sparse_parts: bool = False) -> list[Entry]:
    """Lists a file's tensors from its headers, without reading their elements.

    A SciPy sparse matrix is refused, unless `sparse_parts` asks for the arrays that store it.
    """
    with file_errors("read", path):
        path.stat()
        match format_of(path):
            case ".npy":
                return [_npy(path)]
            case ".npz":
                return _npz(path, sparse_parts)
            case ".safetensors":
                return _safetensors(path)
        raise ValueError(f"it is no {', '.join(BINARY[:-1])} or {BINARY[-1]} file")


def _unreadable_tensor(path: Path, name: str | None, shape: Shape | None, why: str) -> Entry:
    """Makes the entry for a tensor that fails alone. Reading it returns the error."""
    subject = "it" if name is None else quote(name)
    failure = InvalidArgument(f"cannot read {str(path)!r}: {subject} {why}", "BAD_TENSOR")
    return Entry(path=path, name=name, dtype=None, shape=shape, load=lambda: failure)


def _unreadable_file(path: Path, shape: Shape, why: str) -> Entry:
    """Makes the entry for a file that cannot be read.

    It raises only when it is read, so that a filter can still leave it out.
    """

    def load() -> Array:
        raise ValueError(why)

    return Entry(path=path, name=None, dtype=None, shape=shape, load=load)


class _UnknownDtype(ValueError):
    """NumPy writes some dtypes of other packages under names that it cannot read back."""


def _header(file: IO[bytes]) -> tuple[Shape, bool, Dtype]:
    """Reads a .npy header: the shape, whether the order is Fortran's, and the dtype."""
    try:
        if np.lib.format.read_magic(file) == (1, 0):
            return np.lib.format.read_array_header_1_0(file)
        return np.lib.format.read_array_header_2_0(file)
    except (ValueError, TokenError, SyntaxError) as cause:
        if str(cause).startswith("descr"):
            raise _UnknownDtype(
                "has a dtype that NumPy does not know; save it as another"
            ) from None
        if str(cause).startswith("EOF"):
            raise ValueError(_TRUNCATED) from None
        raise ValueError("it has no header like those that numpy.save writes") from None


def _numpy_entry(
    path: Path, name: str | None, dtype: Dtype, shape: Shape, load: Callable[[], Array]
) -> Entry:
    if dtype.hasobject:
        return _unreadable_tensor(path, name, shape, _OBJECTS)
    if dtype == np.dtype("V2"):
        why = "has a dtype with no name, as when bfloat16 is saved here; use .safetensors"
        return _unreadable_tensor(path, name, shape, why)
    return Entry(path=path, name=name, dtype=dtype, shape=shape, load=load)


def _npy(path: Path) -> Entry:
    """Describes the array in a .npy file. It is memory-mapped when it is read."""
    with path.open("rb") as file:
        try:
            shape, is_fortran, dtype = _header(file)
        except _UnknownDtype as cause:
            return _unreadable_tensor(path, name=None, shape=None, why=str(cause))
        if dtype.hasobject:
            return _unreadable_file(path, shape, f"it {_OBJECTS}")
        start = file.tell()
        end = file.seek(start + math.prod(shape) * dtype.itemsize)
        if end > path.stat().st_size:
            return _unreadable_file(path, shape, _TRUNCATED)
        if file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX:
            why = "it holds several arrays, one after another; save them with numpy.savez"
            return _unreadable_file(path, shape, why)

    def load() -> Array:
        return np.ndarray(shape, dtype, _map(path), start, order="F" if is_fortran else "C")

    return _numpy_entry(path, None, dtype, shape, load)


def _map(path: Path) -> Array:
    """Maps a file's bytes into memory, so that it may be larger than memory."""
    return np.memmap(path, np.uint8, "r")


def _npz(path: Path, sparse_parts: bool) -> list[Entry]:
    """Describes each array in a .npz archive, from its member's header."""
    try:
        # It stays open for as long as its entries are held.
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise ValueError(_TRUNCATED) from None
    # If a name repeats, its last member counts, as in `numpy.load`.
    members = {name[:-4]: name for name in archive.namelist() if name.endswith(".npy")}
    if archive.namelist() and not members:
        raise ValueError("it holds no .npy members")
    if not sparse_parts and members.keys() >= _SPARSE_MEMBERS and members.keys() & _SPARSE_INDICES:
        why = (
            "it is a SciPy sparse matrix, and only dense arrays are taken; save "
            "scipy.sparse.load_npz(file).toarray() with numpy.save"
        )
        return [_unreadable_file(path, tuple(_member(archive, "shape.npy").ravel().tolist()), why)]
    entries = []
    for name, member in members.items():
        with archive.open(member) as file:
            try:
                shape, _, dtype = _header(file)
            except ValueError as cause:
                why = str(cause) if isinstance(cause, _UnknownDtype) else "is no NumPy array"
                entries.append(_unreadable_tensor(path, name, shape=None, why=why))
                continue
        entries.append(_numpy_entry(path, name, dtype, shape, partial(_member, archive, member)))
    return entries


def _member(archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(name) as member:
        return np.lib.format.read_array(member, allow_pickle=False)


def _safetensors(path: Path) -> list[Entry]:
    """Lists the tensors of a .safetensors file.

    It parses the header itself, since the library refuses a whole file for one unknown dtype.
    """
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > _MAX_HEADER_BYTES:
            raise ValueError("it does not start as a safetensors file does")
        if (size := path.stat().st_size - 8 - length) < 0:
            raise ValueError(_TRUNCATED)
        try:
            header = dict(json.loads(file.read(length)))
        except (ValueError, TypeError):
            raise ValueError("its header is damaged; copy or download it again") from None
    header.pop("__metadata__", None)
    described = {name: _description(name, header[name]) for name in sorted(header)}
    filled = 0
    for start, end in sorted(span for _, _, span in described.values()):
        if start != filled:
            raise ValueError(
                "its header is damaged: its tensors overlap, or have gaps between them"
            )
        filled = end
    if filled != size:
        raise ValueError(_TRUNCATED if filled > size else "it has more bytes than its header says")

    def load(dtype: Dtype, shape: Shape, start: int) -> Array:
        return np.ndarray(shape, dtype, _map(path), 8 + length + start)

    return [
        Entry(
            path=path, name=name, dtype=dtype, shape=shape, load=partial(load, dtype, shape, start)
        )
        if (dtype := _SAFETENSORS_DTYPES.get(code)) is not None
        else _unreadable_tensor(
            path, name, shape, f"is {quote(code)[1:-1]}, which is not supported"
        )
        for name, (code, shape, (start, _)) in described.items()
    ]


def _description(name: str, fields: Any) -> tuple[str, Shape, tuple[int, int]]:
    """Checks one tensor's fields in a safetensors header, and returns its dtype, shape and span."""
    match fields:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [start, end]} if all(
            type(n) is int and n >= 0 for n in (*shape, start, end)
        ):
            dtype = _SAFETENSORS_DTYPES.get(code)
            if start <= end and (dtype is None or end - start == math.prod(shape) * dtype.itemsize):
                return code, tuple(shape), (start, end)
    raise ValueError(f"its header is damaged, at the tensor {quote(name)}")
