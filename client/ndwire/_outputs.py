"""The named tuples in which ops return several outputs."""

import re
from collections import namedtuple
from typing import Any

from ndwire._cache import SizedCache

_TYPES: SizedCache[tuple[str, ...], Any] = SizedCache(2 << 20)


def _make_type(names: tuple[str, ...]) -> Any:
    """Makes and caches a named tuple class with these fields.

    Its instances can be pickled, although the class cannot be imported by name. A model's output
    may have any name, so each is made an identifier, or else is known by its place, as `_0`.
    """
    fields = [re.sub(r"\W", "_", name) for name in names]
    members = {"__slots__": (), "__reduce__": lambda self: (named_outputs, (names, tuple(self)))}
    made = type("Outputs", (namedtuple("Outputs", fields, rename=True),), members)
    _TYPES.put(names, made, 8192 + 512 * len(names))
    return made


def named_outputs(names: tuple[str, ...], arrays: tuple[Any, ...]) -> Any:
    """Returns the arrays as a named tuple."""
    return (_TYPES.get(names) or _make_type(names))(*arrays)


def pack_outputs(asked: object, names: tuple[str, ...], arrays: tuple[Any, ...]) -> Any:
    """Returns a call's results as one array or a named tuple, as its `outputs` argument asked."""
    if isinstance(asked, str) or (asked is None and len(names) == 1):
        return arrays[0]
    return named_outputs(names, arrays)
