"""Kernels that sort, and that search what is sorted."""

from ndwire.ops.dtypes import INT64, working_dtype
from ndwire.ops.record import Step
from ndwire.ops.spec import result_dtype
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.elementwise import promoted
from ndwire_server.kernels.indexing import checked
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
    dtype = result_dtype(*filter(None, step.inputs[:2]))
    if dtype.kind in "iu" and dtype.itemsize < x2.dtype.itemsize:
        # A Python integer may lie outside x1's range, and so at one of its ends.
        dtype = INT64
    if sorter is not None:
        x1 = x1[checked(device, sorter, len(x1))]
    ordered = dense(device, x1, working_dtype(dtype))
    values = dense(device, promoted(device, step.inputs[1], x2, dtype), working_dtype(dtype))

    def search(into: DeviceArray, part: DeviceArray) -> None:
        device.assign(into, device.xp.searchsorted(ordered, part, side=step.attrs["side"]))

    return map_into(device, device.empty(x2.shape, INT64), search, values, temporaries=True)


KERNELS: Kernels = {"sort": _sort, "argsort": _sort, "searchsorted": searchsorted}
