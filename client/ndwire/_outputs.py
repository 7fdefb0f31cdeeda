"""The named tuples in which ops return several outputs."""

from collections import namedtuple
from typing import Any

from ndwire._cache import SizedCache

_TYPES: SizedCache[tuple[str, ...], Any] = SizedCache(2 << 20)


def _make_type(names: tuple[str, ...]) -> Any:
    """It can be pickled, although its class is made on demand."""
    members = {"__slots__": (), "__reduce__": lambda self: (named_outputs, (names, tuple(self)))}
    made = type("Outputs", (namedtuple("Outputs", names),), members)
    _TYPES.put(names, made, 8192 + 512 * len(names))
    return made


def named_outputs(names: tuple[str, ...], arrays: tuple[Any, ...]) -> Any:
    return (_TYPES.get(names) or _make_type(names))(*arrays)


def pack_outputs(asked: object, names: tuple[str, ...], arrays: tuple[Any, ...]) -> Any:
    """What a call returns, given its `outputs` argument: one array, or a named tuple."""
    if isinstance(asked, str) or (asked is None and len(names) == 1):
        return arrays[0]
    return named_outputs(names, arrays)
