"""Tensors in .npy, .npz, .safetensors and .json files."""

import json
import math
import pickle
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, TypeAlias

import numpy as np
import safetensors
import safetensors.numpy

from ndwire.errors import Error, InvalidArgument, quote, unknown
from ndwire.ops.dtypes import BFLOAT16, kind
from ndwire.wire.tensors import Array

FORMATS = (".npy", ".npz", ".safetensors", ".json")
ARCHIVES = (".npz", ".safetensors")

_PICKLED = "it holds pickled Python objects, which are never loaded"
_FILE_ERRORS = (
    OSError,
    ValueError,
    EOFError,
    MemoryError,
    RecursionError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
    safetensors.SafetensorError,
)


@contextmanager
def naming(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except _FILE_ERRORS as cause:
        why = getattr(cause, "strerror", None) or str(cause)
        if "allow_pickle" in why or "Python objects" in why:
            why = _PICKLED
        if "not a zip file" in why:
            why = "it is truncated, or is not the zip file that NumPy writes"
        if "mmap length" in why:
            why = "it is truncated: it has fewer elements than its header says"
        raise InvalidArgument(f"cannot {verb} {str(path)!r}: {why}") from None


def format_of(path: Path) -> str:
    return path.suffix.lower()


Reader: TypeAlias = Callable[[], Array | InvalidArgument]
"""Reads a tensor, or returns the error if it is only that one's dtype that is not supported."""


def tensors_in(path: Path) -> Iterator[tuple[str | None, int, Reader]]:
    """Each tensor's name in an archive, its number of axes, and the means to read it just then."""
    with naming("read", path):
        if format_of(path) == ".npy":
            with path.open("rb") as file:
                shape = _shape(file)
            # It is mapped, so that a stack may be larger than memory.
            read = (
                partial(np.lib.format.open_memmap, path, "r")
                if math.prod(shape)
                else partial(np.load, path)
            )
            yield None, len(shape), partial(_guarded, path, read)
        elif format_of(path) == ".npz":
            with zipfile.ZipFile(path) as archive:
                if any(name.endswith(".pkl") for name in archive.namelist()):
                    raise ValueError(_PICKLED)
                for name in (each for each in archive.namelist() if each.endswith(".npy")):
                    with archive.open(name) as member:
                        shape = _shape(member)
                    yield (
                        name[:-4],
                        len(shape),
                        partial(_guarded, path, partial(_member, archive, name)),
                    )
        else:
            with safetensors.safe_open(path, "numpy") as checkpoint:
                for name in checkpoint.keys():  # noqa: SIM118
                    axes = len(checkpoint.get_slice(name).get_shape())
                    yield name, axes, partial(_guarded, path, partial(_entry, checkpoint, name))


class _Unsupported(ValueError):
    pass


def _shape(file: IO[bytes]) -> tuple[int, ...]:
    if file.read(1) == pickle.PROTO:
        raise ValueError(_PICKLED)
    file.seek(0)
    version = np.lib.format.read_magic(file)
    read = (
        np.lib.format.read_array_header_1_0
        if version == (1, 0)
        else np.lib.format.read_array_header_2_0
    )
    return read(file)[0]


def _member(archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(name) as member:
        return np.lib.format.read_array(member)


def _entry(checkpoint: Any, name: str) -> Array:
    try:
        tensor: Array = checkpoint.get_tensor(name)
    except (AttributeError, TypeError):
        dtype = checkpoint.get_slice(name).get_dtype()
        raise _Unsupported(f"{quote(name)} is {dtype}, which is not supported") from None
    return tensor


def _guarded(path: Path, read: Callable[[], Array]) -> Array | InvalidArgument:
    with naming("read", path):
        try:
            return _named_dtype(np.asarray(read()))
        except _Unsupported as cause:
            return InvalidArgument(f"cannot read {str(path)!r}: {cause}", "BAD_TENSOR")


def tensor_names(path: Path) -> list[str]:
    """The tensors in an archive."""
    return [name or "" for name, _, _ in tensors_in(path)]


def read_tensor(path: Path, name: str | None) -> Array:
    """One tensor of an archive, or a .npy file's. The others are not read."""
    for each, _, read in tensors_in(path):
        if each == name:
            if isinstance(tensor := read(), InvalidArgument):
                raise tensor
            return tensor
    with naming("read", path):
        raise ValueError(unknown("tensor", name or "", tensor_names(path)))


def read_file(path: Path) -> Any:
    """A .npy file's array, or a .json file's number or lists."""
    if format_of(path) != ".json":
        return read_tensor(path, None)
    with naming("read", path):
        return from_json(path.read_bytes())


def _named_dtype(array: Array) -> Array:
    if array.dtype == np.dtype("V2"):
        raise _Unsupported(
            "its dtype has no name, as when bfloat16 is saved here; use .safetensors"
        )
    return array


def from_json(text: str | bytes) -> Any:
    """A number or nested lists, with the words that `to_json` writes for NaN and inf."""

    def restore(value: Any) -> Any:
        if isinstance(value, list):
            return [restore(each) for each in value]
        return float(value) if value in ("nan", "inf", "-inf") else value

    return restore(json.loads(text))


def to_json(arrays: Mapping[str, Array]) -> str:
    """Nested lists, under the output names if there are several."""
    lists = {name: to_lists(array) for name, array in arrays.items()}
    return json.dumps(lists if len(lists) > 1 else next(iter(lists.values())))


def to_lists(array: Array) -> Any:
    """A complex number is `[re, im]`, and what JSON lacks is "nan", "inf" or "-inf"."""
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], axis=-1)
    if kind(array.dtype) != "f":
        return array.tolist()
    doubles = array.astype(np.float64)
    odd = ~np.isfinite(doubles)
    values = doubles.astype(object)
    values[odd] = doubles[odd].astype(str)
    return values.tolist()


def check_destination(path: Path, count: int) -> None:
    """Refuses, before any work is done, what `write_file` is sure to."""
    with naming("write", path):
        if format_of(path) not in FORMATS:
            raise ValueError(f"its name must end in one of {', '.join(FORMATS)}")
        if format_of(path) == ".npy" and count > 1:
            raise ValueError(f".npy holds one of the {count} outputs; use .npz, or --outputs")
        if not path.parent.is_dir():
            raise ValueError("its folder does not exist")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft to write, which then replaces the file whole, or not at all."""
    with naming("write", path), tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, f"draft{format_of(path)}")
        yield draft
        draft.replace(path)


def _write_npy(file: IO[bytes], array: Array, form: str) -> None:
    if array.dtype == BFLOAT16:
        raise ValueError(f"{form} cannot name bfloat16; use .safetensors")
    np.lib.format.write_array(file, array, allow_pickle=False)


def _distinct(arrays: Iterable[tuple[str, Array]]) -> Iterator[tuple[str, Array]]:
    seen = {"__metadata__"}
    for name, array in arrays:
        if name in seen or "\0" in name:
            raise ValueError(f"the name {quote(name)} repeats, or is one that it cannot hold")
        seen.add(name)
        yield name, array


def write_archive(path: Path, arrays: Iterable[tuple[str, Array]]) -> None:
    """A .npz is written an array at a time, but a .safetensors file has to be whole in memory."""
    with replacing(path) as draft:
        if format_of(path) == ".safetensors":
            # Its own `save_file` ignores the umask.
            draft.write_bytes(safetensors.numpy.save(dict(_distinct(arrays))))
            return
        with zipfile.ZipFile(draft, "w") as archive:
            for name, array in _distinct(arrays):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    _write_npy(member, array, ".npz")


def write_file(path: Path, arrays: Mapping[str, Array]) -> None:
    if format_of(path) in ARCHIVES:
        write_archive(path, arrays.items())
        return
    with replacing(path) as draft, draft.open("wb") as file:
        if format_of(path) == ".npy":
            _write_npy(file, next(iter(arrays.values())), ".npy")
        else:
            file.write(f"{to_json(arrays)}\n".encode())
