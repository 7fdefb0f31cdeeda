"""Narrows a value in a mount's file to the rows that are wanted, so that only those are read."""

from typing import Any

import numpy as np

from ndwire._arrays.values import Value
from ndwire.ops.spec import Shape
from ndwire.v1 import tensor_pb2


def narrowed(value: Value, start: int, stop: int) -> tuple[Value, int]:
    """Gives a value that has at least those rows, and the row of `value` at which it starts."""
    session, whole = value.session, value.file
    # A gradient for the value must see it being indexed.
    is_watched = any(value.spec in tape.dependent for tape in session.gradient_tapes)
    if whole is None or is_watched or stop - start == value.like.shape[0]:
        return value, 0
    part = tensor_pb2.FileTensor()
    part.CopyFrom(whole)
    part.rows.start, part.rows.stop = whole.rows.start + start, whole.rows.start + stop
    part.spec.shape[0] = stop - start
    return session.put_file(part), start


def for_key(value: Value, items: tuple[Any, ...]) -> tuple[Value, tuple[Any, ...]]:
    """Gives a narrower value, and the key that selects from it what a normalised key does here.

    A key that is in error is left as it is.
    """
    if not items or not value.like.shape:
        return value, items
    first, length = items[0], value.like.shape[0]
    if isinstance(first, slice):
        rows = range(length)[first]
        low, high = sorted((rows[0], rows[-1])) if rows else (0, -1)
        part, _ = narrowed(value, low, high + 1)
        first = slice(None, None, rows.step)
    elif type(first) is int and -length <= first < length:
        part, _ = narrowed(value, first % length, first % length + 1)
        first = 0
    elif _is_index_array(first, length):
        first = first.astype(np.int64) % length
        part, start = narrowed(value, int(first.min()), int(first.max()) + 1)
        first -= start
    else:
        return value, items
    return (value, items) if part is value else (part, (first, *items[1:]))


def _is_index_array(item: Any, length: int) -> bool:
    is_local = isinstance(item, np.ndarray) and item.dtype.kind in "iu" and item.size > 0
    return is_local and -length <= int(item.min()) and int(item.max()) < length


def for_window(value: Value, offset: Any, shape: Shape, strides: Shape) -> tuple[Value, Any]:
    """Gives a narrower value, and the offset in it of a window on this row-major one.

    An offset that is traced may stand for any row.
    """
    spec = value.like
    if type(offset) is not int or not spec.shape or not spec.size:
        return value, offset
    if 0 in shape:
        return narrowed(value, 0, 0)[0], 0
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    low = offset + sum(each for each in reaches if each < 0)
    high = offset + sum(each for each in reaches if each > 0)
    row = spec.size // spec.shape[0]
    part, start = narrowed(value, low // row, min(high // row + 1, spec.shape[0]))
    return part, offset - start * row
