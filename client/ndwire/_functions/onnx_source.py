"""Reads an ONNX model and its external weights, and takes its large tensors out to send apart."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError, EncodeError

from ndwire._arguments import Operand
from ndwire._functions.draft import Draft
from ndwire._functions.packages import require
from ndwire.errors import Error, format_size, quote, within
from ndwire.ops.dtypes import DTYPES, Dtype
from ndwire.ops.spec import Spec, invalid
from ndwire.wire.tensors import Array

# Smaller tensors stay in the model, since they may be the shapes and axes of its nodes.
LARGE_BYTES = 16 << 10
_MAX_MODEL_BYTES = 2**31 - 1
_TOO_LARGE = "an ONNX file holds less than 2 GiB; save larger weights as external data"
_DTYPES = {"FLOAT": DTYPES["float32"], "DOUBLE": DTYPES["float64"]} | {
    name.upper(): dtype for name, dtype in DTYPES.items()
}


def read_model(source: str | os.PathLike[str] | bytes | bytearray | memoryview) -> Draft:
    """Reads a model from a path or from its bytes. Only with a path may it name other files."""
    onnx = require("onnx", "publishing an ONNX model")
    if isinstance(source, bytes | bytearray | memoryview):
        return split_model(_parse(onnx, bytes(source)), None)
    path = Path(source)
    try:
        if not path.is_file():
            raise invalid("it is a folder, not a model's file" if path.is_dir() else "no such file")
        if path.stat().st_size > _MAX_MODEL_BYTES:
            raise invalid(f"it takes {format_size(path.stat().st_size)}, but {_TOO_LARGE}")
        return split_model(_parse(onnx, path.read_bytes()), _Folder(path))
    except OSError as cause:
        raise invalid(f"{quote(str(path))}: {cause.strerror}") from None
    except Error as cause:
        raise within(quote(str(path)), cause) from None


def is_model_message(source: Any) -> bool:
    """Says whether it is an `onnx.ModelProto`, without importing ONNX."""
    onnx = sys.modules.get("onnx")
    return onnx is not None and isinstance(source, onnx.ModelProto)


def _parse(onnx: Any, data: bytes) -> Any:
    if len(data) > _MAX_MODEL_BYTES:
        raise invalid(f"the model takes {format_size(len(data))}, but {_TOO_LARGE}")
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        raise invalid("this is not an ONNX model, or it is truncated") from None
    if not model.HasField("graph"):
        raise invalid("this is not an ONNX model, or it is truncated: it has no graph")
    return model


class _Folder:
    """The files that a model may name: those in its own folder, and below."""

    def __init__(self, model: Path) -> None:
        self._path = model.parent.resolve()
        self._blobs = (
            (model.parent / model.readlink()).parent.resolve() if model.is_symlink() else None
        )
        """In a Hugging Face cache, the folder into which the model and its weights are linked."""
        self._files: dict[str, Array] = {}

    def contents(self, location: str) -> Array:
        """Maps a file's bytes into memory, so that they are read only as they are sent."""
        if location not in self._files:
            self._files[location] = self._map(location)
        return self._files[location]

    def _map(self, location: str) -> Array:
        what, relative = f"its file {quote(location)}", Path(location)
        if relative.anchor or ".." in relative.parts or "\0" in location:
            raise invalid(f"{what} is outside the model's folder")
        path = Path(os.path.realpath(self._path / relative))
        if not (path.is_relative_to(self._path) or self._is_blob(path)):
            raise invalid(f"{what} is a link that leads outside the model's folder")
        try:
            if not path.is_file():
                raise invalid(f"{what} is missing from the model's folder")
            if not path.stat().st_size:
                return np.empty(0, np.uint8)
            return np.asarray(np.memmap(path, np.uint8, "r"))
        except OSError as cause:
            raise invalid(f"{what} cannot be read: {cause.strerror}") from None

    def _is_blob(self, path: Path) -> bool:
        if not (blobs := self._blobs):
            return False
        # A repository's blob may in turn be a link into a store that the whole cache shares.
        return path.parent == blobs or path.parent.parent == blobs.parent.parent / "blobs"


def split_model(model: Any, folder: _Folder | None) -> Draft:
    """Takes the large initializers out of a `ModelProto`, and brings other external tensors in."""
    tensors = {}
    for tensor in model.graph.initializer:
        spec = _spec(tensor)
        if spec and spec.nbytes >= LARGE_BYTES and tensor.name not in tensors:
            if _is_external(tensor):
                data = _external_bytes(tensor, folder)
            elif len(raw := tensor.raw_data) == spec.nbytes:
                data = np.frombuffer(raw, np.uint8)
            else:
                continue
            tensors[tensor.name] = Operand(data.view(spec.dtype).reshape(spec.shape), spec)
            mark_external(tensor)
        else:
            _bring_in(tensor, folder)
    for tensor in _other_tensors(model):
        _bring_in(tensor, folder)
    try:
        return Draft(model.SerializeToString(), tensors)
    except (EncodeError, ValueError) as cause:
        raise invalid(f"the model is too large without its initializers: {cause}") from None


def mark_external(tensor: Any) -> None:
    """Empties a `TensorProto` whose elements are sent apart, under its name."""
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = tensor.EXTERNAL


def _is_external(tensor: Any) -> bool:
    return bool(tensor.data_location == tensor.EXTERNAL)


def _dtype(tensor: Any) -> Dtype | None:
    known = tensor.data_type in tensor.DataType.values()
    return _DTYPES.get(tensor.DataType.Name(tensor.data_type)) if known else None


def _spec(tensor: Any) -> Spec | None:
    """Gives a tensor's spec, or None for a dtype that the server will refuse."""
    try:
        return None if (dtype := _dtype(tensor)) is None else Spec(dtype, tensor.dims)
    except Error as cause:
        raise within(f"the tensor {quote(tensor.name)}", cause) from None


def _bring_in(tensor: Any, folder: _Folder | None) -> None:
    if _is_external(tensor):
        # Without its elements, the server still names an unsupported dtype with all else it lacks.
        if _spec(tensor):
            tensor.raw_data = _external_bytes(tensor, folder).tobytes()
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


def _external_bytes(tensor: Any, folder: _Folder | None) -> Array:
    """Finds an external tensor's bytes, and checks its offset and length."""
    entries, dtype = {each.key: each.value for each in tensor.external_data}, _dtype(tensor)
    assert dtype is not None
    size, location = math.prod(tensor.dims) * dtype.itemsize, entries.get("location", "")
    try:
        if folder is None:
            raise invalid(f"it is in the file {quote(location)}, so publish the model by its path")
        if not location or not isinstance(location, str):
            raise invalid("it is external, but names no file")
        offset, length = _count(entries, "offset", 0), _count(entries, "length", size)
        if length != size:
            raise invalid(
                f"{dtype}{list(tensor.dims)} takes {size} bytes, but its length is {length}"
            )
        contents = folder.contents(location)
        if offset + size > len(contents):
            raise invalid(
                f"its file {quote(location)} is truncated: it has {len(contents)} bytes, and the "
                f"tensor ends at {offset + size}"
            )
    except Error as cause:
        raise within(f"the tensor {quote(tensor.name)}", cause) from None
    return contents[offset : offset + size]


def _count(entries: dict[str, str], key: str, default: int) -> int:
    text = entries.get(key, str(default))
    if not (text.isascii() and text.isdigit() and len(text) <= 20):
        raise invalid(f"its {key} must be a number of bytes, not {quote(text)}")
    return int(text)


def _other_tensors(model: Any) -> Iterator[Any]:
    """Yields every tensor but the main graph's initializers: those in attributes and subgraphs."""
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    sparse = list(model.graph.sparse_initializer)
    while nodes:
        for attribute in nodes.pop().attribute:
            yield from (attribute.t, *attribute.tensors)
            sparse += [attribute.sparse_tensor, *attribute.sparse_tensors]
            for graph in (attribute.g, *attribute.graphs):
                yield from graph.initializer
                nodes += graph.node
                sparse += graph.sparse_initializer
    for each in sparse:
        yield from (each.values, each.indices)
