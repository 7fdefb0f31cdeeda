"""Functions that build diagonal, triangular and Vandermonde matrices, or index their parts."""

from typing import Any

import numpy as np

from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array, op
from ndwire.numpy._creation import zeros
from ndwire.numpy._dispatch import implements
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
