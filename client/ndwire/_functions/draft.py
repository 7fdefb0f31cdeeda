"""What a source becomes before it is published, and the example that it is made for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ndwire._arguments import Operand
from ndwire._arrays.values import Value
from ndwire.errors import quote
from ndwire.ops.spec import invalid
from ndwire.v1 import function_pb2


class Draft(NamedTuple):
    """A function that is ready to send."""

    source: function_pb2.GraphSource | bytes
    """A graph, or an ONNX model without its large tensors."""
    tensors: Mapping[str, Operand | Value]


def split_example(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the positional and the keyword arguments that an `example` stands for."""
    if example is None:
        raise invalid(
            "a Python function or a module needs example inputs, as in example=(x,), to give its "
            "inputs' dtypes and shapes"
        )
    if isinstance(example, Mapping):
        if not all(isinstance(name, str) for name in example):
            raise invalid(
                f"the example's keys must be the inputs' names, not {quote(list(example))}"
            )
        return (), dict(example)
    return tuple(example) if isinstance(example, tuple | list) else (example,), {}
