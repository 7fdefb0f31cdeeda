"""The methods of NumPy's ufuncs, made of plain calls, since CuPy has them for few ufuncs.

Sums, products and extremes are one call. Another associative ufunc takes a number of calls that
grows with the logarithm of a run's length. Any other takes a call for each element of the
longest run.
"""

import numpy as np

from ndwire.ops.families.ufunc_methods import ASSOCIATIVE, loop_dtypes
from ndwire_server.kernels.device import Device, DeviceArray
from ndwire_server.kernels.tiles import copy, dense

_CUMULATIVE = {"add": "cumsum", "multiply": "cumprod"}
_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}


def _apply(device: Device, name: str, *operands: DeviceArray) -> DeviceArray:
    """Calls a ufunc with NumPy's loop, and converts the result to the first operand's dtype."""
    device.checkpoint()
    loop = loop_dtypes(name, *[x.dtype for x in operands])
    if name == "power" and loop[1].kind == "i" and operands[1].size and int(operands[1].min()) < 0:
        raise ValueError("a negative power")
    converted = [
        x if x.dtype == dtype else copy(device, x, dtype)
        for x, dtype in zip(operands, loop, strict=False)
    ]
    if name.startswith("logical"):
        converted = [x != 0 for x in converted]
    return dense(device, device.function(name)(*converted), operands[0].dtype)


def accumulate(device: Device, name: str, rows: DeviceArray) -> DeviceArray:
    """Computes the running results along the last axis."""
    if name in _CUMULATIVE and rows.dtype.kind in "iuf":
        return getattr(device.xp, _CUMULATIVE[name])(rows, axis=-1, dtype=rows.dtype)
    out, size = copy(device, rows, rows.dtype), rows.shape[-1]
    if name in ASSOCIATIVE:
        for reach in (1 << bit for bit in range((size - 1).bit_length())):
            out[..., reach:] = _apply(device, name, out[..., :-reach], out[..., reach:])
    else:
        for i in range(1, size):
            out[..., i : i + 1] = _apply(device, name, out[..., i - 1 : i], out[..., i : i + 1])
    return out


def reduce(device: Device, name: str, rows: DeviceArray) -> DeviceArray:
    """Combines the elements along the last axis, which is kept."""
    if name not in ASSOCIATIVE:
        return accumulate(device, name, rows)[..., -1:]
    if name in _REDUCTIONS and rows.dtype.kind in "iuf":
        dtype = rows.dtype if name in _CUMULATIVE else None
        rows = device.reducer(_REDUCTIONS[name], (rows.ndim - 1,), dtype)(rows)
    while (half := rows.shape[-1] // 2) > 0:
        paired = _apply(device, name, rows[..., :half], rows[..., half : 2 * half])
        if rows.shape[-1] % 2:
            paired[..., :1] = _apply(device, name, paired[..., :1], rows[..., -1:])
        rows = paired
    if (identity := getattr(np, name).identity) is None:
        return rows
    # NumPy starts from the identity, so the `hypot` or `gcd` of a lone element is its magnitude.
    return _apply(device, name, rows, device.from_host(np.array([identity]).astype(rows.dtype)))


def reduce_spans(
    device: Device, name: str, x: DeviceArray, starts: DeviceArray, lengths: DeviceArray
) -> DeviceArray:
    """Combines the elements of each span along the first axis. No span may be empty."""
    xp, out, cursors, left = device.xp, x[starts], starts + 1, lengths - 1
    longest = int(left.max())
    if name not in ASSOCIATIVE:
        for turn in range(longest):
            live = xp.flatnonzero(left > turn)
            out[live] = _apply(device, name, out[live], x[cursors[live] + turn])
        return out
    # x[i] is the result for `width` elements from i. A span takes one for each bit of its length.
    for width in (1 << bit for bit in range(longest.bit_length())):
        if width > 1:
            x = _apply(device, name, x[: -width // 2], x[width // 2 :])
        # Every span is worked on, since finding those that have this bit would wait for the GPU.
        taken = left & width
        joined = _apply(device, name, out, x[xp.minimum(cursors, len(x) - 1)])
        out = xp.where((taken != 0).reshape(-1, *[1] * (x.ndim - 1)), joined, out)
        cursors += taken
    return out


def at(
    device: Device, name: str, out: DeviceArray, positions: DeviceArray, *values: DeviceArray
) -> None:
    """Applies a ufunc in place at positions on the first axis, once for each time one is named."""
    xp, order = device.xp, device.function("argsort")(positions)
    ordered = positions[order]
    is_first = xp.full(len(ordered), True)
    is_first[1:] = ordered[1:] != ordered[:-1]
    starts = xp.flatnonzero(is_first)
    targets = ordered[starts]
    lengths = xp.searchsorted(ordered, targets, side="right") - starts
    if name in ASSOCIATIVE and values[0].dtype == out.dtype:
        totals = reduce_spans(device, name, values[0][order], starts, lengths)
        out[targets] = _apply(device, name, out[targets], totals)
        return
    for turn in range(int(lengths.max())):
        live = xp.flatnonzero(lengths > turn)
        operands = [each[order[starts[live] + turn]] for each in values]
        out[targets[live]] = _apply(device, name, out[targets[live]], *operands)
