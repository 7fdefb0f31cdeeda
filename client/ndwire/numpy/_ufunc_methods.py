"""The methods `reduce`, `accumulate`, `reduceat` and `at`, which every ufunc has."""

import math
from typing import Any

import numpy as np

from ndwire.numpy import _folds
from ndwire.numpy._array import ndarray
from ndwire.numpy._cell import WRITING
from ndwire.numpy._convert import as_array, holds_anywhere, op, order_like, result, with_order
from ndwire.numpy._dispatch import implements
from ndwire.numpy._folds import UNSET, running_dtype
from ndwire.numpy._indexing import require_within
from ndwire.numpy._layout import basic_index
from ndwire.numpy._ufunc import ufunc
from ndwire.ops.spec import invalid


def _output(out: Any) -> Any:
    """Takes the one array out of an `out` argument, which may be a tuple."""
    if type(out) is tuple and len(out) != 1:
        raise invalid("out must have one entry")
    return out[0] if type(out) is tuple else out


def _single_axis(a: ndarray, axis: Any) -> int:
    axes = _folds.to_axes(a, axis)
    if len(axes) != 1:
        raise invalid("it takes just one axis")
    return axes[0]


@implements(np.ufunc.reduce)
def reduce(
    self: ufunc,
    /,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = UNSET,
    where: Any = True,
) -> Any:
    out = _output(out)
    return _folds.reduce(self._reference, array, axis, dtype, out, keepdims, initial, where)


@implements(np.ufunc.accumulate)
def accumulate(
    self: ufunc, /, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None
) -> Any:
    a = as_array(array)
    return _folds.accumulate(self._reference, a, _single_axis(a, axis), dtype, _output(out))


@implements(np.ufunc.reduceat)
def reduceat(
    self: ufunc, /, array: Any, indices: Any, axis: Any = 0, dtype: Any = None, out: Any = None
) -> Any:
    a, out = as_array(array), None if out is ... else _output(out)
    axis, dtype = _single_axis(a, axis), running_dtype(self._reference, a, dtype, out)
    if hasattr(indices, "dtype") and not np.can_cast(indices.dtype, np.intp):
        raise TypeError("indices must be integers")
    starts, size = as_array(indices, np.intp), a.shape[axis]
    if holds_anywhere(lambda start: (start < 0) | (start >= size), starts):
        raise IndexError(f"an index is out-of-bounds in {self.__name__}.reduceat [0, {size})")
    spans = op("ufunc_reduceat", as_array(a, dtype), starts, ufunc=self.__name__, axis=axis)
    return result(with_order(spans, order_like(a)), out, "unsafe")


def _integers(item: Any) -> ndarray | None:
    """Converts a part of a key to an array, if it is an integer or an array of them."""
    if item is None or item is ... or type(item) is slice:
        return None
    array = as_array(item)
    return array if array.dtype.kind in "iu" else None


def _targets(a: ndarray, items: tuple[Any, ...]) -> tuple[ndarray, int]:
    """Finds the flat indices that a key selects, and how many of the first axes they run over."""
    indices = [index for item in items if (index := _integers(item)) is not None]
    if not 0 < len(indices) == len(items) <= a.ndim:
        return as_array(op("arange", stop=a.size).reshape(a.shape)[items]), a.ndim
    try:
        shape = np.broadcast_shapes(*[index.shape for index in indices])
    except ValueError as mismatch:
        raise IndexError(str(mismatch)) from None
    for axis, index in enumerate(indices if math.prod(shape) else []):
        require_within(index, a.shape[axis], axis)
    if len(indices) == 1:
        return indices[0], 1
    return op("ravel_index", *indices, shape=a.shape[: len(indices)]), len(indices)


@implements(np.ufunc.at)
def at(self: ufunc, a: Any, indices: Any, b: Any = None, /) -> None:
    if type(a) is not ndarray or self.nout != 1 or self.signature or self.nin != 2 - (b is None):
        raise invalid("at needs an array, and an elementwise ufunc with its operands")
    items = indices if type(indices) is tuple else (indices,)
    values = [] if b is None else [as_array(b)]
    if basic_index(a.shape, a._strides, items):
        # Such a key selects no element twice.
        view = a[items if ... in items else (*items, ...)]
        self(view, *values, out=view, casting="unsafe")
        return
    positions, count = _targets(a, items)
    with WRITING:
        rows = op("reshape", a, shape=(math.prod(a.shape[:count]), *a.shape[count:]))
        updated = op("ufunc_at", rows, positions, *values, ufunc=self.__name__)
        a._value = op("reshape", updated, shape=a.shape)._value
