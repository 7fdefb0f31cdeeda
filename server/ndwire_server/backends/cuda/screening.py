"""Checks the ranges of several arrays, with one wait for the GPU."""

from typing import Any

import numpy as np

from ndwire.ops.dtypes import real_dtype
from ndwire_server.backends.cuda.launching import C_TYPES, Kernel, launch
from ndwire_server.kernels.device import Bounds

# Threads that race to set the flag all write the same value.
_SCREEN = Kernel(
    "screen",
    "const T* x, Index count, double low, double high, double tiny, int* is_outside",
    """
  FOR_EACH(i, count) {
    const double value = (double)x[i];
    if (!(low <= value && value < high) || (value != 0 && fabs(value) < tiny)) *is_outside = 1;
  }
""",
)


def screen(xp: Any, *checks: Bounds) -> bool:
    """Says whether every array is within its bounds."""
    is_outside = xp.zeros((), np.int32)
    for array, *limits in checks:
        x = xp.ascontiguousarray(array)
        count, part = x.size, x.dtype
        if part.kind == "c":
            count, part = 2 * count, real_dtype(part)
        launch(xp, _SCREEN, count, x, count, *map(float, limits), is_outside, T=C_TYPES[part.name])
    return not is_outside.item()
