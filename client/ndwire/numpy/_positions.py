"""Functions that find, check and convert the positions of elements."""

import math
from typing import Any

import numpy as np

from ndwire._arrays import recording
from ndwire.numpy import _ragged as ragged
from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array, holds_remote, is_tracing, known, op, result
from ndwire.numpy._dispatch import implements
from ndwire.numpy._indexing import bounds, require_within
from ndwire.numpy._layout import to_shape
from ndwire.ops.spec import Shape, invalid

_MODES = {"clip": "clip", "wrap": "wrap", "raise": "raise", 0: "clip", 1: "wrap", 2: "raise"}


def as_indices(indices: Any) -> Any:
    """Converts an argument to integers. They stay local if they are, where checks are free."""
    if not holds_remote(indices) and not isinstance(indices, np.ndarray):
        return np.asarray(indices, np.intp)
    found = as_array(indices) if holds_remote(indices) else indices
    if found.dtype.kind not in "biu":
        raise invalid("indices must be integers")
    return found.astype(np.intp, copy=False)


def mode_name(mode: Any) -> str:
    """Interprets the `mode` argument that says what an index out of range means."""
    if mode is not None and mode not in _MODES:
        raise invalid("the mode must be clip, wrap or raise")
    return _MODES.get(mode, "raise")


def fitted(indices: Any, size: int, mode: Any, axis: int = 0) -> ndarray:
    """Brings indices into the range of an axis by a `mode`, or raises `IndexError`."""
    indices, mode = as_indices(indices), mode_name(mode)
    if mode == "raise" or not size:
        require_within(indices, size, axis)
        return as_array(indices)
    found = as_array(indices)
    moved: ndarray = (
        op("remainder", found, size) if mode == "wrap" else op("clip", found, 0, size - 1)
    )
    return moved


def is_within(indices: Any, size: int) -> bool:
    """Says whether every index is from 0 to below `size`. In a traced program it assumes so."""
    if not indices.size or (is_tracing() and known(indices) is None):
        return True
    least, most = bounds(indices, size)
    if least < 0 and type(indices) is ndarray and known(indices) is None:
        # Those bounds may be of all the memory that the indices are viewed or selected from.
        least = int(op("min", indices))
    return least >= 0 and most < size


def bounded(indices: ndarray, size: int) -> ndarray:
    """Notes that new indices are in range for an axis, which spares their use a round trip."""
    indices._cell.bounds = 0, max(size - 1, 0)
    return indices


def true_positions(mask: Any, count: int) -> ndarray:
    """Finds the flat indices of a mask's true elements, whose number is known."""
    return bounded(op("flatnonzero", mask, size=count), mask.size)


@implements(np.flatnonzero)
def flatnonzero(a: Any) -> Any:
    if (local := known(a)) is not None and local.dtype.kind == "b":
        return as_array(np.flatnonzero(local))
    a = as_array(a)
    if local is None and recording.ragged():
        return ragged.flatnonzero(a)
    mask = a.astype(bool, copy=False)
    count = int(op("count_nonzero", mask) if local is None else np.count_nonzero(local))
    return true_positions(mask, count)


def coordinates(flat: ndarray, shape: Shape) -> tuple[ndarray, ...]:
    """Converts row-major flat indices, which are in range, to an index for each axis."""
    found = []
    for size in shape[:0:-1]:
        outer = op("floor_divide", flat, size or 1)
        found.append(bounded(op("subtract", flat, op("multiply", outer, size)), size))
        flat = outer
    return (bounded(flat.copy(), shape[0]), *found[::-1]) if shape else ()


@implements(np.nonzero)
def nonzero(a: Any) -> Any:
    if not (a := as_array(a)).ndim:
        raise invalid("a needs an axis")
    if (local := known(a)) is not None:
        return tuple(map(as_array, np.nonzero(local)))
    return coordinates(flatnonzero(a), a.shape)


@implements(np.argwhere)
def argwhere(a: Any) -> Any:
    if not (a := as_array(a)).ndim:
        return argwhere(a[None])[:, :0]
    return bounded(op("stack", *nonzero(a), axis=1), max(a.shape))


def _is_fortran(order: Any) -> bool:
    if order not in ("C", "c", "F", "f", None):
        raise invalid("the order must be C or F")
    return order in ("F", "f")


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any, order: Any = "C") -> Any:
    if not holds_remote(indices):
        found = np.unravel_index(indices, to_shape(shape), order)
        return tuple(as_array(x) if x.ndim else x for x in found)
    shape, flat, step = to_shape(shape), as_indices(indices), -1 if _is_fortran(order) else 1
    if min(shape, default=0) < 0 or (flat.ndim and not shape):
        raise invalid("the shape does not suit the indices")
    if not is_within(flat, size := math.prod(shape)):
        raise ValueError(f"an index is out of bounds for array with size {size}")
    return tuple(map(result, coordinates(flat, shape[::step])[::step]))


@implements(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: Any = "C") -> Any:
    shape, step = to_shape(dims), -1 if _is_fortran(order) else 1
    if not holds_remote(multi_index):
        return result(as_array(np.ravel_multi_index(multi_index, shape, mode, order)))
    modes = list(mode) if isinstance(mode, list | tuple) else [mode] * len(shape)
    if not len(multi_index) == len(modes) == len(shape) or math.prod(shape) >= 2**63:
        raise invalid("each axis needs one index and one mode")
    indices = []
    for place, size in enumerate(shape):
        index, name = as_indices(multi_index[place]), mode_name(modes[place])
        if (name == "raise" or not size) and not is_within(index, size):
            raise ValueError("invalid entry in coordinates array")
        indices.append(as_array(index) if name == "raise" else fitted(index, size, name))
    flat = op("ravel_index", *indices[::step], shape=shape[::step])
    return result(bounded(flat, math.prod(shape)))
