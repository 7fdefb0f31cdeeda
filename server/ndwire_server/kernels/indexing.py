"""Kernels that read, replace or join elements by position."""

import math
from collections.abc import Iterator
from contextlib import suppress

from ndwire.errors import error
from ndwire.ops.dtypes import BOOL, INT64, UINT64, Dtype, real_dtype, working_dtype
from ndwire.ops.families.indexing import slices
from ndwire.ops.record import Step
from ndwire.ops.spec import Shape, Spec, resized
from ndwire_server.kernels.device import Bounds, Device, DeviceArray, Kernels
from ndwire_server.kernels.direct import DirectCall, DirectCalls, when_small
from ndwire_server.kernels.elementwise import promoted
from ndwire_server.kernels.exponents import sum_of_squares
from ndwire_server.kernels.tiles import Tile, blocks, copy, dense, map_into

# No tensor has this many elements, so terms that are divided by it sum safely.
_HEADROOM = 2.0**64
# Terms below this are too small to carry any total out of range.
_SAFE_TERM = 2.0**60
_SCANNED_ON_HOST = 1 << 16


def _is_quick_to_read(device: Device, value: Spec | None) -> bool:
    """Says whether the host has a copy of a value that it can scan sooner than a GPU answers."""
    return value is not None and value.size <= _SCANNED_ON_HOST and value in device.host_values


def _passes_screen(
    device: Device, indices: DeviceArray, size: int, value: Spec | None, *others: Bounds
) -> bool:
    """Says whether a GPU's indices are in range, and other bounds hold, in one wait at most."""
    if not (device.screen and indices.size):
        return False
    if not _is_quick_to_read(device, value):
        return device.screen(Bounds(indices, -size, size), *others)
    known = device.host_values[value]
    is_in_range = -size <= int(known.min()) and int(known.max()) < size
    return is_in_range and (not others or device.screen(*others))


def _from_the_front(device: Device, indices: DeviceArray, size: int) -> DeviceArray:
    flat = dense(device, indices, INT64).reshape(-1)
    return flat if indices.dtype.kind == "u" else flat % size


def checked_indices(
    device: Device, indices: DeviceArray, size: int, value: Spec | None
) -> DeviceArray:
    """Checks that indices are in range, and returns them as flat int64, counted from the front.

    CuPy would wrap a bad one in silence. `value` is the step's input that they are.
    """
    if device.screen and _passes_screen(device, indices, size, value):
        return _from_the_front(device, indices, size)
    # As unsigned, a negative integer is too large, so one pass checks both ends.
    if indices.size > 1 and indices.dtype == INT64 and int(indices.view(UINT64).max()) < size:
        return dense(device, indices, INT64).reshape(-1)
    if indices.size == 1:
        least = most = indices.item()
    else:
        least, most = (int(indices.min()), int(indices.max())) if indices.size else (0, -1)
    if least < -size or most >= size:
        bad = least if least < -size else most
        raise error("BAD_VALUE", f"the index {bad} is out of range for an axis of size {size}")
    indices = dense(device, indices, INT64).reshape(-1)
    return indices % size if least < 0 else indices


def _checks_itself(device: Device, indices: DeviceArray | Spec) -> bool:
    """Says whether the library raises `IndexError` for a bad index, before it writes anything."""
    return device.kind == "cpu" and indices.dtype == INT64 and indices.ndim == 1


def fill(device: Device, step: Step, target: DeviceArray, values: DeviceArray) -> None:
    """Writes an update's second input into its region."""
    if not values.ndim:
        values = promoted(device, step.inputs[1], values, target.dtype)
    map_into(device, target, device.assign, values)


def writable(device: Device, step: Step, x: DeviceArray, dtype: Dtype) -> DeviceArray:
    """Gives an update an array to write into: a row-major copy of x, or x with `overwrite`."""
    return dense(device, x, dtype) if step.attrs.get("overwrite") else copy(device, x, dtype)


def narrowed(device: Device, step: Step, x: DeviceArray, out: DeviceArray) -> DeviceArray:
    """Ends an update that may have worked in a wider dtype. With `overwrite`, it fills x."""
    if out.dtype == x.dtype or not step.attrs.get("overwrite"):
        return dense(device, out, x.dtype)
    map_into(device, x, device.assign, out)
    return x


def concat(device: Device, step: Step, *parts: DeviceArray) -> DeviceArray:
    out = device.empty(step.out.shape, step.out.dtype)
    axis, start = step.attrs["axis"] % out.ndim, 0
    for part in parts:
        span = slice(start, start := start + part.shape[axis])
        map_into(device, out[*[slice(None)] * axis, span], device.assign, part)
    return out


def slice_put(device: Device, step: Step, x: DeviceArray, values: DeviceArray) -> DeviceArray:
    out = writable(device, step, x, x.dtype)
    fill(device, step, out[*slices(step.attrs), ...], values)
    return out


def take(device: Device, step: Step, x: DeviceArray, indices: DeviceArray) -> DeviceArray:
    axis = step.attrs["axis"]
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis % x.ndim)
    if _checks_itself(device, indices) and step.out.size and x.flags.c_contiguous:
        with suppress(IndexError):
            return device.xp.asarray(x.take(indices, axis))
    indices = checked_indices(device, indices, x.shape[axis], step.inputs[1])
    if not step.out.size:
        return device.empty(step.out.shape, x.dtype)
    # `take` is the faster, but would first copy the whole of a view.
    taken = x.take(indices, axis) if x.flags.c_contiguous else x[*[slice(None)] * axis, indices]
    return dense(device, taken, x.dtype).reshape(step.out.shape)


def region(
    device: Device, x: DeviceArray, indices: DeviceArray, values: DeviceArray, axis: int
) -> DeviceArray:
    """Broadcasts the values to the shape that `take` gives for flat indices."""
    shape = resized(x.shape, axis, *indices.shape)
    expanded = values if values.shape == shape else device.xp.broadcast_to(values, shape)
    return expanded.reshape(resized(x.shape, axis, indices.size))


def index_put(
    device: Device, step: Step, x: DeviceArray, indices: DeviceArray, values: DeviceArray
) -> DeviceArray:
    axis = step.attrs["axis"] % x.ndim
    if x.ndim == 1 and values.dtype == x.dtype and _checks_itself(device, indices):
        out = writable(device, step, x, x.dtype)
        with suppress(IndexError):
            out[indices] = values
            return out
    positions = checked_indices(device, indices, x.shape[axis], step.inputs[1])
    values = region(device, x, indices, promoted(device, step.inputs[2], values, x.dtype), axis)
    out = writable(device, step, x, x.dtype)
    if values.size:
        device.function("put")(out.swapaxes(axis, 0), positions, values.swapaxes(axis, 0))
    return out


def flat_targets(
    device: Device, shape: Shape, positions: DeviceArray, size: int
) -> Iterator[tuple[Tile, DeviceArray]]:
    """Yields each block of terms of a 3-D shape, with the flat indices that its elements go to.

    They go to `positions` on the middle axis of an array in which that axis has the given size.
    """
    for tile in blocks(shape, device.block_bytes // 16):
        device.checkpoint()
        targets = positions[tile[1]]
        if shape[0] > 1 or shape[2] > 1:
            outer, inner = (device.xp.arange(*tile[i].indices(shape[i])) for i in (0, 2))
            targets = (outer[:, None] * size + targets)[:, :, None] * shape[2] + inner
        yield tile, targets.reshape(-1)


def _add_at(
    device: Device, out: DeviceArray, positions: DeviceArray, terms: DeviceArray, scale: float = 1
) -> None:
    """Adds `terms * scale` at positions on the middle one of three axes. Both arrays are real."""
    for tile, targets in flat_targets(device, terms.shape, positions, out.shape[1]):
        part = terms[tile].reshape(-1)
        # `add.at` is fast in NumPy only for flat arrays, and CuPy has it only for real ones.
        device.xp.add.at(out.reshape(-1), targets, part if scale == 1 else part * scale)


def _add_huge_at(
    device: Device, out: DeviceArray, positions: DeviceArray, terms: DeviceArray
) -> None:
    """Adds terms at positions, and redoes with scaled terms any total that overflows."""
    put, rows = device.function("put"), out.swapaxes(0, 1)
    scaled = rows[positions]
    scaled /= _HEADROOM
    _add_at(device, out, positions, terms)
    totals = rows[positions]
    put(rows, positions, scaled)
    del scaled
    _add_at(device, out, positions, terms, 1 / _HEADROOM)
    for tile in blocks(totals.shape, device.block_bytes // 64):
        plain, second = totals[tile], rows[:, *tile[1:]][positions[tile[0]]]
        totals[tile] = device.xp.where(device.xp.isfinite(plain), plain, second * _HEADROOM)
    put(rows, positions, totals)


def index_add(
    device: Device, step: Step, x: DeviceArray, indices: DeviceArray, values: DeviceArray
) -> DeviceArray:
    axis, dtype = step.attrs["axis"] % x.ndim, working_dtype(x.dtype)
    size, value = x.shape[axis], step.inputs[1]
    terms = dense(device, region(device, x, indices, values, axis), dtype)
    is_safe = device.screen and _passes_screen(
        device, indices, size, value, Bounds(terms, -_SAFE_TERM, _SAFE_TERM)
    )
    if is_safe:
        positions = _from_the_front(device, indices, size)
    else:
        positions = checked_indices(device, indices, size, value)
    out = writable(device, step, x, dtype)
    if terms.size:
        outer, real = math.prod(x.shape[:axis]), real_dtype(dtype)
        terms = terms.reshape(outer, len(positions), -1).view(real)
        # Terms whose squares have a finite sum are too small to carry any total out of range.
        add = _add_at if is_safe or math.isfinite(sum_of_squares(terms)) else _add_huge_at
        add(device, out.reshape(outer, x.shape[axis], -1).view(real), positions, terms)
    return narrowed(device, step, x, out)


def ravel_index(device: Device, step: Step, *indices: DeviceArray) -> DeviceArray:
    out = device.empty(step.out.shape, INT64)
    sizes = step.attrs["shape"] if out.size else ()
    # The axes that the host cannot check are screened together.
    unknown = (
        [k for k in range(len(sizes)) if not _is_quick_to_read(device, step.inputs[k])]
        if device.screen
        else []
    )
    is_safe = (
        device.screen
        and unknown
        and device.screen(*[Bounds(indices[k], -sizes[k], sizes[k]) for k in unknown])
    )
    for axis, size in enumerate(sizes):
        if is_safe and axis in unknown:
            index = _from_the_front(device, indices[axis], size)
        else:
            index = checked_indices(device, indices[axis], size, step.inputs[axis])
        index = index.reshape(indices[axis].shape)
        if axis:
            out *= size
            out += index
        else:
            out[...] = index
    return out


def flatnonzero(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    mask = dense(device, x, BOOL)
    # A GPU would be waited for twice, since it counts them to find them.
    found = None if device.kind == "cpu" else device.xp.flatnonzero(mask)
    count = int(device.xp.count_nonzero(mask)) if found is None else len(found)
    if count != step.out.size:
        raise error("BAD_VALUE", f"x has {count} non-zero elements, not {step.out.size}")
    return dense(device, device.xp.flatnonzero(mask) if found is None else found, INT64)


def _direct_ravel_index(device: Device, step: Step, *indices: Spec) -> DirectCall | None:
    """Checks one 0-d index, as each subscript with a loop's counter needs."""
    if len(indices) > 1 or step.out.ndim or device.kind != "cpu":
        return None
    (size,), array = step.attrs["shape"], device.xp.array

    def checked(index: DeviceArray) -> DeviceArray:
        if not -size <= (number := index.item()) < size:
            raise error("BAD_VALUE", "the index is out of range")
        return array(number % size, INT64)

    return DirectCall(checked)


@when_small
def _direct_concat(device: Device, step: Step, *parts: Spec) -> DirectCall | None:
    if device.kind != "cpu" or len(parts) > 3 or any(x.dtype != step.out.dtype for x in parts):
        return None
    xp, axis = device.xp, step.attrs["axis"]
    return DirectCall(lambda *arrays: xp.ascontiguousarray(xp.concatenate(arrays, axis)))


@when_small
def _direct_take(device: Device, step: Step, x: Spec, indices: Spec) -> DirectCall | None:
    if not (_checks_itself(device, indices) and step.out.size):
        return None
    axis = step.attrs["axis"]

    def taken(array: DeviceArray, positions: DeviceArray) -> DeviceArray:
        try:
            return array.take(positions, axis)
        except IndexError:
            raise error("BAD_VALUE", "an index is out of range") from None

    return DirectCall(taken)


@when_small
def _direct_flatnonzero(device: Device, step: Step, x: Spec) -> DirectCall | None:
    if device.kind != "cpu" or x.dtype != BOOL or step.out.ndim != 1:
        return None
    size = step.out.size

    def found(mask: DeviceArray) -> DeviceArray:
        if len(positions := mask.ravel().nonzero()[0]) != size:
            raise error("BAD_VALUE", "the count is wrong")
        return positions

    return DirectCall(found)


KERNELS: Kernels = {
    "concat": concat,
    "slice_put": slice_put,
    "take": take,
    "index_put": index_put,
    "index_add": index_add,
    "ravel_index": ravel_index,
    "flatnonzero": flatnonzero,
}
DIRECT_CALLS: DirectCalls = {
    "ravel_index": _direct_ravel_index,
    "concat": _direct_concat,
    "take": _direct_take,
    "flatnonzero": _direct_flatnonzero,
}
