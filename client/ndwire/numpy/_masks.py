"""Reading and writing through a boolean mask, with as few waits for its count as can be.

`x[mask]` has a length that only the server knows. So it starts as a *deferred* array, which has a
dtype but no shape and no cell, and stands for some elements of a whole array. A ufunc on such
arrays is applied to their wholes, and `y[mask] = ...` is then one `where`. Any other use of one
misses an attribute, and that counts the mask and gathers the elements.
"""

import math
import weakref
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from ndwire._arrays import recording
from ndwire._arrays.expressions import expression, negated
from ndwire._arrays.recording import TRACES, scope
from ndwire._arrays.values import Input, Value
from ndwire._deadline import Deadline
from ndwire.errors import Error
from ndwire.numpy._array import ndarray
from ndwire.numpy._cell import WRITING, Cell
from ndwire.numpy._convert import apply, cast
from ndwire.numpy._errstate import is_loud
from ndwire.numpy._operators import PLAIN
from ndwire.numpy._registry import DEFERRED, OF_DEFERRED

# A deferred array keeps its whole alive, so only a few exist at once, and none has a huge one.
_MAX_DEFERRED = 8
_MAX_BYTES = 32 << 20
# The mask may select few elements. Beyond this many, only the cheapest ufuncs run on all of them.
_MAX_SIZE_FOR_ANY_UFUNC = 1 << 14
_CHEAP = frozenset(
    {
        *(np.add, np.subtract, np.multiply, np.divide, np.square, np.sqrt, np.reciprocal),
        *(np.negative, np.positive, np.absolute, np.conjugate, np.maximum, np.minimum),
        *(np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal),
        *(np.logical_and, np.logical_or, np.logical_xor, np.logical_not),
        *(np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert),
    }
)
# A sum over fewer elements is gathered first, and so keeps NumPy's order of adding.
_MIN_SIZE_FOR_SUMS = 1 << 17
# After this many ufuncs with no deferred array alive, `ndarray` loses its `__getattr__` again.
_IDLE_CALLS = 256


class _Layout:
    """Stands for one unchanged mask, and holds its count and positions once they are known."""

    __slots__ = ("__weakref__", "count", "key", "positions")

    def __init__(self, key: Hashable) -> None:
        self.key = key
        """Where the mask lies in its cell."""
        self.count: int | None = None
        self.positions: Value | None = None


class _Deferred:
    """What a deferred array stands for: the elements of `whole` where `mask` is true."""

    __slots__ = ("array", "bounds", "layout", "mask", "origin", "whole")
    array: weakref.ref[ndarray]

    def __init__(self, whole: ndarray, mask: Value, layout: _Layout) -> None:
        self.whole, self.mask, self.layout = whole, mask, layout
        self.bounds: tuple[int, int] | None = None
        self.origin: tuple[weakref.ref[Cell], int] | None = None


class _Selected(Cell):
    """The cell of elements that were selected from another, whose bounds therefore hold for it."""

    __slots__ = ("origin",)
    origin: tuple[weakref.ref[Cell], int] | None
    """That cell, and its version at the time."""


_LAYOUTS: weakref.WeakKeyDictionary[Value, _Layout] = weakref.WeakKeyDictionary()
_BY_EXPRESSION: weakref.WeakValueDictionary[Hashable, _Layout] = weakref.WeakValueDictionary()

WATCHING: list[int] = []
"""Empty unless an array may be deferred. It then holds how many ufuncs have found none alive."""


def _flat(value: Value, axes: int) -> Value:
    """Merges some leading axes into one."""
    shape = value.like.shape
    if axes == 1:
        return value
    return apply("reshape", value, shape=(math.prod(shape[:axes]), *shape[axes:]))


def _layout(mask: ndarray) -> _Layout:
    cell = mask._cell
    value, key = cell._value, (cell.strides, mask._offset, mask._shape, mask._strides)
    layout = _LAYOUTS.get(value)
    if layout is None or layout.key != key:
        layout = _Layout(key)
        if recipe := expression(value):
            layout = _BY_EXPRESSION.setdefault((recipe, key), layout)
            if layout.count is None and (other := negated(recipe)):
                opposite = _LAYOUTS.get(other) if other.like.dtype.kind == "b" else None
                if opposite and opposite.key == key and opposite.count is not None:
                    layout.count = mask.size - opposite.count
        _LAYOUTS[value] = layout
    return layout


def _positions(mask: Value, layout: _Layout) -> Value:
    """Finds where a mask is true. The first call for its layout waits for the count."""
    if layout.positions is None:
        if layout.count is None:
            layout.count = int(recording.read([apply("sum", mask)], Deadline())[0])
        layout.positions = apply("flatnonzero", mask, size=layout.count)
    return layout.positions


def positions(mask: ndarray) -> ndarray:
    """Gives the flat indices at which a mask is true. They must not be changed."""
    layout = _layout(mask)
    found = ndarray._of(_positions(mask._value, layout))
    found._cell.bounds = 0, mask.size - 1
    return found


def _is_plain(value: Value) -> bool:
    """Says whether no transform is recording. A gradient would see the unselected elements."""
    return not (TRACES or value.session.gradient_tapes)


def is_mask_for(item: Any, shape: tuple[int, ...]) -> bool:
    """Says whether a key is a mask that is unknown here, and fits the leading axes of a shape."""
    if type(item) is not ndarray or item._dtype.kind != "b":
        return False
    cell, own = item._cell, item._shape
    fits = bool(own) and own == shape[: len(own)] and 0 not in shape
    return fits and cell.mirror is None and type(item._offset) is int and _is_plain(cell._value)


def _without_elements(state: _Deferred) -> ndarray:
    array = object.__new__(ndarray)
    array._dtype, array._offset, array._writeable, array.base = state.whole._dtype, 0, True, None
    return array


def _gathered(state: _Deferred) -> Cell:
    cell = _Selected(apply("take", state.whole._value, _positions(state.mask, state.layout)), (1,))
    cell.bounds, cell.origin = state.bounds, state.origin
    return cell


def _complete(array: ndarray, cell: Cell) -> None:
    array._cell, array._shape, array._strides = cell, cell._value.like.shape, cell.strides


def _defer(state: _Deferred) -> ndarray:
    array = _without_elements(state)
    # The callback is a C function. In a Python one, Ctrl-C would be swallowed.
    state.array = weakref.ref(array, partial(DEFERRED.pop, id(array)))
    with WRITING:
        if not WATCHING:
            # It slows the reading of every attribute, so the class has it only while it is needed.
            ndarray.__getattr__ = _missing  # type: ignore[assignment,method-assign]
        WATCHING[:] = [0]
        DEFERRED[id(array)] = state
    if len(DEFERRED) > _MAX_DEFERRED:
        for older in list(DEFERRED.values()):
            if older.mask.session is state.mask.session and older is not state:
                # If it has failed, that is for its own first use to report.
                with suppress(Error):
                    _gather(older)
                break
    return array


def _missing(array: ndarray, name: str) -> Any:
    """Serves as `ndarray.__getattr__`: it completes a deferred array, and looks again."""
    if name in ("_cell", "_shape", "_strides"):
        while state := DEFERRED.get(id(array)):
            _gather(state)
    return object.__getattribute__(array, name)


def _gather(state: _Deferred) -> None:
    """Makes a deferred array an ordinary one."""
    whole, array = state.whole, state.array()
    # The selection was made before any trace that is now under way.
    with scope(state.mask.session, None):
        cell = _gathered(state)
    with WRITING:
        if array is not None and DEFERRED.get(id(array)) is state and state.whole is whole:
            _complete(array, cell)
            del DEFERRED[id(array)]


def source_of(cell: Cell) -> Cell | None:
    """Finds the cell that this one's elements were selected from, if neither has changed."""
    if type(cell) is not _Selected or cell.version or not cell.origin:
        return None
    source = cell.origin[0]()
    return source if source and source.version == cell.origin[1] else None


def select(array: ndarray, mask: ndarray) -> ndarray:
    """Records `array[mask]`, where `is_mask_for` holds."""
    cell, version = array._cell, array._cell.version
    layout, value, bounds = _layout(mask), array._value, cell.bounds
    value.session.check_usable(flags := mask._value, None)
    if mask._shape != array._shape:
        rows = _flat(value, len(mask._shape))
        return ndarray._of(apply("take", rows, _positions(flags, layout), axis=0))
    state = _Deferred(ndarray._of(value), flags, layout)
    if array._dtype.kind in "iu" and cell._value.like.dtype == array._dtype:
        state.origin, state.bounds = (weakref.ref(cell), version), bounds
    if layout.count is None and value.like.nbytes <= _MAX_BYTES:
        return _defer(state)
    selected = _without_elements(state)
    _complete(selected, _gathered(state))
    return selected


def _on_wholes(ufunc: Any, operands: Sequence[Any], label: str) -> _Deferred | None:
    """Applies a ufunc to the wholes of deferred arrays, if only numbers are beside them."""
    first: _Deferred | None = None
    wholes = []
    for x in operands:
        if type(x) is ndarray:
            state = DEFERRED.get(id(x))
            if not state or state.layout is not (first := first or state).layout:
                return None
            wholes.append(state.whole)
        elif type(x) in PLAIN or isinstance(x, np.number):
            wholes.append(x)
        else:
            return None
    if not first or is_loud() or first.layout.count is not None or not _is_plain(first.mask):
        return None
    if (reference := ufunc._reference) not in _CHEAP and (
        first.mask.like.size > _MAX_SIZE_FOR_ANY_UFUNC or reference.signature or ufunc.nout > 1
    ):
        return None
    whole = ufunc.plain(wholes, label)
    # An integer's power fails on a negative exponent, which the mask may be there to leave out.
    if type(whole) is not ndarray or (reference is np.power and whole._dtype.kind == "i"):
        return None
    return _Deferred(whole, first.mask, first.layout)


def deferred_result(ufunc: Any, operands: Sequence[Any], label: str) -> ndarray | None:
    """Gives a ufunc's result as a deferred array, or None if it cannot be one."""
    if DEFERRED:
        state = _on_wholes(ufunc, operands, label)
        return _defer(state) if state else None
    with WRITING:
        if WATCHING and not DEFERRED:
            WATCHING[0] += 1
            if WATCHING[0] > _IDLE_CALLS:
                del ndarray.__getattr__, WATCHING[:]
    return None


def _total(array: Any, is_mean: bool) -> Any:
    """Sums or averages a large deferred array of floats, with zeros for what is not selected."""
    state = DEFERRED.get(id(array))
    if not (state and array._dtype.char in "fd" and state.whole.size >= _MIN_SIZE_FOR_SUMS):
        return None
    if is_loud() or not _is_plain(state.mask):
        return None
    total = apply("sum", apply("where", state.mask, state.whole._value, 0.0), dtype=np.dtype(float))
    total = apply("divide", total, apply("sum", state.mask)) if is_mean else total
    return ndarray._of(cast(total, array._dtype))[()]


OF_DEFERRED.update({np.sum: partial(_total, is_mean=False), np.mean: partial(_total, is_mean=True)})


def update_deferred(ufunc: Any, array: ndarray, other: Any, label: str) -> bool:
    """Applies an operator such as `+=` to an array that stays deferred. Says if it could."""
    with WRITING:
        state = DEFERRED.get(id(array))
        new = state and _on_wholes(ufunc, (array, other), label)
        if not state or not new or new.whole._dtype != array._dtype:
            return False
        state.whole, state.bounds, state.origin = new.whole, None, None
    return True


def fill(array: ndarray, mask: Value, new: Input, label: str) -> None:
    """Writes a number, or an array of the same form, wherever a mask of its shape is true."""
    with WRITING:
        array._value = apply("where", mask, new, array._value, label=label)


def put(array: ndarray, mask: ndarray, values: ndarray, label: str) -> bool:
    """Writes one value for each true element of a mask of the array's shape. Says if it could."""
    layout, state = _layout(mask), DEFERRED.get(id(values))
    if state and state.layout is layout:
        fill(array, state.mask, cast(state.whole._value, array._dtype), label)
        return True
    if len(values._shape) > 1:
        raise TypeError(f"a mask takes a number or a vector, not {values.ndim} dimensions")
    if values._shape in ((), (1,)):
        return False
    where = _positions(mask._value, layout)
    if values._shape != where.like.shape:
        raise ValueError(
            f"cannot assign {len(values)} values to the {where.like.size} places of a mask"
        )
    put_flat(array, where, cast(values._value, array._dtype), label)
    return True


def put_flat(array: ndarray, where: Value, new: Input, label: str) -> None:
    """Writes values at row-major positions in an array."""
    shape = array._shape
    with WRITING:
        updated = apply("index_put", _flat(array._value, len(shape)), where, new, label=label)
        array._value = updated if len(shape) == 1 else apply("reshape", updated, shape=shape)
