"""`pad`, which extends one axis after another."""

from typing import Any

import numpy as np

from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array, holds_remote, op, with_order
from ndwire.numpy._dispatch import implements, to_local
from ndwire.numpy._grids import linspace
from ndwire.numpy._layout import chosen_order
from ndwire.numpy._ragged import require_sized
from ndwire.numpy._views import moveaxis
from ndwire.ops.spec import invalid, resized

_STATISTICS: dict[str, Any] = {
    "maximum": np.max,
    "minimum": np.min,
    "mean": np.mean,
    "median": np.median,
}
# Each mode's keyword argument, with its default.
_OPTIONS: dict[str, tuple[str | None, Any]] = {
    "constant": ("constant_values", 0),
    "linear_ramp": ("end_values", 0),
    **dict.fromkeys(_STATISTICS, ("stat_length", None)),
    **dict.fromkeys(("reflect", "symmetric"), ("reflect_type", "even")),
    **dict.fromkeys(("edge", "wrap", "empty"), (None, 0)),
}


def _pairs(given: Any, ndim: int) -> list[Any]:
    """Spreads an argument into one value for each side of each axis."""
    if not holds_remote(given):
        return list(np.broadcast_to(np.asarray(given), (ndim, 2)))
    return [(row[0], row[1]) for row in np.broadcast_to(as_array(given), (ndim, 2))]


def _lengths(given: Any, ndim: int) -> list[list[int]]:
    lengths = np.round(np.broadcast_to(to_local(given), (ndim, 2))).astype(int)
    if lengths.min(initial=0) < 0:
        raise ValueError("index can't contain negative values")
    return list(lengths.tolist())


def _widths(pad_width: Any, ndim: int) -> list[list[int]]:
    if isinstance(pad_width, dict):
        by_axis = [(0, 0)] * ndim
        for axis, width in pad_width.items():
            by_axis[axis] = width if np.ndim(width) else (width, width)
        pad_width = by_axis
    if (pad_width := np.asarray(to_local(pad_width))).dtype.kind != "i":
        raise TypeError("`pad_width` must be of integral type.")
    return _lengths(pad_width, ndim)


def _filled(a: ndarray, shape: Any, values: Any) -> ndarray:
    new: ndarray = op("empty", shape=shape, dtype=a.dtype)
    new[...] = values
    return new


def _surrounded(a: ndarray, widths: list[list[int]], value: Any) -> ndarray:
    """Pads every axis with one value, in a single pass."""
    spans = [
        (before, before + n, before + n + after)
        for n, (before, after) in zip(a.shape, widths, strict=True)
    ]
    padded = _filled(a, [size for _, _, size in spans], value)
    padded[(*[slice(start, stop) for start, stop, _ in spans], ...)] = a
    return padded


def _cut(a: ndarray, axis: int, start: int | None, stop: int | None, step: int = 1) -> Any:
    return a[(*[slice(None)] * axis, slice(start, stop, step))]


def _end(a: ndarray, axis: int, side: int, count: int) -> Any:
    """Views the first elements of an axis, or for side 1 the last."""
    return _cut(a, axis, a.shape[axis] - count, None) if side else _cut(a, axis, None, count)


def _margin(a: ndarray, axis: int, side: int, width: int, mode: str, option: Any) -> ndarray:
    """Computes what goes on one side of an axis, in a mode that does not repeat the array."""
    if mode == "constant":
        values = option
    elif mode == "edge":
        values = _end(a, axis, side, 1)
    elif mode == "linear_ramp":
        edge = _end(a, axis, side, 1).squeeze(axis)
        ramp = linspace(option, edge, width, endpoint=False, dtype=a.dtype, axis=axis)
        values = _cut(ramp, axis, None, None, -1 if side else 1)
    else:
        sample = _end(a, axis, side, min(option, a.shape[axis]))
        values = _STATISTICS[mode](sample, axis=axis, keepdims=True)
        values = (
            op("round", values) if values.dtype.kind == "f" and a.dtype.kind in "iu" else values
        )
    return _filled(a, resized(a.shape, axis, width), values)


def _repeated(a: ndarray, axis: int, widths: list[int], mode: str, is_odd: bool) -> ndarray:
    """Pads an axis with copies or mirror images. Each round uses all the whole periods so far."""
    skipped = int(mode == "reflect")
    period = a.shape[axis] - skipped
    while any(widths):
        usable = (a.shape[axis] - skipped) // period * period
        counts, margins = [min(width, usable) for width in widths], []
        for side, count in enumerate(counts):
            if mode == "wrap":
                margins.append(_end(_end(a, axis, side, usable), axis, 1 - side, count))
                continue
            image = _end(_end(a, axis, side, count + skipped), axis, 1 - side, count)
            image = _cut(image, axis, None, None, -1)
            margins.append(
                (2 * _end(a, axis, side, 1) - image).astype(a.dtype) if is_odd else image
            )
        a = op("concat", margins[0], a, margins[1], axis=axis)
        widths = [width - count for width, count in zip(widths, counts, strict=True)]
    return a


def _extended(a: ndarray, axis: int, widths: list[int], mode: str, options: Any) -> ndarray:
    """Pads one axis. `options` has the mode's argument for each side."""
    if mode in ("wrap", "reflect", "symmetric"):
        if a.shape[axis] > 1:
            return _repeated(a, axis, widths, mode, is_odd=options[0] == "odd")
        mode = "edge"
    before, after = (
        [_margin(a, axis, side, widths[side], mode, options[side])] if widths[side] else []
        for side in (0, 1)
    )
    extended: ndarray = op("concat", *before, a, *after, axis=axis)
    return extended


@implements(np.pad)
def _pad_by_name(array: Any, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Any:
    require_sized(a := as_array(array))
    widths, order = _widths(pad_width, a.ndim), chosen_order("A", a._shape, a._strides)
    if mode not in _OPTIONS or kwargs.keys() - {_OPTIONS[mode][0]}:
        raise invalid("the mode is unknown, or does not take these arguments")
    option = next(iter(kwargs.values()), _OPTIONS[mode][1])
    if mode in ("constant", "empty") and not np.ndim(option):
        value = option if holds_remote(option) else np.asarray(option)[()]
        return with_order(_surrounded(a, widths, value), order)
    if mode != "constant" and not a.size:
        if any(any(pair) and not size for pair, size in zip(widths, a.shape, strict=True)):
            raise invalid("an empty axis cannot be extended")
        return _surrounded(a, widths, 0)
    if mode in _STATISTICS:
        options = _lengths(max(a.shape, default=0) if option is None else option, a.ndim)
    else:
        options = _pairs(option, a.ndim)
    for axis in range(a.ndim):
        if any(widths[axis]):
            a = _extended(a, axis, widths[axis], mode, options[axis])
    return with_order(a, order)


@implements(np.pad, calls_back=True)
def pad(array: Any, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Any:
    if not callable(mode):
        return _pad_by_name(array, pad_width, mode, **kwargs)
    padded = _pad_by_name(array, pad_width)
    for axis, pair in enumerate(_widths(pad_width, padded.ndim)):
        vectors = moveaxis(padded, axis, -1)
        for index in np.ndindex(vectors.shape[:-1]):
            mode(vectors[(*index, ...)], tuple(pair), axis, kwargs)
    return padded
