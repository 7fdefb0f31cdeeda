"""Piecewise linear interpolation."""

import numpy as np

from ndwire.ops.dtypes import FLOAT64
from ndwire.ops.record import Step
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.tiles import copy, dense, map_into


def _by_search(
    device: Device, x: DeviceArray, knots: DeviceArray, values: DeviceArray
) -> DeviceArray:
    """Interpolates in passes over whole arrays, with NumPy's results at inf and NaN."""
    xp = device.xp
    found = xp.searchsorted(knots, x, side="right")
    before, after = xp.maximum(found - 1, 0), xp.minimum(found, len(knots) - 1)
    low, high = values[before], values[after]
    slope = (high - low) / (knots[after] - knots[before])
    y = slope * (x - knots[before]) + low
    y = xp.where(xp.isnan(y), slope * (x - knots[after]) + high, y)
    y = xp.where((x == knots[before]) | (before == after) | (xp.isnan(y) & (low == high)), low, y)
    return xp.where(xp.isnan(x), x, y) if len(knots) > 1 else y


def interp(
    device: Device, step: Step, x: DeviceArray, xp: DeviceArray, fp: DeviceArray
) -> DeviceArray:
    # NumPy would copy a read-only table again for each block.
    knots, values = copy(device, xp, FLOAT64), copy(device, fp, FLOAT64)

    def fill(into: DeviceArray, part: DeviceArray) -> None:
        points = dense(device, part, FLOAT64)
        if device.kind == "cpu":
            device.assign(into, np.asarray(np.interp(points, knots, values)))
        else:
            device.assign(into, _by_search(device, points, knots, values))

    return map_into(device, device.empty(x.shape, step.out.dtype), fill, x, temporaries=True)


KERNELS: Kernels = {"interp": interp}
