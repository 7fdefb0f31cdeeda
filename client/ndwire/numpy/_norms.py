"""Norms of vectors and of matrices, and condition numbers."""

import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.linalg import LinAlgError

from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array, op, result
from ndwire.numpy._decompositions import svdvals
from ndwire.numpy._dispatch import implements
from ndwire.numpy._solvers import as_inexact, as_matrices
from ndwire.numpy._views import expand_dims, moveaxis
from ndwire.ops.dtypes import double_dtype, real_dtype
from ndwire.ops.spec import Shape, invalid


def _vector_norm(x: ndarray, order: Any, axes: Shape | None, keepdims: bool) -> Any:
    if isinstance(order, str):
        raise ValueError(f"Invalid norm order '{order}' for vectors")
    order = 2.0 if order is None else float(order)
    return result(op("vector_norm", x, axis=axes, keepdims=bool(keepdims), ord=order))


def _matrix_norm(x: ndarray, order: Any, axes: Shape, keepdims: bool) -> Any:
    if order in (None, "fro", "f"):
        return _vector_norm(x, 2, axes, keepdims)
    x = moveaxis(x, axes, (-2, -1))
    if order in ("nuc", 2, -2):
        parts = svdvals(x)
    elif order in (1, -1, math.inf, -math.inf):
        parts = op("vector_norm", x, axis=-2 if abs(order) == 1 else -1, ord=1)
    else:
        raise ValueError("Invalid norm order for matrices.")
    outer = 1 if order == "nuc" else math.copysign(math.inf, order)
    found = op("vector_norm", parts, axis=-1, ord=outer)
    return expand_dims(found, axes) if keepdims else result(found)


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = as_array(x)
    if axis is None and ord is None:
        return result(op("vector_norm", x, keepdims=True) if keepdims else op("vector_norm", x))
    if axis is not None and not isinstance(axis, tuple):
        axis = operator.index(axis)
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    if len(axes) not in (1, 2):
        raise invalid("a norm is over one axis or two")
    return (_vector_norm if len(axes) == 1 else _matrix_norm)(x, ord, axes, keepdims)


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    x = as_array(x)
    axes = None if axis is None else normalize_axis_tuple(axis, x.ndim)
    return _vector_norm(x, ord, axes, keepdims)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return norm(x, ord, (-2, -1), keepdims)


@implements(np.linalg.cond)
def cond(x: Any, p: Any = None) -> Any:
    x = as_inexact(as_matrices(x, square=p not in (None, 2, -2)))
    if 0 in x.shape[-2:]:
        raise LinAlgError("cond is not defined on empty arrays")
    if p in (None, 2, -2):
        s = svdvals(x)
        ratio = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    else:
        # One singular matrix would make `inv` fail for the whole stack.
        singular = op("equal", op("slogdet", x)[0], 0)
        eye = op("eye", n_rows=x.shape[-1], dtype=double_dtype(x.dtype))
        inverse = op("inv", op("where", singular[..., None, None], eye, x))
        ratio = op("where", singular, math.nan, matrix_norm(x, ord=p) * matrix_norm(inverse, ord=p))
    is_undefined = np.isnan(ratio) & ~np.isnan(x).any(axis=(-2, -1))
    return result(as_array(op("where", is_undefined, math.inf, ratio), real_dtype(x.dtype)))
