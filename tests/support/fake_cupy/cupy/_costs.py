"""The launches, library calls and syncs of each CuPy function, read from CuPy 14.2's source.

A function that is not here is one launch. A copy within the GPU counts as a launch, and a sort, a
scan or a reduction as one, though it may take several. What cuBLAS, cuSOLVER and cuFFT do inside a
call is not known. Each cost takes the result and then the call's arguments, as host arrays.
"""

import math
from typing import NamedTuple

import numpy as np

from cupy import cuda


class Cost(NamedTuple):
    launches: int = 0
    library_calls: int = 0
    syncs: int = 0
    serial_terms: int = 0


def _always(cost):
    return lambda *args, **options: cost


def _unless_a_view(result, x, *args, **options):
    is_view = isinstance(x, np.ndarray) and np.may_share_memory(result, x)
    return Cost(result.size > 0 and not is_view)


def _indexing(result, x, key, *values):
    keys = key if isinstance(key, tuple) else (key,)
    arrays = [each for each in keys if isinstance(each, np.ndarray)]
    if any(each.dtype == bool for each in arrays):
        # The mask is scanned, and its total is read.
        return Cost(2, syncs=1)
    # Several index arrays are first added up into one, which starts as zeros.
    return Cost(len(arrays) + 2 if len(arrays) > 1 else 1)


def _take_along_axis(result, x, indices, axis):
    return Cost(x.ndim - 1 + _indexing(result, x, (indices,) * x.ndim).launches)


def _stack(result, arrays, axis=0):
    return Cost(1 if len(arrays) > 8 and arrays[0].nbytes < 2 << 20 else len(arrays))


def _reduction(result, x, *args, **options):
    """Only a whole contiguous array has its terms for one result shared among blocks."""
    axis = options.get("axis", args[0] if args else None)
    is_whole = axis is None or np.size(axis) == x.ndim
    is_shared = is_whole and (x.flags.c_contiguous or x.flags.f_contiguous)
    return Cost(1, serial_terms=0 if is_shared else x.size // max(np.size(result), 1))


def _matmul(result, a, b, out=None):
    if not (a.size and b.size):
        return Cost(1)
    stacked, exact = max(a.ndim, b.ndim) > 2, a.dtype.kind in "biu"
    if not stacked and result.size == 1:
        return Cost(2)
    if stacked and a.dtype == np.float16:
        # Both operands are widened, and the product is narrowed.
        return Cost(3, 1)
    copies = sum(
        not (x.flags.c_contiguous or (x.flags.f_contiguous and not stacked)) for x in (a, b)
    )
    copies += out is not None and not out.flags.c_contiguous
    # Batch axes that broadcast take three arrays of pointers.
    copies += 3 * (stacked and math.prod(a.shape[:-2]) != math.prod(b.shape[:-2]))
    return Cost(copies + exact, not exact)


def _solved(launches, calls, checks):
    """Under `errstate(linalg="raise")`, each check of a status is `(info != 0).any()`, read."""
    checks *= cuda.current.linalg == "raise"
    return Cost(launches + 2 * checks, calls, checks)


def _count(a):
    return math.prod(a.shape[:-2])


def _solve(result, a, b):
    if a.ndim == 2:
        return _solved(2, 2, 2)
    if a.shape[-1] <= 256:
        return _solved(4, 2, 1)
    return _solved(1 + 2 * _count(a), 2 * _count(a), 2 * _count(a))


def _slogdet(result, a):
    batched = _count(a) * 65536 >= a.shape[-1] ** 2
    return _solved(17 + batched, 1 if batched else _count(a), 0)


def _qr(result, a, mode="reduced"):
    # A stack is a loop in C++, whose statuses are checked together.
    steps = 1 if mode in ("r", "raw") else 2
    return _solved(2 + steps, steps * _count(a), steps)


def _svd(result, a, *args, **options):
    return _solved(1, 1 if max(a.shape[-2:]) <= 32 else _count(a), 1)


def _transform(result, x, *args, **options):
    return Cost(not x.flags.c_contiguous, 1)


COSTS = {
    **dict.fromkeys(("reshape", "astype", "asarray", "ascontiguousarray"), _unless_a_view),
    **dict.fromkeys(("broadcast_to", "moveaxis"), _always(Cost())),
    **dict.fromkeys(("item", "__bool__", "__int__", "__float__"), _always(Cost(syncs=1))),
    **dict.fromkeys(("fft", "ifft", "rfft", "irfft"), _transform),
    **dict.fromkeys(("matmul", "dot"), _matmul),
    **dict.fromkeys(("getitem", "setitem"), _indexing),
    **dict.fromkeys(("sum", "prod", "max", "min", "any", "all"), _reduction),
    # It sorts a copy.
    "argsort": _always(Cost(2)),
    "take_along_axis": _take_along_axis,
    "stack": _stack,
    "flatnonzero": lambda result, x: Cost(2 + (x.dtype != bool), syncs=1),
    "solve": _solve,
    "inv": lambda result, a: _solved(2 if a.ndim == 2 else 3, 2, 2),
    "cholesky": lambda result, a: _solved(2 if a.ndim == 2 else 4, 1, 1),
    "slogdet": _slogdet,
    "qr": _qr,
    "svd": _svd,
    **dict.fromkeys(("eigh", "eigvalsh"), lambda *args, **options: _solved(1, 1, 1)),
}


def cost_of(name, result, args, options):
    return COSTS[name](result, *args, **options) if name in COSTS else Cost(1)
