"""The launches, library calls and syncs of each CuPy function, read from CuPy's source.

A function that is not here is one launch. Each takes the result and then the call's arguments, all
as host arrays.
"""

import math
from typing import NamedTuple

import numpy as np


class Cost(NamedTuple):
    launches: int = 0
    library_calls: int = 0
    syncs: int = 0
    serial_terms: int = 0


def _unless_a_view(result, x, *args, **options):
    return Cost(not (isinstance(x, np.ndarray) and np.may_share_memory(result, x)))


def _indexing(result, x, key, *values):
    keys = key if isinstance(key, tuple) else (key,)
    arrays = [each for each in keys if isinstance(each, np.ndarray)]
    masks = sum(each.dtype == bool for each in arrays)
    return Cost(max(len(arrays), len(values)) + masks, syncs=masks)


def _solver(batched_side, calls, checks=None):
    """With `checks`, it waits that often for the whole stack, and not once for each call."""

    def cost(result, a, *args, **options):
        batched = a.ndim > 2 and max(a.shape[-2:]) <= batched_side
        count = calls * (1 if batched else math.prod(a.shape[:-2]))
        return Cost(2, count, count if checks is None else checks)

    return cost


def _reduction(result, x, *args, **options):
    """Only a whole contiguous array has its terms for one result shared among blocks."""
    axis = options.get("axis", args[0] if args else None)
    is_whole = axis is None or np.size(axis) == x.ndim
    is_shared = is_whole and (x.flags.c_contiguous or x.flags.f_contiguous)
    return Cost(1, serial_terms=0 if is_shared else x.size // max(np.size(result), 1))


def _always(cost):
    return lambda *args, **options: cost


def _matmul(result, a, b, out=None):
    return Cost(1) if a.dtype.kind in "biu" else Cost(library_calls=1)


COSTS = {
    **dict.fromkeys(("reshape", "astype", "asarray", "ascontiguousarray"), _unless_a_view),
    **dict.fromkeys(("broadcast_to", "moveaxis"), _always(Cost())),
    **dict.fromkeys(("item", "__bool__", "__int__", "__float__"), _always(Cost(syncs=1))),
    **dict.fromkeys(("fft", "ifft", "rfft", "irfft"), _always(Cost(library_calls=1))),
    **dict.fromkeys(("matmul", "dot"), _matmul),
    **dict.fromkeys(("getitem", "setitem"), _indexing),
    "flatnonzero": _always(Cost(3, syncs=1)),
    "solve": _solver(256, 2),
    "inv": _solver(math.inf, 2),
    "cholesky": _solver(math.inf, 1),
    "slogdet": _solver(math.inf, 1, checks=0),
    "qr": _solver(0, 2, checks=2),
    "svd": _solver(32, 1, checks=1),
    **dict.fromkeys(("eigh", "eigvalsh"), _solver(math.inf, 1)),
    **dict.fromkeys(("sum", "prod", "max", "min", "any", "all"), _reduction),
}


def cost_of(name, result, args, options):
    return COSTS[name](result, *args, **options) if name in COSTS else Cost(1)
