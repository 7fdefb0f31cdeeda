"""The functions that count in Python elsewhere, for a trace in which elements decide sizes."""

from typing import Any

import numpy as np

from ndwire._arrays import recording
from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import op


def is_ragged(a: Any) -> bool:
    """Says whether it is an array that is being traced, and has a size that is not known."""
    # NumPy's own arrays are instances of `ndarray` too.
    return type(a) is ndarray and recording.is_unsized(a._cell._value)


def require_sized(*arrays: Any) -> None:
    """Refuses arrays of unknown size, for a function that compares sizes in Python.

    Both guesses would take the same branch there, so tracing twice cannot show it.
    """
    for a in arrays:
        if type(a) is ndarray:
            recording.require_sized(a._cell._value, even_for_us=True)


def flatnonzero(a: ndarray) -> Any:
    return op("nonzero", a.reshape(-1)).reshape(-1)


def unique(a: ndarray, equal_nan: bool) -> tuple[Any, ...]:
    """Gives the distinct elements, their first indices, the inverse and the counts."""
    values, indices, inverse, counts = op("unique_all", a)
    if not (equal_nan and a.dtype.kind in "fc"):
        return values, indices, inverse, counts
    # The op keeps every NaN, and puts them last.
    is_nan = np.isnan(values)
    kept = flatnonzero(op("cumulative_sum", is_nan) <= 1)
    counts = op("where", is_nan, op("sum", is_nan), counts)
    inverse = op("minimum", inverse, op("sum", ~is_nan))
    return op("take", values, kept), op("take", indices, kept), inverse, op("take", counts, kept)


def median(a: ndarray) -> Any:
    """Gives the median of all the elements, which is NaN if any is, or if there are none."""
    flat = a.reshape(-1).astype(a.dtype if a.dtype.kind in "fc" else float)
    count = op("count_nonzero", op("ones_like", flat))
    ordered = op("concat", op("sort", flat), op("full", np.nan, shape=[1], dtype=flat.dtype))
    low, high = (op("take", ordered, (count - less) // 2) for less in (1, 0))
    middle = op("where", count % 2, low, op("mean", op("stack", low, high)))
    return op("where", op("any", np.isnan(flat)), np.nan, middle)[()]
