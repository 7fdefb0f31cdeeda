"""Kernels that sort, and that search what is sorted."""

import math
from typing import Literal

import numpy as np

from ndwire.ops.dtypes import FLOAT64, INT64, working_dtype
from ndwire.ops.record import Step
from ndwire.ops.spec import result_dtype
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.elementwise import promoted
from ndwire_server.kernels.indexing import checked_indices
from ndwire_server.kernels.tiles import dense, map_into, map_rows, widened

# From this many sought elements, it pays to test whether the sorted ones are evenly spaced.
_MANY_SOUGHT = 4096


def stable_order(device: Device, rows: DeviceArray, *, descending: bool) -> DeviceArray:
    """Finds the indices that sort each row, with equal elements in their order."""
    argsort = device.function("argsort")
    if not descending:
        return argsort(rows)
    # Reversing twice keeps equal elements in their order.
    return rows.shape[-1] - 1 - argsort(rows[..., ::-1])[..., ::-1]


def sort(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    direction = slice(None, None, -1 if step.attrs["descending"] else 1)

    def ordered(rows: DeviceArray) -> DeviceArray:
        return device.function("sort")(widened(device, rows)[..., direction])[..., direction]

    return map_rows(device, device.empty(x.shape, x.dtype), x, step.attrs["axis"], ordered)


def argsort(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    descending = step.attrs["descending"]

    def order(rows: DeviceArray) -> DeviceArray:
        rows = widened(device, rows)
        if step.attrs["algorithm"]:
            return device.function("quick_argsort")(rows)[..., :: -1 if descending else 1]
        return stable_order(device, rows, descending=descending)

    return map_rows(device, device.empty(x.shape, INT64), x, step.attrs["axis"], order)


def _even_spacing(ordered: DeviceArray) -> float | None:
    """Finds the gap between a host vector's elements, if they are close to evenly spaced."""
    if len(ordered) < 3 or ordered.dtype.kind not in "iuf":
        return None
    gap = (float(ordered[-1]) - float(ordered[0])) / (len(ordered) - 1)
    if not 0 < gap < math.inf:
        return None
    drift = np.arange(len(ordered)) * gap + float(ordered[0]) - ordered
    return gap if np.abs(drift).max() < gap / 16 else None


def _interpolation_search(
    ordered: DeviceArray, sought: DeviceArray, *, side: Literal["left", "right"], gap: float
) -> DeviceArray:
    """Computes each element's place among evenly spaced ones, and bisects where that is wrong."""
    guess = np.subtract(sought, ordered[0], dtype=FLOAT64)
    guess /= gap
    # A NaN becomes any integer, which is then clipped like the rest.
    found = guess.astype(INT64).clip(0, len(ordered) - 2)
    below, above = ordered.take(found), ordered[1:].take(found)
    if side == "left":
        fits = (below < sought) & (sought <= above)
    else:
        fits = (below <= sought) & (sought < above)
    found += 1
    misses = np.flatnonzero(~fits)
    found.put(misses, np.searchsorted(ordered, sought.take(misses), side))
    return found


def searchsorted(
    device: Device, step: Step, x1: DeviceArray, x2: DeviceArray, sorter: DeviceArray
) -> DeviceArray:
    specs = list(filter(None, step.inputs[:2]))
    # Integers are sought in x1's own dtype, since no other may hold both.
    are_integers = all(spec.dtype.kind in "iu" for spec in specs)
    dtype = x1.dtype if are_integers else result_dtype(*specs)
    if sorter is not None:
        x1 = x1[checked_indices(device, sorter, len(x1))]
    xp, ordered = device.xp, dense(device, x1, working_dtype(dtype))
    values = x2 if are_integers else widened(device, promoted(device, specs[1], x2, dtype))
    # Bisection mispredicts a branch at each turn. A histogram's edges and a grid need none.
    is_worth_testing = device.kind == "cpu" and x2.size >= max(_MANY_SOUGHT, 4 * len(ordered))
    gap, side = _even_spacing(ordered) if is_worth_testing else None, step.attrs["side"]

    def search(into: DeviceArray, part: DeviceArray) -> None:
        sought = dense(device, part, ordered.dtype)
        if gap:
            found = _interpolation_search(ordered, sought, side=side, gap=gap)
        else:
            found = xp.searchsorted(ordered, sought, side=side)
        if are_integers and not np.can_cast(part.dtype, dtype):
            # One that has wrapped lies beyond an end.
            limits, own = np.iinfo(dtype), np.iinfo(part.dtype)
            found = xp.where(part > min(limits.max, own.max), len(ordered), found)
            found = xp.where(part < max(limits.min, own.min), 0, found)
        device.assign(into, found)

    return map_into(device, device.empty(x2.shape, INT64), search, values, temporaries=True)


KERNELS: Kernels = {"sort": sort, "argsort": argsort, "searchsorted": searchsorted}
