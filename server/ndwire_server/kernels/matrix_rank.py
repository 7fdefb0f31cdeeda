"""The rank of matrices: counted from cheap bounds where they settle it, and by SVD elsewhere."""

from typing import NamedTuple

import numpy as np

from ndwire.errors import error
from ndwire.ops.dtypes import FLOAT64, INT64, is_inexact, working_dtype
from ndwire.ops.families.matrix_rank import footprint
from ndwire.ops.record import Step
from ndwire.ops.spec import Shape, broadcast_axes
from ndwire.wire.tensors import spec_of
from ndwire_server.kernels import spectrum
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.tiles import dense, in_groups


class _Tolerance(NamedTuple):
    absolute: DeviceArray
    relative: float


def _tolerance(device: Device, step: Step, x: DeviceArray, tol: DeviceArray) -> _Tolerance:
    if tol is not None:
        tol = dense(device, tol, FLOAT64)
        if not (tol >= 0).all():
            raise error("BAD_VALUE", f"tol must be 0 or more, but it holds {float(tol.min())}")
        return _Tolerance(tol, 0.0)
    atol, rtol = step.attrs["atol"] or 0.0, step.attrs["rtol"]
    if rtol is None:
        eps = np.finfo(working_dtype(x.dtype) if is_inexact(x.dtype) else FLOAT64).eps
        rtol = 0.0 if atol else float(eps) * max(x.shape[-2:])
    return _Tolerance(device.xp.full((), atol, FLOAT64), rtol)


def _count(
    device: Device,
    values: DeviceArray,
    against: DeviceArray,
    shift: DeviceArray,
    batch: Shape,
    tolerance: _Tolerance,
) -> DeviceArray:
    """Counts each matrix's `values` that pass the threshold that its `against` values set."""
    xp = device.xp
    absolute = xp.ldexp(tolerance.absolute[..., None], shift.reshape(*batch, 1))
    # fmax, because an infinite rtol times a zero matrix is NaN.
    threshold = xp.fmax(absolute, tolerance.relative * against.max(axis=1).reshape(*batch, 1))
    return xp.asarray((values.reshape(*batch, -1) > threshold).sum(axis=-1, dtype=INT64))


def matrix_rank(device: Device, step: Step, x: DeviceArray, tol: DeviceArray) -> DeviceArray:
    xp = device.xp
    tolerance = _tolerance(device, step, x, tol)
    if not x.size:
        return xp.zeros(step.out.shape, INT64)
    batch = x.shape[:-2]
    stack = dense(device, x, x.dtype).reshape(-1, *x.shape[-2:])
    spectrum.require_finite(device, stack)
    low = device.empty((len(stack), min(x.shape[-2:])), FLOAT64)
    shift = xp.zeros(len(stack), np.int32)

    def count(values: DeviceArray, against: DeviceArray) -> DeviceArray:
        return _count(device, values, against, shift, batch, tolerance)

    def solve_hermitian(span: slice) -> None:
        low[span], shift[span] = spectrum.hermitian(device, stack[span])

    if step.attrs["hermitian"]:
        in_groups(device, len(stack), footprint(spec_of(stack)), solve_hermitian)
        return count(low, low)

    high = device.empty(low.shape, FLOAT64)
    sole_rtol = 0.0 if step.attrs["atol"] else tolerance.relative

    def bound(span: slice) -> None:
        shift[span] = spectrum.scaling(device, stack[span])
        low[span], high[span] = spectrum.bounds(device, stack[span], shift[span], sole_rtol)

    in_groups(device, len(stack), footprint(spec_of(stack)), bound)
    rank = count(low, high)
    suspect = xp.asarray(rank != count(high, low))
    if not suspect.any():
        return rank
    if axes := broadcast_axes(batch, step.out.shape):
        suspect = suspect.any(axis=axes)
    undecided = xp.flatnonzero(suspect)

    def solve(span: slice) -> None:
        chosen = undecided[span]
        # A lone matrix may be huge, and a slice of it is no copy.
        index = chosen if len(chosen) > 1 else slice(int(chosen[0]), int(chosen[0]) + 1)
        values = spectrum.exact(device, stack[index], shift[index])
        low[index] = high[index] = values

    in_groups(device, len(undecided), footprint(spec_of(stack)), solve)
    return count(low, high)


KERNELS: Kernels = {"matrix_rank": matrix_rank}
