"""The attributes and methods of NumPy's arrays, for remote ones."""

from collections.abc import Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from ndwire._arrays import recording
from ndwire._arrays.indexing import get_item
from ndwire._arrays.labels import caller
from ndwire._arrays.operands import ValueHolder, apply_op
from ndwire._arrays.values import UnreadWrite, Value
from ndwire.ops import CATALOGUE
from ndwire.ops.attributes import Attribute
from ndwire.ops.dtypes import Dtype, is_inexact
from ndwire.ops.families.manipulation import repeat_each
from ndwire.ops.spec import Shape, invalid, normalise_axis

Axes: TypeAlias = int | Sequence[int] | None

_COUNT = Attribute("repeats", "int", "")


class ArrayMethods(ValueHolder):
    """The part of `RemoteArray` that imitates `numpy.ndarray`.

    Some methods have `out` only because NumPy's functions pass `out=None` to them.
    """

    __slots__ = ("_base", "_is_slice")
    _base: "ArrayMethods"
    """For a part of a small array, that array. It keeps the part's `origin` alive while current."""
    _is_slice: bool
    """It is set only on the arrays that NumPy would have made views."""

    def _op(self, name: str, /, *others: Any, out: None = None, **attrs: object) -> Self:
        """Records an op with this array as its first input."""
        if out is not None:
            raise invalid(f"{name}: values are immutable, so there is no out; assign the result")
        return type(self)(apply_op(CATALOGUE[name], (self, *others), attrs)[0])

    def _rebind(self, value: Value) -> None:
        """Points this object at another value, which is how a remote array changes in place."""
        trace = recording.current.trace
        if trace and trace is not self._value.tape and id(self) not in trace.writable:
            if trace.is_body:
                raise invalid(f"{caller()}: {recording.CLOSED_OVER}")
            who = "a mapped function" if trace.is_mapped else "a program"
            raise invalid(
                f"{caller()}: {who} can change in place only its arguments and its own "
                "results; pass this array in, or write `x = x + y`"
            )
        if hasattr(self, "_is_slice") and value.write is None:
            value.write = UnreadWrite()
        self._value = value

    @property
    def shape(self) -> Shape:
        """The size of each axis, as a tuple."""
        if recording.TRACES:
            recording.require_sized(self._value)
        return self._value.like.shape

    @property
    def dtype(self) -> Dtype:
        """The elements' NumPy dtype."""
        return self._value.like.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._value.like.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        if recording.TRACES:
            recording.require_sized(self._value)
        return self._value.like.size

    @property
    def itemsize(self) -> int:
        """The bytes in one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes in all of the elements."""
        if recording.TRACES:
            recording.require_sized(self._value)
        return self._value.like.nbytes

    @property
    def real(self) -> Self:
        """The real part of each element."""
        return self._op("real")

    @property
    def imag(self) -> Self:
        """The imaginary part of each element."""
        return self._op("imag")

    @property
    def T(self) -> Self:
        """The array with its axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> Self:
        """The array with its last two axes swapped, which transposes each matrix of a stack."""
        return self._op("matrix_transpose")

    def copy(self) -> Self:
        """Returns an array that can be changed independently. It takes no memory until then."""
        if recording.current.trace not in (None, self._value.tape):
            # A program may change its own copy of an array that it closes over.
            return self._op("reshape", shape=self.shape)
        return type(self)(self._value)

    def astype(self, dtype: Any, *, copy: bool = True) -> Self:
        """Converts the elements to another dtype.

        With `copy=False`, an array that already has the dtype is returned itself.
        """
        if dtype is not None and self.dtype == dtype and not self._value.like.weak:
            return self.copy() if copy else self
        return self._op("astype", dtype=dtype)

    def conj(self) -> Self:
        """Returns the complex conjugate of each element."""
        return self._op("conj")

    conjugate = conj

    def reshape(self, *shape: int | Sequence[int]) -> Self:
        """Returns the same elements in another shape. One size may be -1, and is inferred.

        As in NumPy, a 0 is a size of zero. In the `reshape` op it copies a size instead.
        """
        sizes = CATALOGUE["reshape"].coerce({"shape": shape[0] if len(shape) == 1 else shape})
        if self.size and 0 in sizes.get("shape", ()):
            raise invalid(f"reshape: x of shape {list(self.shape)} cannot take an empty shape")
        return self._op("reshape", **sizes)

    def ravel(self) -> Self:
        """Returns the elements as a vector, in row-major order."""
        return self.reshape(self.size)

    flatten = ravel

    def squeeze(self, axis: Axes = None) -> Self:
        """Removes the given axes of size 1, or by default all of them."""
        return self._op("squeeze", axis=axis)

    def transpose(self, *axes: Axes) -> Self:
        """Puts the axes in the given order, or by default reverses them."""
        order = axes[0] if len(axes) == 1 else axes or None
        return self._op("permute_dims", axes=range(self.ndim)[::-1] if order is None else order)

    def swapaxes(self, axis1: int, axis2: int) -> Self:
        """Exchanges two axes."""
        first, second = (normalise_axis(axis, self._value.spec) for axis in (axis1, axis2))
        swapped = {first: second, second: first}
        return self.transpose([swapped.get(axis, axis) for axis in range(self.ndim)])

    def repeat(self, repeats: Any, axis: int | None = None) -> Self:
        """Repeats each element along an axis, or by default along the flattened array.

        `repeats` is one count, or a count for each element. It waits unless that is one local
        integer.
        """
        if isinstance(repeats, ValueHolder | list | tuple) or np.ndim(repeats):
            return self._op("repeat", repeats, axis=axis)
        recorder = recording.Recorder(self._value.session)
        count: Any = _COUNT.coerce(repeats)
        return type(self)(recorder.value(repeat_each(recorder.term(self._value), count, axis)))

    def take(self, indices: Any, axis: int | None = None) -> Self:
        """Picks elements by index along an axis, or by default from the flattened array."""
        is_empty = isinstance(indices, list | tuple) and not indices
        return self._op("take", np.zeros(0, int) if is_empty else indices, axis=axis)

    def nonzero(self) -> tuple[Self, ...]:
        """Returns the indices of the non-zero elements, as an array for each axis.

        It waits for the server, since their number sets the shape.
        """
        rows = self._op("nonzero")._value
        return tuple(type(self)(get_item(rows, axis)) for axis in range(self.ndim))

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Self:
        """Returns the diagonals across two axes, as the last axis.

        A positive `offset` picks a diagonal above the main one.
        """
        moved = self._op("moveaxis", source=(axis1, axis2), destination=(-2, -1))
        return moved._op("diagonal", offset=offset)

    def trace(self, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Self:
        """Sums the diagonals across two axes."""
        return self.diagonal(offset, axis1, axis2).sum(-1, dtype)

    def dot(self, other: Any) -> Self:
        """Returns the product that `numpy.dot` would, which for matrices is `@`."""
        ndim = np.ndim(other)
        if not self.ndim or not ndim:
            return self._op("multiply", other)
        return self._op("tensordot", other, axes1=-1, axes2=max(ndim - 2, 0))

    def clip(self, min: Any = None, max: Any = None, out: None = None) -> Self:
        """Limits each element to the range from `min` to `max`. Either may be None."""
        return self._op("clip", min, max, out=out)

    def round(self, decimals: int = 0, out: None = None) -> Self:
        """Rounds each element to a number of decimal places. Halves go to the even neighbour."""
        if not decimals or (decimals > 0 and not is_inexact(self.dtype)):
            return self._op("round", out=out)
        scale_op, unscale_op = ("multiply", "divide") if decimals > 0 else ("divide", "multiply")
        scale = 10.0 ** min(abs(decimals), 308)
        return (
            self._op(scale_op, scale)
            ._op("round", out=out)
            ._op(unscale_op, scale)
            .astype(self.dtype)
        )

    def fill(self, value: Any) -> None:
        """Sets every element to the value, in place."""
        self._rebind(self._op("full_like", value)._value)

    def sort(self, axis: int = -1, kind: str | None = None) -> None:
        """Sorts along an axis, in place. The sort is stable, whatever `kind` says."""
        if axis is None:
            raise invalid("sort: an array that is sorted in place needs an axis")
        self._rebind(self._op("sort", axis=axis)._value)

    def argsort(self, axis: int | None = -1, kind: str | None = None) -> Self:
        """Returns the indices that sort along an axis, stably. `axis=None` flattens first."""
        return (self.ravel() if axis is None else self)._op("argsort", axis=axis)

    def sum(
        self, axis: Axes = None, dtype: Any = None, out: None = None, keepdims: bool = False
    ) -> Self:
        """Sums the elements over the given axes, or by default over all."""
        return self._op("sum", axis=axis, dtype=dtype, out=out, keepdims=keepdims)

    def prod(
        self, axis: Axes = None, dtype: Any = None, out: None = None, keepdims: bool = False
    ) -> Self:
        """Multiplies the elements over the given axes, or by default over all."""
        return self._op("prod", axis=axis, dtype=dtype, out=out, keepdims=keepdims)

    def _cast(self, dtype: Any) -> Self:
        return self if dtype is None else self.astype(dtype)

    def mean(
        self, axis: Axes = None, dtype: Any = None, out: None = None, keepdims: bool = False
    ) -> Self:
        """Averages the elements over the given axes, or by default over all."""
        return self._cast(dtype)._op("mean", axis=axis, out=out, keepdims=keepdims)

    def var(
        self,
        axis: Axes = None,
        dtype: Any = None,
        out: None = None,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> Self:
        """Returns the variance over the given axes, with the count less `ddof` as divisor."""
        return self._cast(dtype)._op("var", axis=axis, out=out, correction=ddof, keepdims=keepdims)

    def std(
        self,
        axis: Axes = None,
        dtype: Any = None,
        out: None = None,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> Self:
        """Returns the standard deviation over the given axes, which is the root of `var`."""
        return self._cast(dtype)._op("std", axis=axis, out=out, correction=ddof, keepdims=keepdims)

    def max(self, axis: Axes = None, out: None = None, keepdims: bool = False) -> Self:
        """Returns the largest element over the given axes, or by default over all."""
        return self._op("max", axis=axis, out=out, keepdims=keepdims)

    def min(self, axis: Axes = None, out: None = None, keepdims: bool = False) -> Self:
        """Returns the smallest element over the given axes, or by default over all."""
        return self._op("min", axis=axis, out=out, keepdims=keepdims)

    def argmax(self, axis: int | None = None, out: None = None, keepdims: bool = False) -> Self:
        """Returns the index of the largest element along an axis, or in the flattened array."""
        return self._op("argmax", axis=axis, out=out, keepdims=keepdims)

    def argmin(self, axis: int | None = None, out: None = None, keepdims: bool = False) -> Self:
        """Returns the index of the smallest element along an axis, or in the flattened array."""
        return self._op("argmin", axis=axis, out=out, keepdims=keepdims)

    def all(self, axis: Axes = None, out: None = None, keepdims: bool = False) -> Self:
        """Tests whether every element is true over the given axes, or by default over all."""
        return self._op("all", axis=axis, out=out, keepdims=keepdims)

    def any(self, axis: Axes = None, out: None = None, keepdims: bool = False) -> Self:
        """Tests whether some element is true over the given axes, or by default over all."""
        return self._op("any", axis=axis, out=out, keepdims=keepdims)

    def cumsum(self, axis: int | None = None, dtype: Any = None, out: None = None) -> Self:
        """Returns the running sum along an axis, or by default along the flattened array."""
        source = self.ravel() if axis is None else self
        return source._op("cumulative_sum", axis=axis, dtype=dtype, out=out)

    def cumprod(self, axis: int | None = None, dtype: Any = None, out: None = None) -> Self:
        """Returns the running product along an axis, or by default along the flattened array."""
        source = self.ravel() if axis is None else self
        return source._op("cumulative_prod", axis=axis, dtype=dtype, out=out)
