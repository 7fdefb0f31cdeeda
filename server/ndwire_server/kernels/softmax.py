"""The softmax kernel, which makes its passes in one buffer."""

from collections.abc import Callable

from ndwire.ops.dtypes import FLOAT64, working_dtype
from ndwire.ops.families.reduction import reduced_axes, reduced_shape
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.folds import Reduction, run_reduction
from ndwire_server.kernels.tiles import copy, dense, map_into

# From this size, a reduction is shared among cores.
_SHARED_BYTES = 4 << 20


def _softmax(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    xp, dtype, (spec,) = device.xp, working_dtype(step.out.dtype), filter(None, step.inputs)
    axes = reduced_axes(spec, step.attrs["axis"])
    if not x.size:
        return device.empty(x.shape, step.out.dtype)

    def along_axes(
        each: Callable[..., DeviceArray], combine: Callable[..., DeviceArray], terms: DeviceArray
    ) -> DeviceArray:
        if terms.nbytes < _SHARED_BYTES:
            return xp.asarray(each(terms), dtype)
        reduction = Reduction(lambda fold: fold(each, combine), copies=False)
        reduced = step._replace(outputs=(Spec(dtype, reduced_shape(spec, axes)),))
        return run_reduction(lambda *_: reduction, device, reduced, terms)

    def exponentiate(out: DeviceArray, block: DeviceArray, shift: DeviceArray) -> None:
        xp.exp(xp.subtract(block, shift, out=out), out=out)

    if x.dtype == dtype:
        powers = device.empty(x.shape, dtype)
    else:
        powers = x = copy(device, x, dtype)
    peak = along_axes(device.reducer("max", axes), xp.maximum, x)
    map_into(device, powers, exponentiate, x, xp.where(xp.isinf(peak), 0, peak))
    total = along_axes(device.reducer("sum", axes, FLOAT64), xp.add, powers)
    map_into(device, powers, lambda out, total: xp.divide(out, total, out=out), total)
    return dense(device, powers, step.out.dtype)


KERNELS: Kernels = {"softmax": _softmax}
