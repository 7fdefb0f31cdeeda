"""Tensors in .npy, .npz, .safetensors and .json files."""

import json
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from ndwire.errors import InvalidArgument, quote, unknown
from ndwire.ops.dtypes import BFLOAT16, kind
from ndwire.wire.tensors import Array

FORMATS = (".npy", ".npz", ".safetensors", ".json")
ARCHIVES = (".npz", ".safetensors")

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
def _naming(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except _FILE_ERRORS as cause:
        why = getattr(cause, "strerror", None) or str(cause)
        if "allow_pickle" in why or "Python objects" in why:
            why = "it holds pickled Python objects, which are never loaded"
        raise InvalidArgument(f"cannot {verb} {str(path)!r}: {why}") from None


def format_of(path: Path) -> str:
    return path.suffix.lower()


def tensor_names(path: Path) -> list[str]:
    """The tensors in an archive."""
    with _naming("read", path):
        if format_of(path) == ".npz":
            with zipfile.ZipFile(path) as archive:
                return [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
        with safetensors.safe_open(path, "numpy") as checkpoint:
            return list(checkpoint.keys())


def read_tensor(path: Path, name: str) -> Array:
    """One tensor of an archive. The others are not read."""
    names = tensor_names(path)
    with _naming("read", path):
        if name not in names:
            raise ValueError(unknown("tensor", name, names))
        if format_of(path) == ".npz":
            with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as member:
                return _named_dtype(np.lib.format.read_array(member))
        with safetensors.safe_open(path, "numpy") as checkpoint:
            try:
                tensor: Array = checkpoint.get_tensor(name)
            except (AttributeError, TypeError):
                dtype = checkpoint.get_slice(name).get_dtype()
                raise ValueError(f"{quote(name)} is {dtype}, which is not supported") from None
        return tensor


def read_file(path: Path) -> Any:
    """A .npy file's array, or a .json file's number or lists."""
    with _naming("read", path):
        if format_of(path) == ".json":
            return from_json(path.read_bytes())
        with path.open("rb") as file:
            return _named_dtype(np.lib.format.read_array(file))


def _named_dtype(array: Array) -> Array:
    if array.dtype == np.dtype("V2"):
        raise ValueError("its dtype has no name, as when bfloat16 is saved here; use .safetensors")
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
    lists = {name: _plain(array) for name, array in arrays.items()}
    return json.dumps(lists if len(lists) > 1 else next(iter(lists.values())))


def _plain(array: Array) -> Any:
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
    with _naming("write", path):
        if format_of(path) not in FORMATS:
            raise ValueError(f"its name must end in one of {', '.join(FORMATS)}")
        if format_of(path) == ".npy" and count > 1:
            raise ValueError(f".npy holds one of the {count} outputs; use .npz, or --outputs")
        if not path.parent.is_dir():
            raise ValueError("its folder does not exist")


def write_file(path: Path, arrays: Mapping[str, Array]) -> None:
    """Replaces the file whole, or not at all."""
    form = format_of(path)
    with _naming("write", path), tempfile.TemporaryDirectory(dir=path.parent) as folder:
        if form in (".npy", ".npz") and any(a.dtype == BFLOAT16 for a in arrays.values()):
            raise ValueError(f"{form} cannot name bfloat16; use .safetensors")
        draft = Path(folder, f"draft{form}")
        if form == ".npy":
            np.save(draft, next(iter(arrays.values())))
        elif form == ".npz":
            np.savez(draft, allow_pickle=False, **arrays)
        elif form == ".safetensors":
            # Its own `save_file` ignores the umask.
            draft.write_bytes(safetensors.numpy.save(dict(arrays)))
        else:
            draft.write_text(to_json(arrays) + "\n")
        draft.replace(path)
