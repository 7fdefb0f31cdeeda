"""Lists the tensors of .npy and .npz files."""

import io
import math
import zipfile
from functools import lru_cache
from tokenize import TokenError
from typing import NamedTuple

import numpy as np

from ndwire._formats.dense import PLAIN, Dense, Region
from ndwire._formats.diagnosis import TRUNCATED
from ndwire._formats.entry import MAX_AXES, Entry, is_shape, unreadable_file, unreadable_tensor
from ndwire._formats.paths import File, FilePath, read_bytes
from ndwire._formats.zip_members import members_of, region_of
from ndwire.ops.dtypes import Dtype
from ndwire.ops.spec import Shape

_MAGIC = np.lib.format.MAGIC_PREFIX
_NO_HEADER = "it has no header like those that numpy.save writes"
_OBJECTS = (
    "holds pickled Python objects, which are never loaded; save it as an array of numbers, or "
    "each of its parts as one"
)
_USUAL_HEADER_BYTES = 128
# NumPy's own limit, and the bytes before the text.
_MAX_HEADER_BYTES = 10_000 + 12
_SPARSE_MEMBERS = {"format", "shape", "data"}
_SPARSE_INDICES = {"indptr", "row", "coords", "offsets"}


class _UnknownDtype(ValueError):
    """NumPy writes some dtypes of other packages under names that it cannot read back."""


class _Header(NamedTuple):
    shape: Shape
    is_fortran: bool
    dtype: Dtype
    start: int
    """The offset of the elements."""

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize


def _read_head(file: File, region: Region, size: int) -> bytes:
    """Reads the bytes of a .npy header, or as many of them as the region's `size` allows."""
    with region.reading(file, lambda: None) as read_into:
        head = bytearray(min(size, _USUAL_HEADER_BYTES))
        read_into(0, memoryview(head))
        text = 10 if head[6:8] == b"\1\0" else 12
        length = text + int.from_bytes(head[8:text], "little")
        if not head.startswith(_MAGIC) or length > _MAX_HEADER_BYTES:
            return b""
        if rest := bytearray(max(0, min(size, length) - len(head))):
            read_into(len(head), memoryview(rest))
    return bytes((head + rest)[:length])


# Parsing takes longer than opening and reading, and a folder's files often have one header.
@lru_cache(256)
def _parse(head: bytes) -> _Header:
    if not head:
        raise ValueError(_NO_HEADER)
    file = io.BytesIO(head)
    try:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(file)
    except (ValueError, TypeError, TokenError, SyntaxError, RecursionError, MemoryError) as cause:
        if str(cause).startswith("descr"):
            raise _UnknownDtype(
                "has a dtype that NumPy does not know; save it as another"
            ) from None
        raise ValueError(TRUNCATED if str(cause).startswith("EOF") else _NO_HEADER) from None
    if not is_shape(shape) or dtype.subdtype:
        raise ValueError(_NO_HEADER)
    return _Header(shape, is_fortran, dtype, file.tell())


def _entry(path: FilePath, name: str | None, file: File, header: _Header, region: Region) -> Entry:
    shape, is_fortran, dtype, start = header
    if dtype.hasobject:
        return unreadable_tensor(path, name, shape, _OBJECTS)
    if dtype == np.dtype("V2"):
        why = "has a dtype with no name, as when bfloat16 is saved here; use .safetensors"
        return unreadable_tensor(path, name, shape, why)
    source = Dense(start, dtype, is_fortran, region)
    return Entry(path, name, dtype.newbyteorder("="), shape, file.version, source)


def npy_entry(path: FilePath, file: File) -> Entry:
    """Describes the array in a .npy file."""
    if file.size < len(_MAGIC):
        raise ValueError(TRUNCATED)
    try:
        header = _parse(_read_head(file, PLAIN, file.size))
    except _UnknownDtype as cause:
        return unreadable_tensor(path, name=None, shape=None, why=str(cause))
    if header.dtype.hasobject:
        return unreadable_file(path, header.shape, f"it {_OBJECTS}")
    if header.end > file.size:
        return unreadable_file(path, header.shape, TRUNCATED)
    if read_bytes(file, header.end, len(_MAGIC)) == _MAGIC:
        why = "it holds several arrays, one after another; save them with numpy.savez"
        return unreadable_file(path, header.shape, why)
    return _entry(path, None, file, header, PLAIN)


def npz_entries(path: FilePath, file: File, sparse_parts: bool) -> list[Entry]:
    """Describes each array in a .npz archive, from its member's header."""
    found = members_of(file)
    # If a name repeats, its last member counts, as in `numpy.load`.
    members = {each.filename[:-4]: each for each in found if each.filename.endswith(".npy")}
    if found and not members:
        raise ValueError("it holds no .npy members")
    if not sparse_parts and members.keys() >= _SPARSE_MEMBERS and members.keys() & _SPARSE_INDICES:
        why = (
            "it is a SciPy sparse matrix, and only dense arrays are taken; save "
            "scipy.sparse.load_npz(file).toarray() with numpy.save"
        )
        lengths = _member_entry(path, "shape", file, members["shape"])
        is_short = (
            lengths.dtype in (np.int32, np.int64) and math.prod(lengths.shape or ()) <= MAX_AXES
        )
        shape = tuple(lengths.read().ravel().tolist()) if is_short else None
        return [unreadable_file(path, shape, why)]
    return [_member_entry(path, name, file, member) for name, member in members.items()]


def _member_entry(path: FilePath, name: str, file: File, member: zipfile.ZipInfo) -> Entry:
    region = region_of(file, member)
    head = _read_head(file, region, member.file_size)
    try:
        header = _parse(head)
    except ValueError as cause:
        why = str(cause) if isinstance(cause, _UnknownDtype) else "is no NumPy array"
        return unreadable_tensor(path, name, shape=None, why=why)
    if header.end > member.file_size and not header.dtype.hasobject:
        return unreadable_tensor(path, name, header.shape, "has fewer bytes than its shape needs")
    return _entry(path, name, file, header, region)
