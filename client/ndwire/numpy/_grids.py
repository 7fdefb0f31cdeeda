"""Evenly spaced numbers, grids of coordinates, and the objects that build arrays from slices."""

import math
import operator
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array, holds_remote, is_tracing, numeric, op, with_order
from ndwire.numpy._creation import MAX_LOCAL_RANGE, arange, array, on_device
from ndwire.numpy._dispatch import call, implements, to_local, to_remote
from ndwire.numpy._joining import concatenate
from ndwire.numpy._layout import to_shape
from ndwire.numpy._positions import flatnonzero
from ndwire.numpy._registry import SERVER, Unsupported
from ndwire.numpy._views import broadcast_arrays, broadcast_to, moveaxis
from ndwire.ops.spec import invalid

_WEAK = int, float, complex


def _is_short(num: Any, *ends: Any) -> bool:
    """Says whether a range is best made here, so that the program can read it at once."""
    return not holds_remote(ends) and num * np.broadcast(*ends).size <= MAX_LOCAL_RANGE


@implements(np.linspace)
def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    num = operator.index(num)
    with on_device(device):
        if num < 0 or _is_short(num, start, stop):
            ends = to_local((start, stop))
            return to_remote(np.linspace(*ends, num, endpoint, bool(retstep), dtype, axis))  # type: ignore[call-overload]
        ends = [x if type(x) in _WEAK else as_array(x) for x in (start, stop)]
        wide = np.result_type(*[getattr(x, "dtype", x) for x in ends], 1.0)
        first, last = (as_array(x, wide) for x in ends)
        gaps, distance = num - bool(endpoint), last - first
        step = distance / gaps if gaps > 0 else math.nan
        counts = _along(
            op("arange", stop=num, dtype=np.float64).astype(wide, copy=False), 0, 1 + distance.ndim
        )
    spaced = counts * (step if gaps > 0 else distance) + first
    if endpoint and num > 1:
        spaced[-1, ...] = last
    if dtype is not None:
        is_floored = numeric(dtype).kind in "iu"
        spaced = (op("floor", spaced) if is_floored else spaced).astype(dtype, copy=False)
    spaced = moveaxis(spaced, 0, axis) if axis else spaced
    return (spaced, step) if retstep else spaced


@implements(np.logspace)
def logspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    if _is_short(num := operator.index(num), start, stop, base):
        return as_array(np.logspace(start, stop, num, endpoint, base, dtype, axis))
    if np.ndim(base):
        ndim = max(map(np.ndim, (start, stop, base)))
        start, stop, base = (array(x, copy=None, ndmin=ndim) for x in (start, stop, base))
        base = np.expand_dims(base, axis)
    powers = np.power(base, linspace(start, stop, num, endpoint, axis=axis))
    return powers if dtype is None else powers.astype(dtype, copy=False)


@implements(np.geomspace)
def geomspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0
) -> Any:
    if _is_short(num := operator.index(num), start, stop):
        return as_array(np.geomspace(start, stop, num, endpoint, dtype, axis))
    start, stop = as_array(start), as_array(stop)
    if not is_tracing() and not op("all", start) & op("all", stop):
        raise ValueError("Geometric sequence cannot include zero")
    wide = np.result_type(start.dtype, stop.dtype, 1.0, np.dtype(dtype))
    # Turning the start onto the positive real axis keeps the logarithms off their branch cut.
    direction = np.sign(start.astype(wide))
    start, stop = start / direction, stop / direction
    spaced = logspace(np.log10(start), np.log10(stop), num, endpoint, dtype=wide)
    spaced[:1] = start
    if endpoint and num > 1:
        spaced[-1] = stop
    return moveaxis(spaced * direction, 0, axis).astype(
        wide if dtype is None else dtype, copy=False
    )


def _along(vector: Any, axis: int, ndim: int) -> Any:
    """Lays a vector along one of several axes."""
    return vector.reshape([vector.size if each == axis else 1 for each in range(ndim)])


def _open_grid(vectors: list[Any]) -> tuple[Any, ...]:
    return tuple(_along(x, axis, len(vectors)) for axis, x in enumerate(vectors))


def _dense_grid(vectors: list[Any], dtype: Any) -> Any:
    shape = [len(x) for x in vectors]
    if not vectors:
        return op("empty", shape=[0], dtype=dtype)
    return op("stack", *[broadcast_to(x.astype(dtype), shape) for x in _open_grid(vectors)])


@implements(np.meshgrid)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    if indexing not in ("xy", "ij"):
        raise invalid("indexing must be xy or ij")
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    grid = [_along(as_array(x), axis, len(xi)) for x, axis in zip(xi, axes, strict=True)]
    grid = grid if sparse else broadcast_arrays(*grid)
    return tuple(with_order(x, None) for x in grid) if copy else grid


@implements(np.indices, converts=True)
def indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    shape, dtype = to_shape(tuple(dimensions)), numeric(dtype)
    if min(shape, default=0) < 0:
        raise invalid("a size is negative")
    vectors = [arange(size, dtype=dtype) for size in shape]
    return _open_grid(vectors) if sparse else _dense_grid(vectors, dtype)


@implements(np.fromfunction, calls_back=True)
def fromfunction(
    function: Any, shape: Any, *, dtype: Any = float, like: Any = None, **kwargs: Any
) -> Any:
    return function(*indices(shape, dtype), **kwargs)


@implements(np.ix_)
def ix_(*args: Any) -> Any:
    vectors = [as_array(x, None if np.size(x) or hasattr(x, "dtype") else np.intp) for x in args]
    if any(x.ndim != 1 for x in vectors):
        raise invalid("each index must be a vector")
    return _open_grid([flatnonzero(x) if x.dtype == bool else x for x in vectors])


def _span(item: slice) -> tuple[Any, Any, Any]:
    """Gives a slice's start, stop and step, with their defaults."""
    start, stop, step = to_local((item.start, item.stop, item.step))
    return 0 if start is None else start, stop, 1 if step is None else step


class _Builder(ABC):
    """Builds an array from what is between square brackets, as one of NumPy's objects does."""

    def __init__(self, reference: Any) -> None:
        self._reference, self.__doc__ = reference, reference.__doc__
        SERVER[reference] = self

    def __getitem__(self, key: Any) -> Any:
        return call(self._reference.__getitem__, self._build, (key,), {})

    @abstractmethod
    def _build(self, key: Any) -> Any:
        """Makes the array for a key."""


class _Grid(_Builder):
    """`mgrid` or `ogrid`. An imaginary step is a number of points, and includes the stop."""

    def _build(self, key: Any) -> Any:
        spans = [_span(item) for item in ([key] if isinstance(key, slice) else key)]
        if isinstance(key, slice) and not np.iscomplexobj(key.step):
            return arange(*spans[0])
        numbers = [abs(x) if np.iscomplexobj(x) else x for span in spans for x in span]
        dtype, vectors = np.result_type(0, *numbers), []
        for start, stop, step in spans:
            if np.iscomplexobj(step):
                count = int(abs(step))
                step = 1 if count == 1 else (stop - start) / float(count - 1)
            else:
                count = math.ceil((stop - start) / step)
            vectors.append(arange(count, dtype=dtype) * step + start)
        if isinstance(key, slice):
            return vectors[0]
        return _open_grid(vectors) if self._reference.sparse else _dense_grid(vectors, dtype)


class _Concatenator(_Builder):
    """`r_` or `c_`. A first string gives the axis, the least rank, and where short arrays lie."""

    def _build(self, key: Any) -> Any:
        items = list(key) if type(key) is tuple else [key]
        settings = [self._reference.axis, self._reference.ndmin, self._reference.trans1d]
        if items and isinstance(items[0], str):
            if items[0] in ("r", "c") or len(items) == 1:
                raise Unsupported("a matrix is local")
            given = [int(number) for number in items.pop(0).split(",")]
            settings[: len(given)] = given
        if not items or any(isinstance(item, str) for item in items):
            raise invalid("give some arrays, and a directive only before them")
        axis, ndmin, first = settings[:3]
        parts = [x if type(x) in _WEAK else self._elements(x) for x in items]
        dtype = np.result_type(*[getattr(x, "dtype", x) for x in parts])
        return concatenate([self._placed(as_array(x, dtype), ndmin, first) for x in parts], axis)

    @staticmethod
    def _elements(item: Any) -> Any:
        if not isinstance(item, slice):
            return as_array(item)
        start, stop, step = _span(item)
        is_count = np.iscomplexobj(step)
        return linspace(start, stop, int(abs(step))) if is_count else arange(start, stop, step)

    @staticmethod
    def _placed(part: ndarray, ndmin: int, first: int) -> Any:
        """Adds axes up to the least rank, so that the array's own start at `first`."""
        added = max(ndmin - part.ndim, 0)
        before = min(first + (added + 1) * (first < 0), added)
        return part[(*[None] * before, ..., *[None] * (added - before))]


mgrid, ogrid = _Grid(np.mgrid), _Grid(np.ogrid)
r_, c_ = _Concatenator(np.r_), _Concatenator(np.c_)
