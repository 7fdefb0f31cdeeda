"""Functions that read or replace the elements that indices or conditions select."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array, op, result
from ndwire.numpy._dispatch import implements
from ndwire.numpy._positions import fitted


def along(a: Any, axis: Any) -> tuple[ndarray, int]:
    """Interprets an `axis` argument for which None, or a 0-d array, means the flat array."""
    a = as_array(a)
    if axis is None or not a.ndim:
        return a.reshape(-1), normalize_axis_index(axis or 0, 1)
    return a, normalize_axis_index(axis, a.ndim)


@implements(np.take)
def take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: Any = "raise") -> Any:
    a, axis = along(a, axis)
    return result(
        op("take", a, fitted(indices, a.shape[axis], mode, axis), axis=axis), out, "unsafe"
    )
