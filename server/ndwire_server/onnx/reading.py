"""Parses a model and decodes its tensors, without opening any path that it names."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from ndwire.errors import Error, error, quote
from ndwire.ops.dtypes import DTYPES, Dtype
from ndwire.ops.spec import Spec
from ndwire.wire.tensors import Array
from ndwire_server.onnx.limits import MAX_FIELDS, MAX_MODEL_BYTES, MAX_NESTING

ELEMENT_TYPES: dict[int, Dtype] = {
    TensorProto.DataType.Value(
        {"float32": "FLOAT", "float64": "DOUBLE"}.get(name, name.upper())
    ): dtype
    for name, dtype in DTYPES.items()
}
"""Our dtypes, by ONNX's numbers for them."""

_VARINT, _LENGTH, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
# A graph holds a node, which holds an attribute, which holds the next graph.
_MAX_MESSAGE_DEPTH = 3 * MAX_NESTING + 8


def malformed(message: str) -> Error:
    return error("BAD_MODEL", message)


def unsupported(message: str) -> Error:
    return error("UNSUPPORTED_MODEL", message)


def too_large(message: str) -> Error:
    return error("MODEL_LIMIT", message)


def parse(data: bytes | bytearray | memoryview) -> ModelProto:
    """Parses a model, once it is known not to swell into too many objects."""
    view = memoryview(data).cast("B")
    if len(view) > MAX_MODEL_BYTES:
        raise too_large("the model passes protobuf's 2 GiB; keep its weights as external data")
    try:
        _count_fields(view, ModelProto.DESCRIPTOR, MAX_FIELDS, 0)
        model = ModelProto.FromString(view)  # type: ignore[arg-type]
    except (DecodeError, IndexError, KeyError):
        raise malformed("the model is truncated, or is not in ONNX's binary format") from None
    if not model.HasField("graph") or not model.opset_import:
        raise malformed("the model is truncated or empty: it needs a graph and an opset")
    return model


def _varint(view: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte, at = view[at], at + 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
    raise DecodeError


def _count_fields(view: memoryview, message: Any, allowed: int, depth: int) -> int:
    """Walks a message's encoding, and returns how many more fields are allowed after it."""
    if depth > _MAX_MESSAGE_DEPTH:
        raise too_large(f"the model's subgraphs nest more than {MAX_NESTING} deep")
    at, fields = 0, message.fields_by_number
    while at < len(view) and (allowed := allowed - 1) >= 0:
        tag, at = _varint(view, at)
        if tag & 7 == _VARINT:
            _, at = _varint(view, at)
        elif tag & 7 != _LENGTH:
            at += _FIXED_BYTES[tag & 7]
        else:
            size, start = _varint(view, at)
            if (at := start + size) > len(view):
                raise DecodeError
            field = fields.get(tag >> 3)
            if field and field.message_type:
                allowed = _count_fields(view[start:at], field.message_type, allowed, depth + 1)
            elif field and field.name in ("ints", "dims", "floats"):
                # Each of these packed numbers becomes a Python object.
                allowed -= size // (4 if field.name == "floats" else 1)
    if allowed < 0:
        raise too_large(f"the model has more than {MAX_FIELDS:,} protobuf fields")
    return allowed


def type_name(code: int) -> str:
    """Names one of ONNX's element types."""
    known = code in TensorProto.DataType.values()
    return TensorProto.DataType.Name(code).lower() if known else f"number {code}"


def is_stored(tensor: TensorProto) -> bool:
    """Says whether a tensor's elements are kept apart from the model."""
    return tensor.data_location == TensorProto.EXTERNAL


def stored_name(tensor: TensorProto) -> str:
    """Gives the name that `prepare` stored a tensor under, in place of its path."""
    return tensor.external_data[0].value


def stored_names(model: ModelProto) -> set[str]:
    return {stored_name(tensor) for tensor in all_tensors(model) if is_stored(tensor)}


def spec_of(tensor: TensorProto) -> Spec:
    return Spec(ELEMENT_TYPES[tensor.data_type], tensor.dims)


def elements(tensor: TensorProto) -> Array:
    """Decodes a tensor that the model itself holds."""
    # ONNX would open the path that it names.
    assert not is_stored(tensor)
    spec = spec_of(tensor)
    try:
        array = onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, NotImplementedError):
        raise malformed(f"the tensor {quote(tensor.name)} lacks the elements of {spec}") from None
    # Any byte but 0 is true, and kernels count on 1.
    return np.asarray(array.view(np.uint8) != 0) if spec.dtype.kind == "b" else array


def attribute_value(attribute: AttributeProto) -> Any:
    """Converts an attribute to a number, text, a list of those, or the message that it holds."""
    if attribute.type == AttributeProto.STRING:
        return attribute.s.decode(errors="replace")
    if attribute.type == AttributeProto.STRINGS:
        return [each.decode(errors="replace") for each in attribute.strings]
    return onnx.helper.get_attribute_value(attribute)


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (each.g for each in node.attribute if each.HasField("g"))


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Yields nodes, and all those in their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Yields a model's initializers and tensor attributes, wherever they are."""
    yield from model.graph.initializer
    for nodes in (model.graph.node, *[function.node for function in model.functions]):
        for node in all_nodes(nodes):
            yield from (each.t for each in node.attribute if each.HasField("t"))
            for graph in subgraphs(node):
                yield from graph.initializer
    for function in model.functions:
        yield from (each.t for each in function.attribute_proto if each.HasField("t"))


def domain_of(name: str) -> str:
    """Gives the default domain one name."""
    return "" if name == "ai.onnx" else name
