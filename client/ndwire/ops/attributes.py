"""An op's constant arguments, and the Python values that may stand for them."""

import operator
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Literal, TypeAlias

import numpy as np

from ndwire.errors import quote
from ndwire.ops.dtypes import BFLOAT16, DTYPES, Dtype
from ndwire.ops.spec import invalid
from ndwire.ops.subgraph import Subgraph

Attrs: TypeAlias = dict[str, Any]
AttributeType: TypeAlias = Literal[
    "bool", "int", "float", "number", "ints", "dtype", "text", "function"
]

_NATIVE = {dtype: dtype for dtype in DTYPES.values()}
# Building a union at each check would cost more than the check.
_NUMPY_VALUES = (np.ndarray, np.generic)
_SEQUENCES = (tuple, list, range, np.ndarray)


def _unwrap(value: Any) -> Any:
    """Converts a NumPy scalar or a 0-d array to a Python number, and leaves other values alone."""
    if isinstance(value, _NUMPY_VALUES) and value.ndim == 0:
        return float(value) if value.dtype == BFLOAT16 else value.item()
    return value


def _bool(value: Any) -> bool:
    if not isinstance(value, int) or value not in (0, 1):
        raise TypeError
    return bool(value)


def _int(value: Any) -> int:
    number = operator.index(value)
    if isinstance(value, bool) or not -(2**63) <= number < 2**63:
        raise TypeError
    return number


def _float(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError
    return float(value)


def _number(value: Any) -> complex:
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return float(value)
    if not isinstance(value, int | float | complex):
        raise TypeError
    return value


def _text(value: Any) -> str:
    # A choice may be a number, such as the order of a norm.
    return value if isinstance(value, str) else f"{_float(value):.17g}"


def _ints(value: Any) -> tuple[int, ...]:
    if isinstance(value, _SEQUENCES):
        return tuple(map(_int, value))
    return (_int(value),)


def _dtype(value: Any) -> Dtype:
    dtype = np.dtype(value)
    return _NATIVE[dtype if dtype.isnative else dtype.newbyteorder()]


def _function(value: Any) -> Subgraph:
    if not isinstance(value, Subgraph):
        raise TypeError
    return value


_TYPES: dict[AttributeType, tuple[Callable[[Any], object], str]] = {
    "bool": (_bool, "true or false"),
    "int": (_int, "a 64-bit integer"),
    "float": (_float, "a real number"),
    "number": (_number, "a number"),
    "text": (_text, "text"),
    "ints": (_ints, "a list of 64-bit integers"),
    "dtype": (_dtype, f"one of {', '.join(DTYPES)}"),
    "function": (_function, "a function in a graph, as `ndwire.fori_loop` and its kin make"),
}


@dataclass(frozen=True)
class Attribute:
    """Describes one constant argument of an op."""

    name: str
    type: AttributeType
    doc: str
    _: KW_ONLY
    default: bool | int | float | str | None = None
    """None leaves it unset, which differs from zero and from an empty list."""
    required: bool = False
    choices: tuple[str, ...] = ()

    def coerce(self, value: object) -> object:
        """Converts a caller's value to the attribute's type, or raises `BAD_ARGUMENT`."""
        convert, expected = _TYPES[self.type]
        try:
            converted = convert(_unwrap(value))
            if not self.choices or converted in self.choices:
                return converted
        except (TypeError, ValueError, KeyError, OverflowError, SyntaxError):
            pass
        expected = f"one of {', '.join(self.choices)}" if self.choices else expected
        raise invalid(f"{self.name} must be {expected}, not {quote(value)}")
