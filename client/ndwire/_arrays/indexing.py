"""NumPy's rules for `x[key]` and `x[key] = values`, as a window, or as slices and a gather."""

import math
import operator
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ndwire._arguments import to_operand
from ndwire._arrays import file_rows
from ndwire._arrays.labels import caller
from ndwire._arrays.operands import ValueHolder, is_held_by, to_source
from ndwire._arrays.ragged import Ragged
from ndwire._arrays.recording import (
    TRACES,
    Recorder,
    Trace,
    current,
    is_unsized,
    ragged,
    require_sized_axis,
)
from ndwire._arrays.values import LOCAL_COPY_BYTES, Value
from ndwire._arrays.windows import basic_index, dense_strides, read_window, write_window
from ndwire.errors import Error, quote, within
from ndwire.ops.dtypes import FLOAT64, is_inexact
from ndwire.ops.families.indexing import gather, true_positions
from ndwire.ops.spec import Shape, invalid, out_of_range, padded, require_fits
from ndwire.ops.term import Term, slice_attributes

# The longest chain of keys, as in `x[0][1]`, that is answered from x's local copy.
_MAX_KEYS = 4


class _Selection(NamedTuple):
    """A parsed key: basic slices, then a reshape, then NumPy's advanced indices."""

    slices: list[slice]
    """One slice for each axis of x."""
    shape: list[int]
    """The shape after slicing: None adds an axis, an integer drops one, a mask merges several."""
    indices: dict[int, Term]
    """The advanced indices, by their axis in `shape`. Each is integers or a flat mask."""
    separated: bool
    """Whether the advanced indices are not adjacent. NumPy then puts their axes first."""


def _normalise_item(item: Any) -> Any:
    """Converts one part of a key to an int, a slice of ints, None, `...` or an array."""
    if item is None or item is ... or type(item) is int:
        return item
    if isinstance(item, slice):
        try:
            parts = (item.start, item.stop, item.step)
            item = slice(*[part if part is None else operator.index(part) for part in parts])
        except TypeError:
            raise out_of_range(f"a slice must be of integers, not {quote(item)}") from None
        if item.step == 0:
            raise invalid("a slice's step cannot be 0")
        return item
    if isinstance(item, list | tuple | range):
        item = to_operand(item, "an index").array
        item = item if item.size else item.astype(int)
    array: Any = item if isinstance(item, ValueHolder) else np.asarray(item)
    if array.dtype.kind in "biu":
        is_local = isinstance(array, np.ndarray)
        return int(array) if is_local and not array.ndim and array.dtype.kind != "b" else array
    if hasattr(item, "__index__") and not hasattr(item, "dtype"):
        return operator.index(item)
    raise out_of_range(
        f"an index must be an integer, a slice, None, ... or an integer or bool array, "
        f"not {quote(item)}"
    )


def _normalise_key(key: Any) -> tuple[Any, ...]:
    return tuple(map(_normalise_item, key)) if isinstance(key, tuple) else (_normalise_item(key),)


def _is_array(item: Any) -> bool:
    return isinstance(item, ValueHolder | np.ndarray)


def axes_consumed(item: Any) -> int:
    """Returns how many of the array's axes one part of a key indexes."""
    if item is None or item is ...:
        return 0
    return int(item.ndim) if _is_array(item) and item.dtype.kind == "b" else 1


def _with_axis_sizes(items: tuple[Any, ...], shape: Shape) -> Iterator[tuple[Any, Shape]]:
    """Yields each part of a key with the sizes of the axes that it indexes.

    An ellipsis takes the axes that are left over, and one is implied at the end.
    """
    spare = len(shape) - sum(map(axes_consumed, items))
    ellipses = sum(item is ... for item in items)
    if spare < 0 or ellipses > 1:
        problem = "too many indices" if spare < 0 else "more than one ellipsis"
        raise out_of_range(f"the key has {problem} for the shape {list(shape)}")
    axis = 0
    for item in items if ellipses else (*items, ...):
        yield item, shape[axis : (axis := axis + (spare if item is ... else axes_consumed(item)))]


def _require_within(index: int, size: int) -> None:
    if not -size <= index < size:
        raise out_of_range(f"the index {index} is out of range for an axis of size {size}")


def _index_term(recorder: Recorder, item: Any, sizes: Shape) -> Term:
    """Converts an index array or a mask to a term.

    A local one is checked against `sizes` here. A local mask becomes integers, so that the result's
    shape is known without asking the server.
    """
    is_mask = item.dtype.kind == "b"
    if is_mask and item.size and item.shape != sizes:
        raise out_of_range(f"a mask of shape {list(item.shape)} is on axes of sizes {list(sizes)}")
    if is_mask and not item.size:
        if any(have not in (0, want) for have, want in zip(item.shape, sizes, strict=True)):
            raise out_of_range(f"an empty mask {list(item.shape)} is on the sizes {list(sizes)}")
        item = np.zeros(0, int)
    elif isinstance(item, np.ndarray):
        if is_mask:
            item = np.flatnonzero(item)
        elif item.size:
            _require_within(int(item.min()), sizes[0])
            _require_within(int(item.max()), sizes[0])
    term = recorder.term(to_source(recorder.session, item, "an index"))
    return term.flatten() if is_mask else term


def _select(recorder: Recorder, shape: Shape, items: tuple[Any, ...]) -> _Selection:
    """Parses a normalised key for an array of that shape."""
    slices: list[slice] = []
    selected: list[int] = []
    indices: dict[int, Term] = {}
    for item, sizes in _with_axis_sizes(items, shape):
        if type(item) is int:
            _require_within(item, sizes[0])
            slices.append(slice(item, item + 1 or None))
        elif isinstance(item, slice):
            slices.append(item)
            selected.append(len(range(sizes[0])[item]))
        else:
            slices += [slice(None)] * len(sizes)
            if _is_array(item):
                indices[len(selected)] = _index_term(recorder, item, sizes)
            selected += sizes if item is ... else [math.prod(sizes)]
    advanced = [place for place, item in enumerate(items) if type(item) is int or _is_array(item)]
    return _Selection(
        slices, selected, indices, bool(advanced) and advanced[-1] - advanced[0] >= len(advanced)
    )


def _positions(mask: Term) -> Term:
    return mask.op("nonzero").flatten() if ragged() else true_positions(mask)


def _arrange(view: Term, selection: _Selection) -> tuple[list[int], list[Term], int]:
    """Plans the gather for a selection's advanced indices.

    Returns a permutation that makes the indexed axes adjacent, the indices as integers, and the
    first indexed axis after that permutation.
    """
    axes = list(selection.indices)
    indices = [_positions(i) if i.dtype.kind == "b" else i for i in selection.indices.values()]
    if selection.separated:
        return [*axes, *(axis for axis in range(view.ndim) if axis not in axes)], indices, 0
    return list(range(view.ndim)), indices, axes[0]


def _window(value: Value, items: tuple[Any, ...]) -> tuple[int, Shape, Shape] | None:
    """Gives the offset, shape and strides that a key selects, if a window suits it best.

    A window on a view would copy all of that. In a trace, indices never change, and slices can be
    batched more cheaply. Any key that is in error is also left to `_select`.
    """
    session, spec = value.session, value.like
    if value.is_view or current.trace or session.gradient_tapes or not session.stream.feature_level:
        return None
    try:
        found = basic_index(spec.shape, dense_strides(spec.shape), items)
    except (TypeError, ValueError):
        return None
    return found if found and 0 < math.prod(found[1]) < spec.size else None


def get_item(value: Value, key: Any, label: str = "") -> Value:
    """Records `value[key]`."""
    if value.file is not None:
        value, key = file_rows.for_key(value, _normalise_key(key))
    items = key if type(key) is tuple else (key,)
    if not (window := _window(value, items)):
        return _get_selection(value, key)
    offset, shape, strides = window
    return _with_origin(read_window(value, offset, shape, strides, label or caller()), value, items)


def _with_origin(part: Value, value: Value, items: tuple[Any, ...]) -> Value:
    whole, keys = value.whole()
    if whole.like.nbytes <= LOCAL_COPY_BYTES and len(keys) < _MAX_KEYS:
        part.origin = weakref.ref(whole), (*keys, _normalise_key(items))
    return part


def _slice_unsized(
    value: Value, items: tuple[Any, ...], trace: Trace, sizes: Ragged
) -> tuple[Value, tuple[Any, ...]]:
    """Applies a key's slices of axes of unknown size, and returns what is left of the key."""
    rest, axis = [], 0
    for item, lengths in _with_axis_sizes(items, value.spec.shape):
        if isinstance(item, slice) and axis in sizes.unknown_axes(value.spec):
            step = sizes.slice_step(value.spec, axis, item, caller())
            (value,), item = trace.append(step, [value], value.session), slice(None)
        rest.append(item)
        axis += len(lengths)
    return value, tuple(rest[: len(items)])


def _get_selection(value: Value, key: Any) -> Value:
    recorder, items = Recorder(value.session), _normalise_key(key)
    if (trace := current.trace) and trace.ragged and trace.ragged.unknown_axes(value.spec):
        value, items = _slice_unsized(value, items, trace, trace.ragged)
    x = recorder.term(value)
    selection = _select(recorder, x.shape, items)
    view = x.sliced(selection.slices).reshape(selection.shape)
    if selection.indices:
        order, indices, axis = _arrange(view, selection)
        merged, positions = gather(view.permute(order), indices, axis)
        return recorder.value(merged.op("take", positions, axis=axis))
    result = recorder.value(view)
    return value if result is value else _with_origin(result, value, items)


def _drop_leading_ones(values: Term, ndim: int) -> Term:
    """Drops leading axes of size 1 down to `ndim` axes, as NumPy does for assigned values."""
    spare = max(values.ndim - ndim, 0)
    return values.reshape(values.shape[spare:]) if set(values.shape[:spare]) == {1} else values


def _assign_advanced(view: Term, selection: _Selection, values: Term) -> Term:
    """Returns `view` with `values` written at the selection's advanced indices."""
    (axis, mask), *others = selection.indices.items()
    if mask.dtype.kind == "b" and not others and not selection.separated:
        values = _drop_leading_ones(values, view.ndim)
        if padded(values.shape, view.ndim)[axis] == 1:
            # Every selected element gets the same values, so `where` does it without counting them.
            require_fits("values", values, view.shape)
            return mask.along(axis, view.ndim).choose(values.astype(view.dtype), view)
    order, indices, axis = _arrange(view, selection)
    moved = view.permute(order)
    merged, positions = gather(moved, indices, axis)
    values = _drop_leading_ones(values, merged.ndim + positions.ndim - 1)
    updated = merged.op("index_put", positions, values, axis=axis).reshape(moved.shape)
    return updated.permute([order.index(axis) for axis in range(view.ndim)])


def set_item(value: Value, key: Any, argument: Any, label: str = "") -> Value:
    """Records `value[key] = argument`, and returns the result as a new value."""
    if TRACES and is_unsized(value):
        _require_whole_axes(value, _normalise_key(key))
    elif window := _window(value, key if type(key) is tuple else (key,)):
        (offset, shape, strides), dtype = window, value.like.dtype
        if isinstance(argument, ValueHolder):
            new = argument._value
            is_ready = new.like.dtype == dtype and new.like.shape in (shape, ())
        else:
            new, is_ready = argument, is_held_by(argument, dtype)
        if is_ready:
            return write_window(value, offset, shape, strides, new, label or caller())
    return _set_selection(value, key, argument)


def _require_whole_axes(value: Value, items: tuple[Any, ...]) -> None:
    """Refuses a write to an integer or a slice of an axis whose size is a guess."""
    axis = 0
    for item, lengths in _with_axis_sizes(items, value.spec.shape):
        if item != slice(None) if isinstance(item, slice) else type(item) is int:
            require_sized_axis(value, axis)
        axis += len(lengths)


def _set_selection(value: Value, key: Any, argument: Any) -> Value:
    recorder = Recorder(value.session)
    x = recorder.term(value)
    selection = _select(recorder, x.shape, _normalise_key(key))
    spans = [range(size)[part] for size, part in zip(x.shape, selection.slices, strict=True)]
    region = tuple(map(len, spans))
    try:
        is_truncated = type(argument) is float and x.dtype.kind in "iu"
        is_huge = type(argument) is int and not -(2**63) <= argument < 2**64
        if is_huge and is_inexact(x.dtype):
            argument = to_operand(argument, "values", FLOAT64).array
        elif isinstance(argument, list | tuple) or is_truncated or is_huge:
            # Python's numbers go straight to x's dtype, and one that does not fit is an error.
            argument = to_operand(argument, "values", x.dtype).array
        values = recorder.term(to_source(value.session, argument, "values"))
        if selection.indices:
            view = x.sliced(selection.slices).reshape(selection.shape)
            values = _assign_advanced(view, selection, values).reshape(region)
        else:
            values = _drop_leading_ones(values, len(selection.shape))
            require_fits("values", values, tuple(selection.shape))
            # Only axes of size 1 differ between the selection and the region.
            pairs = zip(selection.shape, padded(values.shape, len(selection.shape)), strict=True)
            sizes = (have for want, have in pairs if want != 1)
            values = values.reshape(
                [1 if n == 1 else next(sizes) for n in region] if values.ndim else ()
            )
        if spans == [*map(range, x.shape)]:
            if is_unsized(value):
                return recorder.value(values.astype(x.dtype).op("expand_as", x))
            return recorder.value(values.astype(x.dtype).expand(x.shape))
        return recorder.value(x.op("slice_put", values, **slice_attributes(spans)))
    except Error as cause:
        raise within("assignment", cause) from None
