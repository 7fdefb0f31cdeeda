"""Reading and assigning by keys that hold arrays, and assigning by any key."""

import operator
from typing import Any

import numpy as np

from ndwire._arrays import indexing
from ndwire._arrays.array import RemoteArray
from ndwire._arrays.operands import ValueHolder, is_held_by
from ndwire._arrays.recording import current, scope
from ndwire._arrays.values import Value
from ndwire.errors import InvalidArgument
from ndwire.numpy import _masks as masks
from ndwire.numpy._array import ndarray
from ndwire.numpy._cell import WRITING, Offset, added, number_source
from ndwire.numpy._convert import apply, as_array, holds_remote, known, op
from ndwire.numpy._dispatch import stand_in
from ndwire.numpy._layout import basic_index, memory_order
from ndwire.numpy._ragged import is_ragged
from ndwire.numpy._registry import SERVER
from ndwire.numpy._scalar import scalar
from ndwire.ops.spec import Shape


def _may_not_run() -> bool:
    """Says whether a loop or a branch is being traced, so that only the server may refuse."""
    trace = current.trace
    return trace is not None and any(each.is_body for each in (trace, *trace.enclosing))


def _item(item: Any) -> Any:
    """Converts a part of a key to an int, a slice, None, `...`, an array or a traced scalar."""
    if item is None or item is ... or type(item) in (int, slice, ndarray):
        return item
    if type(item) is scalar and item.dtype.kind in "iu":
        return item if item._is_traced() or _may_not_run() else operator.index(item)
    if type(item) is RemoteArray and item._value.spec.weak and item.dtype.kind in "iu":
        # A loop's counter is a Python integer, and so gives a view.
        return scalar._of(item._value)
    if holds_remote(item):
        return as_array(item)
    if hasattr(type(item), "__index__") and not isinstance(item, bool | np.ndarray):
        return operator.index(item)
    local = np.asarray(item)
    return local.astype(int) if not local.size and not isinstance(item, np.ndarray) else local


def _is_array(item: Any) -> bool:
    return type(item) is ndarray or isinstance(item, np.ndarray)


def _refuse(array: ndarray, items: tuple[Any, ...]) -> Exception:
    """Finds NumPy's own exception for a bad key."""
    try:
        stand_in(array)[tuple(0 if type(x) is scalar else stand_in(x) for x in items)]
    except (IndexError, TypeError, ValueError) as objection:
        return objection
    return IndexError("the key is out of range")


def _with_axes(items: tuple[Any, ...], ndim: int) -> list[tuple[Any, int]]:
    """Pairs each part of a key with the first axis that it indexes."""
    counts = list(map(indexing.axes_consumed, items))
    pairs, axis = [], 0
    for item, count in zip(items, counts, strict=True):
        pairs.append((item, axis))
        axis += ndim - sum(counts) if item is ... else count
    return pairs


def bounds(indices: ndarray, size: int) -> tuple[int, int]:
    """Finds numbers that no index is below or above. They are exact if some index is out of range.

    It waits for them, unless its memory has been checked against such a size since its last write.
    """
    if (local := known(indices)) is not None:
        return int(local.min()), int(local.max())
    cell = indices._cell
    if cell._value.like.dtype == indices.dtype:
        if cell.bounds is None and (source := masks.source_of(cell)):
            # Those of the whole serve each later selection from it too.
            cell.bounds = source.bounds = source.bounds or _extremes(source)
        elif cell.bounds is None:
            cell.bounds = _extremes(cell)
        if -size <= cell.bounds[0] and cell.bounds[1] < size:
            return cell.bounds
    return _extremes(indices)


def _extremes(indices: ValueHolder) -> tuple[int, int]:
    least, most = op("stack", op("min", indices), op("max", indices)).tolist()
    return least, most


def require_within(indices: ndarray, size: int, axis: int) -> None:
    """Raises NumPy's `IndexError` for a bad index. In a traced program, the server does later."""
    if type(indices) is ndarray and _may_not_run():
        return
    if indices.size and not (current.trace and known(indices) is None):
        least, most = bounds(indices, size)
        if least < -size or most >= size:
            bad = most if most >= size else least
            raise IndexError(f"index {bad} is out of bounds for axis {axis} with size {size}")


def _advanced_key(array: ndarray, items: tuple[Any, ...], is_read: bool) -> tuple[Any, ...]:
    """Checks a key that has arrays. A mask that is known here is made local, to spare a wait."""
    key = []
    arrays = [x for x in items if _is_array(x)]
    if any(x.dtype.kind not in "biu" for x in arrays):
        raise _refuse(array, items)
    selects_any = all(x.size for x in arrays)
    for item, axis in _with_axes(items, array.ndim):
        if is_read and axis >= 0 and masks.is_mask_for(item, array.shape[axis : axis + 1]):
            item = masks.positions(item)
        elif type(item) is ndarray and item.dtype.kind == "b":
            item = item if (local := known(item)) is None else local
        elif type(item) is ndarray and selects_any and 0 <= axis < array.ndim:
            require_within(item, array.shape[axis], axis)
        key.append(item)
    return tuple(key)


def _gathered_order(array: ndarray, items: tuple[Any, ...], ndim: int) -> Shape:
    """Gives the memory order of a gather: NumPy puts the indices' axes outermost."""
    basic: list[Any] = []
    advanced = [i for i, x in enumerate(items) if _is_array(x) or type(x) in (int, scalar)]
    for place, item in enumerate(items):
        basic += [0] * indexing.axes_consumed(item) if place in advanced else [item]
    padded = tuple(size or 1 for size in array.shape)
    _, shape, strides = basic_index(padded, array._strides, basic) or (0, (), ())
    count, first = ndim - len(shape), 0
    if advanced[-1] - advanced[0] < len(advanced):
        spare = array.ndim - sum(map(indexing.axes_consumed, items))
        first = sum(spare if item is ... else 1 for item in items[: advanced[0]])
    rest = [axis + count * (axis >= first) for axis in memory_order(shape, strides)]
    return (*range(first, first + count), *rest)


def _view(array: ndarray, items: tuple[Any, ...]) -> ndarray:
    """Applies a key without arrays. A traced integer in it moves the view at run time."""
    fixed = [0 if type(item) is scalar else item for item in items]
    if (found := basic_index(array._shape, array._strides, fixed)) is None:
        raise _refuse(array, items)
    view = array._view(found[1], found[2], found[0])
    for item, axis in _with_axes(items, array.ndim):
        if type(item) is scalar:
            checked = op("ravel_index", item, shape=[array.shape[axis]])[()]
            stride = array._strides[axis]
            view._offset = added(checked if stride == 1 else checked * stride, view._offset)
    return view


def _flat_indices(array: ndarray, key: tuple[Any, ...]) -> Value | None:
    """Checks and merges a key that is, for each axis, an array of integers of one shape."""
    if not key or len(key) != len(array._shape):
        return None
    for x in key:
        if type(x) is not ndarray or x._dtype.kind not in "iu" or x._shape != key[0]._shape:
            return None
    if not key[0]._shape or 0 in array._shape:
        return None
    for axis, indices in enumerate(key):
        require_within(indices, array._shape[axis], axis)
    values = [x._value for x in key]
    return values[0] if len(key) == 1 else apply("ravel_index", *values, shape=array._shape)


def _get(array: ndarray, key: tuple[Any, ...]) -> Any:
    if len(key) == 1 and masks.is_mask_for(key[0], array._shape):
        selected = masks.select(array, key[0])
        if (ndim := len(array._shape) - len(key[0]._shape) + 1) > 2:
            return ndarray._of(selected._value, _gathered_order(array, key, ndim))
        return selected
    if flat := _flat_indices(array, key):
        return ndarray._of(apply("take", array._value, flat))
    with scope(array._cell._value.session, current.trace):
        items = tuple(map(_item, key))
        is_element = not any(item is ... for item in items)
        if not any(map(_is_array, items)):
            if is_ragged(array):
                # A view's offset and strides would hold the size, so this is a copy.
                part = ndarray._of(indexing.get_item(array._value, items))
                part._writeable = False
                return part[()] if is_element and not part._shape else part
            view = _view(array, items)
            return view[()] if is_element and not view._shape else view
        try:
            value = indexing.get_item(array._value, _advanced_key(array, items, True))
        except InvalidArgument as cause:
            raise IndexError(str(cause)) if cause.reason == "BAD_ARGUMENT" else cause from None
    if value.like.ndim > 1:
        return ndarray._of(value, _gathered_order(array, items, value.like.ndim))
    return scalar._of(value) if is_element and not value.like.ndim else ndarray._of(value)


def _values(values: Any, array: ndarray) -> Any:
    """Converts what is assigned to an array or a number of the array's dtype, by NumPy's rules."""
    if type(values) is scalar and values._known is not None:
        values = values._known
    if holds_remote(values):
        return (
            values
            if type(values) is scalar and values.dtype == array.dtype
            else as_array(values, array.dtype)
        )
    local = np.empty(np.shape(values), array._dtype)
    local[...] = values
    if not local.ndim:
        return local[()]
    with scope(array._cell._value.session, current.trace):
        return as_array(local)


def assign(view: ndarray, values: Any) -> None:
    """Writes values over a whole view, broadcasting and converting them."""
    if not view._writeable:
        raise ValueError("assignment destination is read-only")
    if not _write(view, view._offset, view._shape, view._strides, values, ""):
        _convert_and_write(view, values)


def _write(
    array: ndarray, offset: Offset, shape: Shape, strides: Shape, values: Any, label: str
) -> bool:
    """Writes to a view of an array's cell, if the values need no converting. Says if it did."""
    cell, dtype, kind = array._cell, array._dtype, type(values)
    if 0 in shape:
        return False
    if kind is ndarray and values._dtype == dtype and values._shape == shape:
        if values._cell is cell and values._strides == strides:
            # As after `x[i] += 1`, whose view has been written through already.
            there = values._offset
            if there is offset or (type(there) is type(offset) is int and there == offset):
                return True
        new = values._cell.operand(values._offset, shape, values._strides, dtype, label)
    elif kind is scalar and values._known is None and values.dtype == dtype:
        new = values._held
    elif cell.mirror is None and is_held_by(values, dtype):
        new = values
    else:
        return False
    cell.write(offset, shape, strides, dtype, new, label)
    return True


def _convert_and_write(view: ndarray, values: Any) -> None:
    cell = view._cell
    values = _values(values, view)
    if not isinstance(values, ValueHolder):
        cell.write_number(view._offset, view._shape, view._strides, values)
        return
    if values.shape != view._shape:
        spare = max(values.ndim - view.ndim, 0)
        fitted = (
            as_array(values).reshape(values.shape[spare:])
            if spare and set(values.shape[:spare]) == {1}
            else values
        )
        sizes = zip(reversed(fitted.shape), reversed(view._shape), strict=False)
        if fitted.ndim > view.ndim or any(have not in (1, want) for have, want in sizes):
            shapes = [str(x.shape).replace(" ", "") for x in (values, view)]
            raise ValueError(
                "could not broadcast input array from shape {} into shape {}".format(*shapes)
            )
        values = fitted
    if 0 not in view._shape:
        view._value = values._value


def _set(array: ndarray, key: tuple[Any, ...], values: Any, label: str) -> None:
    if found := basic_index(array._shape, array._strides, key):
        moved, shape, strides = found
        if array._writeable and _write(
            array, added(array._offset, moved), shape, strides, values, label
        ):
            return
        view = array._view(shape, strides, moved)
    elif _write_masked(array, key, values, label) or _write_elements(array, key, values, label):
        return
    else:
        with scope(array._cell._value.session, current.trace):
            key = tuple(map(_item, key))
            if any(map(_is_array, key)):
                _scatter(array, key, values)
                return
            view = _view(array, key)
    if not view._shape and type(values) is not scalar and np.ndim(values) and ... not in key:
        raise ValueError("setting an array element with a sequence.")
    assign(view, values)


def _write_masked(array: ndarray, key: tuple[Any, ...], values: Any, label: str) -> bool:
    """Writes a number or a vector through a mask of the array's shape. Says if it did."""
    if len(key) != 1 or not masks.is_mask_for(mask := key[0], array._shape):
        return False
    if mask._shape != array._shape or not array._writeable:
        return False
    if type(values) is ndarray:
        return masks.put(array, mask, values, label)
    if not issubclass(type(values), int | float | complex):
        return False
    new = values if is_held_by(values, array._dtype) else number_source(_values(values, array))
    masks.fill(array, mask._value, new, label)
    return True


def _write_elements(array: ndarray, key: tuple[Any, ...], values: Any, label: str) -> bool:
    """Writes values that need no converting at arrays of indices. Says if it did."""
    if not (key and type(key[0]) is ndarray and array._writeable):
        return False
    is_array = type(values) is ndarray
    if is_array and (values._dtype != array._dtype or values._shape != key[0]._shape):
        return False
    if not (is_array or is_held_by(values, array._dtype)) or not (
        flat := _flat_indices(array, key)
    ):
        return False
    masks.put_flat(array, flat, values._value if is_array else values, label)
    return True


def _scatter(array: ndarray, items: tuple[Any, ...], values: Any) -> None:
    if not array._writeable:
        raise ValueError("assignment destination is read-only")
    key, values = _advanced_key(array, items, False), _values(values, array)
    source = values if isinstance(values, ValueHolder) else values.item()
    try:
        with WRITING:
            array._value = indexing.set_item(array._value, key, source)
    except InvalidArgument as cause:
        kind = (
            IndexError if isinstance(cause, IndexError) or "indices" in str(cause) else ValueError
        )
        raise kind(str(cause)) if cause.reason == "BAD_ARGUMENT" else cause from None


SERVER[np.ndarray.__getitem__], SERVER[np.ndarray.__setitem__] = _get, _set
