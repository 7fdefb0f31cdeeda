"""Converts a caller's Python values to an op's inputs and attributes."""

import operator
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from itertools import islice
from os import PathLike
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

_NUMBERS = int, float, complex, np.number
_MASKED = "a masked array would lose its mask; fill it first"
_SPARSE = "a SciPy sparse matrix cannot be sent; make it dense with .toarray()"
_HINTS = {
    "O": " (it holds None, other objects, or integers that do not fit in 64 bits)",
    "U": " (it holds text)",
}


class Operand(NamedTuple):
    """A local array that is ready to send, with its dtype and shape."""

    array: Array
    spec: Spec


def to_operand(value: Any, name: str, dtype: Any = None) -> Operand:
    """Converts an array, a list or a number to an `Operand`. `name` starts any error message.

    Arrays are viewed, not copied, unless `dtype` asks for a conversion.
    """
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
            raise error("BAD_TENSOR", _MASKED)
    elif hasattr(value, "__dlpack__"):
        value = from_dlpack(value)
    elif not isinstance(value, _NUMBERS) and dtype is None and (why := why_no_array(value)):
        raise error("BAD_TENSOR", why)
    return np.asarray(value, dtype)


def is_sparse(value: Any) -> bool:
    """Returns whether the value is a SciPy sparse matrix, without importing SciPy."""
    return any(kind.__module__.startswith("scipy.sparse") for kind in type(value).__mro__)


def why_no_array(value: Any) -> str | None:
    """Explains why a value, such as a path or a dict, is not an array, and what to pass instead.

    Returns None if it is not one of the usual mistakes.
    """
    if isinstance(value, list | tuple):
        # Only a list of arrays is searched, since a pass over a long list of numbers is slow.
        parts = value if value and hasattr(value[0], "shape") and value[0].shape else ()
        if any(isinstance(x, np.ndarray) and hasattr(x, "mask") for x in parts):
            return _MASKED
        return _SPARSE if parts and is_sparse(parts[0]) else None
    if is_sparse(value):
        return _SPARSE
    if isinstance(value, str | PathLike):
        text = str(value)
        return (
            f"the dtype {np.asarray(text).dtype} cannot be sent (it holds text, {quote(text)}); "
            "pass an array: numpy.load reads a file, and client.tensors.get gives a stored tensor"
        )
    if isinstance(value, Mapping) and not hasattr(value, "__array__"):
        return f"it is a mapping with the keys {quote(list(islice(value, 4)))}; pick one array"
    if isinstance(value, Iterator | Set):
        return f"it is a {type(value).__name__}; make a list or an array of it"
    return None


def check_integer(value: Any, what: str, least: int, most: int) -> int:
    with suppress(TypeError):
        if least <= (number := operator.index(value)) <= most:
            return number
    raise invalid(f"{what} must be an integer from {least} to {most}, not {quote(value)}")


def device_name(device: object) -> str:
    """Checks a `device=` argument, and returns its name, or "" for None."""
    if device is not None and not (isinstance(device, str) and device.isascii()):
        raise invalid(f'device must be a name such as "cpu" or "cuda:0", not {quote(device)}')
    return device or ""


def name_list(value: str | Sequence[str], argument: str) -> tuple[str, ...]:
    """Checks an argument that gives one name or several, and returns them as a tuple."""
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
    """Sorts a call's arguments into the op's inputs and its attributes.

    Returns the op, the given inputs by name, and the checked attributes. A variadic op comes back
    with one input for each tensor that was passed.
    """
    if op.is_variadic:
        op = op.taking(len(positional) + sum(name[-1:].isdigit() for name in named))
    given = dict(zip(op.input_names, positional, strict=False))
    if not named and len(given) == len(positional):
        return op, given, {}
    try:
        check_count(op, len(positional))
        for name in op.input_names:
            if name in named:
                if name in given:
                    raise invalid(f"the input {name} is given both by position and by name")
                given[name] = named[name]
        return op, given, op.coerce({name: v for name, v in named.items() if name not in given})
    except Error as cause:
        raise within(op.name, cause) from None
