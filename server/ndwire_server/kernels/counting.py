"""The kernel that counts how often each integer occurs."""

from ndwire.errors import error
from ndwire.ops.dtypes import INT64, UINT64
from ndwire.ops.families.counting import COUNTED_AT_ONCE
from ndwire.ops.record import Step
from ndwire_server.kernels.device import Bounds, Device, DeviceArray, Kernels
from ndwire_server.kernels.tiles import blocks, dense


def bincount(device: Device, step: Step, x: DeviceArray, weights: DeviceArray) -> DeviceArray:
    out = device.xp.zeros(step.out.shape, step.out.dtype)
    # A GPU's atomic addition of 64 bits is unsigned, and wraps to the same bits.
    totals = out.view(UINT64) if out.dtype == INT64 else out
    is_screened = False
    if device.screen and x.flags.c_contiguous:
        is_screened = device.screen(Bounds(x, 0, out.size))
    for tile in blocks(x.shape, min(device.block_bytes // 8, COUNTED_AT_ONCE)) if x.size else ():
        device.checkpoint()
        bins = dense(device, x[*tile, ...], INT64).reshape(-1)
        # As unsigned, a negative integer is too large, so one pass checks both ends.
        if not is_screened and int(bins.view(UINT64).max()) >= out.size:
            raise error("BAD_VALUE", f"x must be 0 or more, and below the size {out.size}")
        if weights is None:
            terms = UINT64.type(1)
        else:
            terms = dense(device, weights[*tile, ...], out.dtype).reshape(-1).view(totals.dtype)
        device.xp.add.at(totals, bins, terms)
    return out


KERNELS: Kernels = {"bincount": bincount}
