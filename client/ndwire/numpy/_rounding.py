"""Rounding and clipping."""

import math
import operator
from typing import Any

import numpy as np

from ndwire.numpy._convert import as_operand, order_like, result, with_order
from ndwire.numpy._dispatch import implements
from ndwire.numpy._folds import UNSET
from ndwire.numpy._registry import SERVER
from ndwire.numpy._ufuncs import by_parts
from ndwire.ops.spec import invalid

# Ten to any higher power is infinite.
_MAX_DECIMALS = 309


def _rounded(a: Any, decimals: int) -> Any:
    """Rounds real numbers. As in NumPy, they are scaled, rounded to integers and scaled back."""
    scale = math.prod([10.0] * min(abs(decimals), _MAX_DECIMALS))
    return np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale


def _round(a: Any, decimals: int = 0, out: Any = None) -> Any:
    a, decimals = as_operand(a), operator.index(decimals)
    kind = a.dtype.kind
    if kind in "iu" and decimals >= 0:
        found = +a
    elif not decimals:
        found = np.rint(a)
    elif kind == "b":
        raise invalid("booleans have no decimals")
    elif kind == "c":
        found = with_order(by_parts(lambda part: _rounded(part, decimals), a), order_like(a))
    else:
        found = _rounded(a, decimals)
        found = found if out is not None or kind == "f" else found.astype(a.dtype)
    return result(found, out)


implements(np.round, folds=True)(_round)
implements(np.around, folds=True)(_round)


@implements(np.fix, folds=True)
def fix(x: Any, out: Any = None) -> Any:
    return np.trunc(as_operand(x), out=out)


@implements(np.clip, folds=True)
def clip(
    a: Any,
    a_min: Any = UNSET,
    a_max: Any = UNSET,
    out: Any = None,
    *,
    min: Any = UNSET,
    max: Any = UNSET,
    **kwargs: Any,
) -> Any:
    if a_min is a_max is UNSET:
        a_min, a_max = None if min is UNSET else min, None if max is UNSET else max
    elif a_min is UNSET or a_max is UNSET or min is not UNSET or max is not UNSET:
        raise invalid("give both a_min and a_max, or else min and max")
    a = as_operand(a)
    if a.dtype.kind in "iu":
        limits = np.iinfo(a.dtype)
        a_min = None if type(a_min) is int and a_min <= limits.min else a_min
        a_max = None if type(a_max) is int and a_max >= limits.max else a_max
    if out is not None:
        kwargs["out"] = out
    if a_max is None:
        return (
            SERVER[np.positive](a, **kwargs)
            if a_min is None
            else SERVER[np.maximum](a, a_min, **kwargs)
        )
    if a_min is not None:
        a = SERVER[np.maximum](a, a_min)
    return SERVER[np.minimum](a, a_max, **kwargs)
