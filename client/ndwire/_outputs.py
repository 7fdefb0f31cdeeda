"""The named tuples in which ops return several outputs."""

from collections import namedtuple
from functools import cache
from typing import Any


@cache
def _outputs_type(names: tuple[str, ...]) -> Any:
    """It can be pickled, although its class is made on demand."""
    members = {"__slots__": (), "__reduce__": lambda self: (named_outputs, (names, tuple(self)))}
    return type("Outputs", (namedtuple("Outputs", names),), members)


def named_outputs(names: tuple[str, ...], arrays: tuple[Any, ...]) -> Any:
    return _outputs_type(names)(*arrays)
