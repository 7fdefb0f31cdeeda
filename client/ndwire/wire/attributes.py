"""Attributes to and from messages."""

from collections.abc import Mapping

from ndwire.errors import error, quote
from ndwire.ops.dtypes import Dtype
from ndwire.v1 import graph_pb2
from ndwire.wire.tensors import decode_dtype, encode_dtype, read_scalar, write_scalar


def write_attribute(
    message: graph_pb2.Attribute, value: complex | str | tuple[int, ...] | Dtype
) -> None:
    """Writes an attribute's value into the field of the message that suits its type."""
    if isinstance(value, bool):
        message.bool_value = value
    elif isinstance(value, int) and value < 2**63:
        message.int_value = value
    elif isinstance(value, float):
        message.float_value = value
    elif isinstance(value, int | complex):
        write_scalar(message.scalar, value)
    elif isinstance(value, str):
        message.text = value
    elif isinstance(value, tuple):
        message.ints.SetInParent()
        message.ints.values.extend(value)
    else:
        message.dtype = encode_dtype(value)


def read_attributes(messages: Mapping[str, graph_pb2.Attribute]) -> dict[str, object]:
    """Converts attribute messages to Python values. They are not yet checked against an op."""
    attrs: dict[str, object] = {}
    for name in messages:
        message = messages[name]
        match message.WhichOneof("value"):
            case None:
                raise error("BAD_ARGUMENT", f"the attribute {quote(name)} has no value")
            case "ints":
                attrs[name] = message.ints.values[:]
            case "dtype":
                attrs[name] = decode_dtype(message.dtype)
            case "scalar":
                attrs[name] = read_scalar(message.scalar).item()
            case field:
                attrs[name] = getattr(message, field)
    return attrs
