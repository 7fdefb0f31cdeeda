"""A caller's Python values as an op's inputs and attributes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ndwire._dlpack import from_dlpack
from ndwire.errors import Error, error, quote, within
from ndwire.graph.builder import check_count
from ndwire.ops.attributes import Attrs
from ndwire.ops.dtypes import DTYPES
from ndwire.ops.record import Op
from ndwire.ops.spec import Spec, invalid
from ndwire.wire.tensors import Array, is_supported, spec_of

_HINTS = {
    "O": " (it holds None, other objects, or integers that do not fit in 64 bits)",
    "U": " (it holds text)",
}


class Operand(NamedTuple):
    array: Array
    spec: Spec


def to_operand(value: Any, name: str, dtype: Any = None) -> Operand:
    """Views the value as an array where it can, and copies nothing but lists and other dtypes."""
    try:
        weak = isinstance(value, int | float | complex) and not isinstance(value, np.generic)
        array = _to_array(value, dtype)
        if not is_supported(array.dtype):
            hint = _HINTS.get(array.dtype.kind, "")
            raise error(
                "BAD_TENSOR",
                f"the dtype {array.dtype} cannot be sent{hint}; use one of {', '.join(DTYPES)}",
            )
        return Operand(array, spec_of(array, weak))
    except Error as cause:
        raise within(name, cause) from None
    except (TypeError, ValueError, BufferError, RuntimeError, OverflowError) as cause:
        raise error("BAD_TENSOR", f"{name}: cannot be read as an array: {cause}") from None


def _to_array(value: Any, dtype: Any) -> Array:
    if isinstance(value, np.ndarray):
        if hasattr(value, "mask"):
            raise error("BAD_TENSOR", "a masked array would lose its mask; fill it first")
    elif hasattr(value, "__dlpack__"):
        value = from_dlpack(value)
    return np.asarray(value, dtype)


def device_name(device: object) -> str:
    if device is not None and not (isinstance(device, str) and device.isascii()):
        raise invalid(f'device must be a name such as "cpu" or "cuda:0", not {quote(device)}')
    return device or ""


def name_list(value: str | Sequence[str], argument: str) -> tuple[str, ...]:
    names = (value,) if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(
        isinstance(name, str) and name.isascii() for name in names
    ):
        raise invalid(f"{argument} must be a name or a list of names, not {quote(value)}")
    if not names or len(set(names)) < len(names):
        raise invalid(f"{argument} must give at least one name, each once, not {quote(value)}")
    return tuple(names)


def split_arguments(
    op: Op, positional: Sequence[Any], named: Mapping[str, Any]
) -> tuple[Op, dict[str, Any], Attrs]:
    """The op with a port for each input, the inputs that were given, and the attributes."""
    if op.is_variadic:
        op = op.taking(len(positional) + sum(name[-1:].isdigit() for name in named))
    try:
        check_count(op, len(positional))
        given = dict(zip(op.input_names, positional, strict=False))
        for name in op.input_names:
            if name in named:
                if name in given:
                    raise invalid(f"the input {name} is given both by position and by name")
                given[name] = named[name]
        return op, given, op.coerce({name: v for name, v in named.items() if name not in given})
    except Error as cause:
        raise within(op.name, cause) from None
