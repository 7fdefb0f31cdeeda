"""`errstate` and `seterr`: floating-point errors, for programs that ask for exceptions.

The server keeps no error flags. So while exceptions are on, each ufunc waits to learn whether its
result is all finite, and if it is not, NumPy judges the same operands.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ndwire._arrays.operands import ValueHolder
from ndwire._arrays.values import Value
from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import is_tracing, op
from ndwire.numpy._dispatch import on_client, to_local

_LOUD = frozenset({"raise", "call", "log", "print"})
_DIVISIONS = np.floor_divide, np.remainder, np.fmod, np.divmod

REQUESTS: set[str] = set()
"""The loud modes that were ever asked for. Until there is one, no ufunc looks at NumPy's state."""


def is_loud() -> bool:
    """Says whether ufuncs have to report floating-point errors at present."""
    return bool(REQUESTS) and not _LOUD.isdisjoint(np.geterr().values())


@on_client(np.errstate)
class errstate(np.errstate):
    __doc__ = np.errstate.__doc__

    def __init__(self, **modes: Any) -> None:
        REQUESTS.update(_LOUD.intersection(modes.values()))
        super().__init__(**modes)


@on_client(np.seterr)
def seterr(*args: Any, **kwargs: Any) -> Any:
    previous = np.seterr(*args, **kwargs)
    REQUESTS.update(_LOUD.intersection(np.geterr().values()))
    return previous


def report(reference: np.ufunc, operands: Sequence[Any], results: list[Value]) -> None:
    """Raises `FloatingPointError`, or calls the handler, if NumPy would have for these operands."""
    if is_tracing() or _LOUD.isdisjoint(np.geterr().values()):
        return
    first = ndarray._of(results[0])
    if first.dtype.kind in "fc":
        is_clean = op("all", op("isfinite", first))
    elif reference in _DIVISIONS:
        is_clean = op("all", operands[1]) if isinstance(operands[1], ValueHolder) else operands[1]
    else:
        return
    if not is_clean:
        reference(*to_local(list(operands)))
