"""Products of vectors, matrices and tensors, and sums of diagonals."""

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array, op, result
from ndwire.numpy._dispatch import implements
from ndwire.numpy._layout import to_shape
from ndwire.numpy._views import diagonal, moveaxis, ravel
from ndwire.ops.dtypes import Dtype
from ndwire.ops.spec import Shape, invalid, padded


def sum_products(name: str, *operands: Any, dtype: Dtype | None = None, **attrs: object) -> Any:
    """Records an op that sums products, in a dtype that is by default the operands' common one.

    A sum of bools is true if any of its products is.
    """
    dtype = np.result_type(*[x.dtype for x in operands]) if dtype is None else dtype
    if dtype.kind != "b":
        return op(name, *[as_array(x, dtype) for x in operands], **attrs)
    counts = op(name, *[as_array(as_array(x, dtype), float) for x in operands], **attrs)
    return op("greater", counts, 0)


def _contract(a: ndarray, b: ndarray, first: Shape, second: Shape) -> Any:
    return sum_products("tensordot", a, b, axes1=first, axes2=second)


@implements(np.dot)
def dot(a: Any, b: Any, out: Any = None) -> Any:
    a, b = as_array(a), as_array(b)
    if not (a._shape and b._shape):
        product = a * b
    elif len(b._shape) <= 2:
        product = a @ b
    else:
        product = _contract(a, b, (-1,), (-2,))
    if isinstance(out, ndarray) and not (out.dtype == product.dtype and out.flags.c_contiguous):
        raise ValueError(f"out must be a row-major array of {product.dtype}")
    return result(result(product, out))


@implements(np.vdot)
def vdot(a: Any, b: Any, /) -> Any:
    a, b = as_array(a), as_array(b)
    return (a if a.ndim == 1 else ravel(a)).conj() @ (b if b.ndim == 1 else ravel(b))


@implements(np.inner)
def inner(a: Any, b: Any, /) -> Any:
    a, b = as_array(a), as_array(b)
    if not (a._shape and b._shape):
        return a * b
    return a @ b if b.ndim == 1 else result(_contract(a, b, (-1,), (-1,)))


@implements(np.outer)
def outer(a: Any, b: Any, out: Any = None) -> Any:
    a, b = as_array(a), as_array(b)
    column, row = (a if a.ndim == 1 else ravel(a))[:, None], b if b.ndim == 1 else ravel(b)
    return column * row if out is None else np.multiply(column, row, out=out)


@implements(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    if np.iterable(axes):
        first, second = map(to_shape, axes)
    else:
        first, second = tuple(range(-operator.index(axes), 0)), tuple(range(axes))
    return _contract(as_array(a), as_array(b), first, second)


@implements(np.kron)
def kron(a: Any, b: Any) -> Any:
    a, b = as_array(a), as_array(b)
    if not (a.ndim and b.ndim):
        return a * b
    ndim = max(a.ndim, b.ndim)
    coarse, fine = padded(a.shape, ndim), padded(b.shape, ndim)
    left = a.reshape([each for size in coarse for each in (size, 1)])
    right = b.reshape([each for size in fine for each in (1, size)])
    return op("reshape", left * right, shape=list(map(operator.mul, coarse, fine)))


@implements(np.cross)
def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = as_array(a), as_array(b)
    if not (a.ndim and b.ndim):
        raise invalid("a and b each need an axis")
    a = moveaxis(a, normalize_axis_index(axisa, a.ndim, "axisa"), -1)
    b = moveaxis(b, normalize_axis_index(axisb, b.ndim, "axisb"), -1)
    sizes = a.shape[-1], b.shape[-1]
    if sizes != (3, 3):
        # NumPy rejects other sizes, and warns of 2 for as long as it takes that.
        np.cross(np.broadcast_to(0, sizes[0]), np.broadcast_to(0, sizes[1]))

    def component(i: int, j: int) -> Any:
        """Gives `a[i] * b[j] - a[j] * b[i]`, without the term that a plane vector lacks."""
        if i >= sizes[0] or j >= sizes[1]:
            return -(a[..., j] * b[..., i])
        term = a[..., i] * b[..., j]
        return term if j >= sizes[0] or i >= sizes[1] else term - a[..., j] * b[..., i]

    if sizes == (2, 2):
        return as_array(component(0, 1))
    parts = component(1, 2), component(2, 0), component(0, 1)
    product = op("stack", *parts, axis=-1)
    return moveaxis(product, -1, normalize_axis_index(axisc, product.ndim, "axisc"))


@implements(np.trace)
def trace(
    a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None
) -> Any:
    return diagonal(as_array(a), offset, axis1, axis2).sum(-1, dtype, out)


@implements(np.linalg.trace)
def _trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Any:
    return trace(x, offset, -2, -1, dtype)


@implements(np.linalg.diagonal, aliases=True)
def _diagonal(x: Any, /, *, offset: int = 0) -> Any:
    return diagonal(x, offset, -2, -1)


@implements(np.linalg.matrix_transpose, aliases=True)
def _matrix_transpose(x: Any, /) -> Any:
    return as_array(x).mT


@implements(np.linalg.cross)
def _cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    x1, x2 = as_array(x1), as_array(x2)
    if x1.shape[axis] != 3 or x2.shape[axis] != 3:
        raise invalid("the vectors must have 3 elements")
    return cross(x1, x2, axis=axis)


@implements(np.linalg.outer)
def _outer(x1: Any, x2: Any, /) -> Any:
    x1, x2 = as_array(x1), as_array(x2)
    if x1.ndim != 1 or x2.ndim != 1:
        raise invalid("x1 and x2 must be 1-D")
    return outer(x1, x2)


@implements(np.linalg.tensordot)
def _tensordot(x1: Any, x2: Any, /, *, axes: Any = 2) -> Any:
    return tensordot(x1, x2, axes)


@implements(np.linalg.matmul)
def _matmul(x1: Any, x2: Any, /) -> Any:
    return as_array(x1) @ as_array(x2)


@implements(np.linalg.vecdot)
def _vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    return np.vecdot(moveaxis(as_array(x1), axis, -1), moveaxis(as_array(x2), axis, -1))


def _cheapest_splits(sizes: list[int]) -> dict[tuple[int, int], int]:
    """Finds where to split each run of a chain of matrices, for the fewest multiplications.

    Matrix i is `sizes[i]` by `sizes[i + 1]`, and the run (i, j) ends before matrix j.
    """
    costs = {(i, i + 1): 0 for i in range(len(sizes) - 1)}
    splits = {}
    for length in range(2, len(sizes)):
        for i, j in enumerate(range(length, len(sizes))):
            costs[i, j], splits[i, j] = min(
                (costs[i, k] + costs[k, j] + sizes[i] * sizes[k] * sizes[j], k)
                for k in range(i + 1, j)
            )
    return splits


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Any, *, out: Any = None) -> Any:
    chain = list(map(as_array, arrays))
    if len(chain) < 2:
        raise invalid("it needs two arrays")
    if len(chain) == 2:
        return dot(chain[0], chain[1], out)
    first, *middle, last = chain
    if {first.ndim, last.ndim} - {1, 2} or any(x.ndim != 2 for x in middle):
        raise np.linalg.LinAlgError("the arrays must be matrices, but for a vector at either end")
    rows, columns = padded(first.shape, 2)[0], (*last.shape, 1)[1]
    splits = _cheapest_splits([rows, *[len(x) for x in chain[1:]], columns])

    def product(i: int, j: int, out: Any = None) -> Any:
        if j == i + 1:
            return chain[i]
        return dot(product(i, splits[i, j]), product(splits[i, j], j), out)

    return product(0, len(chain), out)
