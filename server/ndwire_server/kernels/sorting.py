"""Kernels that sort, and that search what is sorted."""

import math
from typing import Literal, NamedTuple

import numpy as np

from ndwire.ops.dtypes import FLOAT64, INT64, working_dtype
from ndwire.ops.record import Step
from ndwire.ops.spec import result_dtype
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.elementwise import promoted
from ndwire_server.kernels.indexing import checked_indices
from ndwire_server.kernels.tiles import blocks, dense, map_into, map_rows, widened

# From this many sought elements, it pays to test whether the sorted ones are evenly spaced.
_MANY_SOUGHT = 4096
# With more, malloc gives the temporaries back to the system and faults them in for each block.
_INTERPOLATED_AT_ONCE = 1 << 16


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

    is_last = step.attrs["axis"] % x.ndim == x.ndim - 1
    if (
        device.kind != "cpu"
        and is_last
        and 0 < x.size <= max(x.shape[-1], device.block_bytes // 32)
    ):
        # It is one block, so the sorted copy is the result.
        return dense(device, ordered(x), x.dtype)
    return map_rows(device, device.empty(x.shape, x.dtype), x, step.attrs["axis"], ordered)


def argsort(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    descending = step.attrs["descending"]

    def order(rows: DeviceArray) -> DeviceArray:
        rows = widened(device, rows)
        if step.attrs["algorithm"]:
            return device.function("quick_argsort")(rows)[..., :: -1 if descending else 1]
        return stable_order(device, rows, descending=descending)

    return map_rows(device, device.empty(x.shape, INT64), x, step.attrs["axis"], order)


class _Spacing(NamedTuple):
    """How the elements of a nearly even host vector map to their indices."""

    first: float
    scale: float
    margin: float
    """No element's `places` is as far as this from its index."""

    def places(self, x: DeviceArray) -> DeviceArray:
        """Maps numbers to fractional indices. Rounding cannot make it decrease anywhere."""
        found = np.subtract(x, self.first, dtype=FLOAT64)
        found *= self.scale
        return found


def _even_spacing(ordered: DeviceArray) -> _Spacing | None:
    """Finds the spacing of a host vector's elements, if it is close to even."""
    if len(ordered) < 3 or ordered.dtype.kind not in "iuf":
        return None
    span = float(ordered[-1]) - float(ordered[0])
    if not 0 < span < math.inf:
        return None
    spacing = _Spacing(float(ordered[0]), (len(ordered) - 1) / span, 0)
    drift = float(np.abs(spacing.places(ordered) - np.arange(len(ordered))).max())
    return spacing._replace(margin=drift + 2.0**-40) if drift < 1 / 16 else None


def _interpolation_search(
    ordered: DeviceArray, sought: DeviceArray, side: Literal["left", "right"], spacing: _Spacing
) -> DeviceArray:
    """Computes where a vector's elements go, and compares only those that are near a boundary."""
    places = spacing.places(sought).clip(0, len(ordered) - 1)
    above = np.ceil(places)
    # A NaN becomes any integer, and is not clear.
    found = above.astype(INT64)
    above -= places
    is_clear = above > spacing.margin
    is_clear &= above < 1 - spacing.margin
    if len(near := np.flatnonzero(~is_clear)):
        close, nearest = sought[near], np.rint(places[near]).astype(INT64)
        boundary = ordered.take(nearest, mode="clip")
        is_before = close <= boundary if side == "left" else close < boundary
        found[near] = np.where(close == close, nearest + ~is_before, len(ordered))
    return found


def searchsorted(
    device: Device, step: Step, x1: DeviceArray, x2: DeviceArray, sorter: DeviceArray
) -> DeviceArray:
    specs = list(filter(None, step.inputs[:2]))
    # Integers are sought in x1's own dtype, since no other may hold both.
    are_integers = all(spec.dtype.kind in "iu" for spec in specs)
    dtype = x1.dtype if are_integers else result_dtype(*specs)
    if sorter is not None:
        x1 = x1[checked_indices(device, sorter, len(x1), step.inputs[2])]
    xp, ordered = device.xp, dense(device, x1, working_dtype(dtype))
    values = x2 if are_integers else widened(device, promoted(device, specs[1], x2, dtype))
    # Bisection mispredicts a branch at each turn. A histogram's edges and a grid need none.
    is_worth_testing = device.kind == "cpu" and x2.size >= max(_MANY_SOUGHT, 4 * len(ordered))
    spacing, side = _even_spacing(ordered) if is_worth_testing else None, step.attrs["side"]

    def search(into: DeviceArray, part: DeviceArray) -> None:
        sought = dense(device, part, ordered.dtype)
        if spacing:
            found = _interpolation_search(ordered, sought.ravel(), side, spacing).reshape(
                part.shape
            )
        else:
            found = xp.searchsorted(ordered, sought, side=side)
        if are_integers and not np.can_cast(part.dtype, dtype):
            # One that has wrapped lies beyond an end.
            limits, own = np.iinfo(dtype), np.iinfo(part.dtype)
            found = xp.where(part > min(limits.max, own.max), len(ordered), found)
            found = xp.where(part < max(limits.min, own.min), 0, found)
        device.assign(into, found)

    def search_in_cache(into: DeviceArray, part: DeviceArray) -> None:
        for tile in blocks(into.shape, _INTERPOLATED_AT_ONCE):
            search(into[tile], part[tile])

    out = device.empty(x2.shape, INT64)
    return map_into(device, out, search_in_cache if spacing else search, values, temporaries=True)


KERNELS: Kernels = {"sort": sort, "argsort": argsort, "searchsorted": searchsorted}
