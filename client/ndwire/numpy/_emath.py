"""`numpy.emath`: functions whose result is complex if an element is outside their real domain.

The dtype then depends on the elements, so a call on real numbers waits for the server.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array, known
from ndwire.numpy._dispatch import implements

_SINGLE = frozenset(map(np.dtype, ("float32", "int8", "int16", "uint8", "uint16")))


def _is_outside(x: ndarray, least: float, most: float | None = None) -> bool:
    """Says whether an array is real, and has an element below `least` or above `most`."""
    if x.dtype.kind in "buc" and (most is None or x.dtype.kind != "u"):
        return False
    numbers: Any = x if (local := known(x)) is None else local
    return bool((numbers < least if most is None else (numbers < least) | (numbers > most)).any())


def _widened(x: Any, least: float = 0, most: float | None = None) -> ndarray:
    """Converts an argument to an array, which is complex if an element is outside the range."""
    array = as_array(x)
    if not _is_outside(array, least, most):
        return array
    return as_array(array, np.complex64 if array.dtype in _SINGLE else np.complex128)


def _extended(function: np.ufunc, *domain: float) -> Callable[..., Any]:
    return lambda x: function(_widened(x, *domain))


def _logn(n: Any, x: Any) -> Any:
    return np.log(_widened(x)) / np.log(_widened(n))


def _power(x: Any, p: Any) -> Any:
    p = as_array(p)
    return np.power(_widened(x), p * 1.0 if p.dtype.kind == "i" and _is_outside(p, 0) else p)


for _name in ("sqrt", "log", "log2", "log10"):
    implements(getattr(np.emath, _name), folds=True)(_extended(getattr(np, _name)))
for _name in ("arccos", "arcsin", "arctanh"):
    implements(getattr(np.emath, _name), folds=True)(_extended(getattr(np, _name), -1, 1))
implements(np.emath.logn)(_logn)
implements(np.emath.power)(_power)
