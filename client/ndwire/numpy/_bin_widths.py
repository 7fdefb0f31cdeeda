"""The rules that estimate a histogram's bin width from its elements.

The server computes the statistics, and the width is worked out here. A count of bins is rounded up,
so each formula keeps the precision that it has in NumPy.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array, op
from ndwire.numpy._dispatch import to_local
from ndwire.numpy._quantiles import percentile
from ndwire.numpy._sorting import extremes

# Stone's rule tries at least this many counts of bins.
_MIN_TRIED = 100


class _Sample(NamedTuple):
    """The elements that are within a histogram's range."""

    x: ndarray
    spread: Any
    """The greatest element less the least."""
    ends: tuple[Any, Any]
    """The first and last edges."""


def spaced(first: Any, last: Any, count: Any, index: ndarray) -> Any:
    """Computes the edges at some indices, for `count` even bins, as `linspace` rounds them."""
    dtype = np.result_type(first, last, 0.0)
    first, last, bins, steps = (as_array(x, dtype) for x in (first, last, count, index))
    return np.where(index < count, steps * ((last - first) / bins) + first, last)


def _distance(least: Any, most: Any) -> Any:
    """Subtracts two numbers. The difference of integers may not fit their own dtype."""
    dtype = np.result_type(least, most)
    if dtype.kind in "iu":
        return np.dtype(f"u{dtype.itemsize}").type(int(most) - int(least))
    return np.subtract(most, least)


def _square_root(sample: _Sample) -> Any:
    return sample.spread / np.sqrt(sample.x.size)


def _sturges(sample: _Sample) -> Any:
    return sample.spread / (np.log2(sample.x.size) + 1)


def _rice(sample: _Sample) -> Any:
    return sample.spread / (2 * sample.x.size ** (1 / 3))


def _scott(sample: _Sample) -> Any:
    return (24 * math.sqrt(math.pi) / sample.x.size) ** (1 / 3) * op("std", sample.x).numpy()[()]


def _freedman_diaconis(sample: _Sample) -> Any:
    lower, upper = percentile(sample.x, [25, 75]).numpy()
    return 2 * (upper - lower) * sample.x.size ** (-1 / 3)


def _auto(sample: _Sample) -> Any:
    return min(_sturges(sample), max(_freedman_diaconis(sample), _square_root(sample) / 2))


def _doane(sample: _Sample) -> Any:
    x, n = sample.x, sample.x.size
    if n < 3 or not sample.spread:
        return 0
    scores = (x - op("mean", x)) / op("std", x)
    skewness = op("mean", scores * scores * scores).numpy()[()]
    standard_error = np.sqrt(6 * (n - 2) / ((n + 1) * (n + 3)))
    width = sample.spread / (1 + np.log2(n) + np.log2(1 + abs(skewness) / standard_error))
    # The deviation of tiny numbers can underflow to 0.
    return width if np.isfinite(skewness) else 0


def _stone(sample: _Sample) -> Any:
    """Tries every count of bins at once, and takes the least cross-validated squared error."""
    x, n = sample.x, sample.x.size
    if not sample.spread:
        return 0
    most = max(_MIN_TRIED, math.isqrt(n))
    counts, index = op("arange", start=1, stop=most + 1)[:, None], op("arange", stop=most + 1)
    edges = as_array(
        spaced(*sample.ends, counts, index), np.result_type(*sample.ends, x.dtype, 0.0)
    )
    starts = np.where(index < counts, op("searchsorted", op("sort", x), edges), n)
    shares = op("diff", starts) / n
    widths = sample.spread / np.arange(1, most + 1)
    best = np.argmin((2 - (n + 1) * op("vecdot", shares, shares).numpy()) / widths)
    if best == most - 1:
        warnings.warn(
            "The number of bins estimated may be suboptimal.", RuntimeWarning, stacklevel=7
        )
    return sample.spread / (int(best) + 1)


_RULES: dict[str, Callable[[_Sample], Any]] = {
    "auto": _auto,
    "doane": _doane,
    "fd": _freedman_diaconis,
    "rice": _rice,
    "scott": _scott,
    "sqrt": _square_root,
    "stone": _stone,
    "sturges": _sturges,
}


def bin_count(x: ndarray, rule: str, ends: Any) -> int:
    """Estimates how many bins suit a vector, between two ends or else between its extremes."""
    if rule not in _RULES:
        raise ValueError(f"{rule!r} is not a valid estimator for `bins`")
    if ends is not None:
        first, last = ends = (ends[0] - 0.5, ends[1] + 0.5) if ends[0] == ends[1] else ends
        x = x[(x >= first) & (x <= last)]
    if not x.size:
        return 1
    bounds = to_local(extremes(x))
    # NumPy refuses a range that is not finite.
    np.histogram_bin_edges(bounds, 1, ends)
    if bounds[0] == bounds[1]:
        return 1
    first, last = bounds if ends is None else ends
    width = _RULES[rule](_Sample(x, _distance(*bounds), (first, last)))
    if not width:
        return 1
    width = max(width, 1) if x.dtype.kind in "iu" else width
    return int(np.ceil(_distance(first, last) / width))
