"""Kernels that find elements by rank, without sorting all of them."""

import math

from ndwire.ops.dtypes import BOOL, INT64
from ndwire.ops.families.selection import SORTED_RATIO
from ndwire.ops.record import Step
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.indexing import checked_indices
from ndwire_server.kernels.sorting import stable_order
from ndwire_server.kernels.tiles import dense, map_rows, widened

# Sorting fewer elements than this takes less time than the calls that would avoid it.
_FEW_ELEMENTS = 512


def _least(device: Device, chunks: DeviceArray) -> DeviceArray:
    """Finds the least element along the last axis. It is NaN only if all of them are."""
    xp, least = device.xp, chunks.min(axis=-1)
    if chunks.dtype.kind != "f" or not xp.isnan(least).any():
        return least
    missing = xp.isnan(chunks)
    return xp.where(missing.all(axis=-1), least, xp.where(missing, math.inf, chunks).min(axis=-1))


def _top_indices(device: Device, rows: DeviceArray, k: int, largest: bool) -> DeviceArray:
    """Finds the first k indices of each row's stable order.

    A row is cut into chunks, and one pass finds each chunk's best element. Only the k best chunks
    can hold any of the k best elements, so two far smaller problems are left.
    """
    xp, (*batch, length) = device.xp, rows.shape
    if length < SORTED_RATIO * k or rows.size < _FEW_ELEMENTS or rows.dtype.kind == "c":
        return stable_order(device, rows, descending=largest)[..., :k]
    width = math.isqrt(length // k)
    whole = length - length % width
    chunks = rows[..., :whole].reshape(*batch, -1, width)
    best = chunks.max(axis=-1) if largest else _least(device, chunks)
    # The candidates keep the order of their indices, which decides ties.
    chosen = device.function("sort")(_top_indices(device, best, k, largest))
    candidates = device.empty((*batch, k * width + length - whole), INT64)
    members = chosen[..., None] * width + xp.arange(width)
    device.assign(candidates[..., : k * width], members.reshape(*batch, -1))
    device.assign(candidates[..., k * width :], xp.arange(whole, length))
    found = _top_indices(device, xp.take_along_axis(rows, candidates, axis=-1), k, largest)
    return xp.take_along_axis(candidates, found, axis=-1)


def top_k(device: Device, step: Step, x: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
    k, axis, largest = step.attrs["k"], step.attrs["axis"] % x.ndim, step.attrs["largest"]
    indices = device.empty(step.out.shape, INT64)
    if not indices.size:
        return device.empty(indices.shape, x.dtype), indices
    map_rows(
        device,
        indices,
        x,
        axis,
        lambda rows: _top_indices(device, widened(device, rows), k, largest),
    )
    return dense(device, device.xp.take_along_axis(x, indices, axis=axis), x.dtype), indices


def _partition(device: Device, step: Step, x: DeviceArray, kth: DeviceArray) -> DeviceArray:
    out, axis = device.empty(x.shape, step.out.dtype), step.attrs["axis"]
    if not out.size:
        return out
    partition = device.function(step.op.name)
    distinct = checked_indices(device, kth, x.shape[axis], step.inputs[1])
    # A caller may list an index for each row, and most of those repeat. A GPU just sorts.
    if device.kind == "cpu":
        listed = device.xp.zeros(x.shape[axis], BOOL)
        listed[distinct] = True
        distinct = device.xp.flatnonzero(listed)
    return map_rows(device, out, x, axis, lambda rows: partition(widened(device, rows), distinct))


KERNELS: Kernels = {"top_k": top_k, "partition": _partition, "argpartition": _partition}
