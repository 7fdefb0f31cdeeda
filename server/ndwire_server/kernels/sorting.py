"""Kernels that sort, and that search what is sorted."""

import numpy as np

from ndwire.ops.dtypes import INT64, working_dtype
from ndwire.ops.record import Step
from ndwire.ops.spec import result_dtype
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.elementwise import promoted
from ndwire_server.kernels.indexing import checked_indices
from ndwire_server.kernels.tiles import dense, map_into, map_rows, widened


def _sort(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    sort = device.function(step.op.name)

    def ordered(rows: DeviceArray) -> DeviceArray:
        rows = widened(device, rows)
        if not step.attrs["descending"]:
            return sort(rows)
        # Reversing twice keeps equal elements in their order.
        result = sort(rows[..., ::-1])[..., ::-1]
        return rows.shape[-1] - 1 - result if step.op.name == "argsort" else result

    out = device.empty(step.out.shape, step.out.dtype)
    return map_rows(device, out, x, step.attrs["axis"], ordered)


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

    def search(into: DeviceArray, part: DeviceArray) -> None:
        sought = dense(device, part, ordered.dtype)
        found = xp.searchsorted(ordered, sought, side=step.attrs["side"])
        if are_integers and not np.can_cast(part.dtype, dtype):
            # One that has wrapped lies beyond an end.
            limits, own = np.iinfo(dtype), np.iinfo(part.dtype)
            found = xp.where(part > min(limits.max, own.max), len(ordered), found)
            found = xp.where(part < max(limits.min, own.min), 0, found)
        device.assign(into, found)

    return map_into(device, device.empty(x2.shape, INT64), search, values, temporaries=True)


KERNELS: Kernels = {"sort": _sort, "argsort": _sort, "searchsorted": searchsorted}
