"""Functions that build diagonal, triangular and Vandermonde matrices, or index their parts."""

import math
import operator
from typing import Any

import numpy as np

from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array, op
from ndwire.numpy._creation import arange, ones, zeros
from ndwire.numpy._dispatch import implements
from ndwire.numpy._positions import bounded, coordinates, nonzero, true_positions
from ndwire.numpy._rearranging import resize
from ndwire.numpy._views import broadcast_to, diagonal
from ndwire.ops.spec import invalid


def _diagonal_of(matrix: ndarray, k: int) -> ndarray:
    """Gives a writeable view of a diagonal."""
    view: ndarray = diagonal(matrix, k)
    view._writeable = matrix._writeable
    return view


@implements(np.eye, converts=True)
def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: Any = float,
    order: Any = "C",
    *,
    device: Any = None,
    like: Any = None,
) -> Any:
    matrix = zeros((N, N if M is None else M), dtype, order, device=device)
    _diagonal_of(matrix, k)[...] = 1
    return matrix


@implements(np.identity, converts=True)
def identity(n: int, dtype: Any = None, *, like: Any = None) -> Any:
    return eye(n, dtype=dtype)


@implements(np.diagflat)
def diagflat(v: Any, k: int = 0) -> Any:
    v = as_array(v).reshape(-1)
    matrix = zeros([v.size + abs(k)] * 2, v.dtype)
    _diagonal_of(matrix, k)[...] = v
    return matrix


@implements(np.diag)
def diag(v: Any, k: int = 0) -> Any:
    if (v := as_array(v)).ndim not in (1, 2):
        raise invalid("v must be a vector or a matrix")
    return diagflat(v, k) if v.ndim == 1 else diagonal(v, k)


def _triangle(reference: Any) -> Any:
    @implements(reference)
    def function(m: Any, k: int = 0) -> Any:
        m = as_array(m)
        return op(reference.__name__, broadcast_to(m, m.shape * 2) if m.ndim == 1 else m, k=int(k))

    return function


tril, triu = _triangle(np.tril), _triangle(np.triu)


@implements(np.tri, converts=True)
def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = float, *, like: Any = None) -> Any:
    shape = [max(math.ceil(size), 0) for size in (N, N if M is None else M)]
    return tril(ones(shape, dtype), k)


@implements(np.vander)
def vander(x: Any, N: int | None = None, increasing: bool = False) -> Any:
    if (x := as_array(x)).ndim != 1 or (count := len(x) if N is None else N) < 0:
        raise invalid("x must be a vector, and N not negative")
    factors = ones((len(x), count), np.promote_types(x.dtype, int))
    factors[:, 1:] = x[:, None]
    powers = op("cumulative_prod", factors, axis=1)
    return powers if increasing else op("flip", powers, axis=[1])


@implements(np.fill_diagonal, aliases=True)
def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise invalid("a must be a matrix, or have axes of one length")
    if wrap and a.ndim == 2 and a.shape[0] > a.shape[1]:
        a.flat[:: a.shape[1] + 1] = val
    elif np.size(val):
        view = a._view((min(a.shape),), (sum(a._strides),))
        view[...] = resize(as_array(val, a.dtype), view.size) if np.ndim(val) else val


@implements(np.diag_indices, converts=True)
def diag_indices(n: int, ndim: int = 2) -> Any:
    return (bounded(arange(n), int(n)),) * ndim


@implements(np.diag_indices_from)
def diag_indices_from(arr: Any) -> Any:
    if arr.ndim < 2 or len(set(arr.shape)) > 1:
        raise invalid("arr needs two or more axes of one length")
    return diag_indices(len(arr), arr.ndim)


def _triangle_indices(reference: Any, from_reference: Any, is_lower: bool) -> None:
    """Implements a function that indexes a triangle, and the one that takes an array's shape."""

    @implements(reference, converts=True)
    def indices(n: int, k: int = 0, m: int | None = None) -> Any:
        k = operator.index(k) - (not is_lower)
        mask = tri(n, m, k, bool)
        rows, columns = mask.shape
        count = int(np.clip(np.arange(k + 1, k + 1 + rows), 0, columns).sum())
        flat = true_positions(mask, count) if is_lower else true_positions(~mask, mask.size - count)
        return coordinates(flat, mask.shape)

    @implements(from_reference)
    def indices_from(arr: Any, k: int = 0) -> Any:
        if arr.ndim != 2:
            raise invalid("arr must be a matrix")
        return indices(arr.shape[0], k, arr.shape[1])


_triangle_indices(np.tril_indices, np.tril_indices_from, is_lower=True)
_triangle_indices(np.triu_indices, np.triu_indices_from, is_lower=False)


@implements(np.mask_indices, calls_back=True)
def mask_indices(n: int, mask_func: Any, k: Any = 0) -> Any:
    return nonzero(mask_func(ones((n, n), int), k))
