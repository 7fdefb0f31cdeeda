"""Resizing images, and sampling them at the points of a grid."""

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import Literal

import numpy as np

from ndwire.ops.dtypes import FLOAT32, FLOAT64, INT64, Dtype, inexact_dtype
from ndwire.ops.families.resampling import Interpolation, cubic, resample, source_positions
from ndwire.ops.spec import MAX_RANK, invalid, normalise_axes
from ndwire.ops.term import Term
from ndwire.ops.windows import spatial_sizes
from ndwire_server.onnx.rules import Node, rule


def _floats(node: Node, x: Term | Sequence[float], count: int, name: str) -> list[float]:
    if (x.size if isinstance(x, Term) else len(x)) != count or count > 2 * MAX_RANK:
        raise invalid(f"{name} must have {count} numbers")
    return [*map(float, node.read(x).reshape(-1) if isinstance(x, Term) else x)]


def _scaled(olds: Sequence[int], scales: Sequence[float]) -> list[int]:
    if not all(0 < scale < math.inf for scale in scales):
        raise invalid(f"scales must be above 0, not {list(scales)}")
    # In float64, a scale such as 0.7 would fall just short of the size that it was meant for.
    return [int(np.float32(old * scale)) for old, scale in zip(olds, scales, strict=True)]


def _to_float(x: Term, mode: str) -> Term:
    return x if mode == "nearest" else x.astype(inexact_dtype(x.dtype)).widen()


def _from_float(x: Term, dtype: Dtype) -> Term:
    if dtype.kind in "iu" and x.dtype != dtype:
        x = x.op("round").op("clip", float(np.iinfo(dtype).min), float(np.iinfo(dtype).max))
    return x.astype(dtype)


def _positions(x: Term, axis: int, size: int, scale: float, coordinates: str, mode: str) -> Term:
    positions = source_positions(x, axis, size, scale, coordinates)
    if mode != "nearest" or scale == size / (x.shape[axis] or 1):
        return positions
    # A float32 scale such as 0.6 is a little off, so a position that was meant to be whole would
    # fall short and pick its neighbour. PyTorch and ONNX Runtime round that error away.
    shift = 0.5 if "half_pixel" in coordinates else 0
    return (positions + shift).astype(FLOAT32).astype(FLOAT64) - shift


@rule("Upsample")
def _upsample(
    node: Node, x: Term, scales: Term | Sequence[float], *, mode: Literal["nearest", "linear"]
) -> Term:
    scales, out = _floats(node, scales, x.ndim, "scales"), _to_float(x, mode)
    for axis, size in reversed(list(enumerate(_scaled(x.shape, scales)))):
        if (scale := scales[axis]) != 1:
            how = Interpolation(mode, "floor" if scale > 1 else "ceil", False, 0, False)
            positions = _positions(out, axis, size, scale, "asymmetric", mode)
            out = resample(out, axis, positions, scale, how)
    return _from_float(out, x.dtype)


@rule("Resize")
def _resize(
    node: Node,
    x: Term,
    roi: Term | None = None,
    scales: Term | None = None,
    sizes: Term | None = None,
    *,
    mode: Literal["nearest", "linear", "cubic"],
    coordinate_transformation_mode: Literal[
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_crop_and_resize",
    ] = "asymmetric",
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "floor",
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    antialias: Literal[0, 1] = 0,
    exclude_outside: Literal[0, 1] = 0,
    cubic_coeff_a: float = -0.75,
    extrapolation_value: float = 0.0,
    axes: Sequence[int] | None = None,
) -> Term:
    if node.opset < 11 and roi and mode != "cubic":
        # The second input was then the scales.
        return _upsample(node, x, roi, mode=mode)
    axes = normalise_axes(axes or range(x.ndim), x, "axes")
    olds = [x.shape[axis] for axis in axes]
    if sizes and sizes.size:
        news = node.ints(sizes)
        factors = [new / old if old else 1.0 for new, old in zip(news, olds, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            factor = (min if keep_aspect_ratio_policy == "not_larger" else max)(factors)
            factors, news = [factor] * len(axes), [int(factor * old + 0.5) for old in olds]
    else:
        factors = _floats(node, scales or (), len(axes), "scales")
        news = _scaled(olds, factors)
    if min(news, default=0) < 0:
        raise invalid(f"sizes must be 0 or more, not {news}")
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    region = _floats(node, roi or (), 2 * len(axes), "roi") if crops else []
    how = Interpolation(mode, nearest_mode, bool(antialias), cubic_coeff_a, bool(exclude_outside))
    out, outside = _to_float(x, mode), []
    for index in sorted(range(len(axes)), key=axes.__getitem__, reverse=True):
        axis, old, new, scale = axes[index], olds[index], news[index], factors[index] or 1
        start, end = region[index :: len(axes)] or (0, 1)
        if (new, scale, start, end) == (old, 1, 0, 1):
            continue
        if crops:
            steps = node.emit("arange", stop=new, dtype=FLOAT64) + (0.5 if new == 1 else 0)
            positions = steps * (end - start) * (old - 1) / max(new - 1, 1) + start * (old - 1)
            outside.append(
                (positions < 0).op("logical_or", positions > old - 1).along(axis, x.ndim)
            )
        else:
            positions = _positions(out, axis, new, scale, coordinate_transformation_mode, mode)
        out = resample(out, axis, positions, scale, how)
    for is_outside in outside:
        out = is_outside.choose(extrapolation_value, out)
    return _from_float(out, x.dtype)


def _reflected(position: Term, low: float, high: float) -> Term:
    span = high - low
    return high - abs((position - low) % (2 * span) - span) if span else position * 0


def _neighbours(
    point: Term, size: int, mode: str, padding_mode: str, align_corners: int
) -> list[tuple[Term, Term]]:
    """Lists the index and the weight of each neighbour along one axis of points from -1 to 1."""
    margin = 0 if align_corners else 0.5
    position = (point + 1) / 2 * (size - 1 + 2 * margin) - margin

    def padded(place: Term) -> Term:
        if padding_mode == "reflection":
            place = _reflected(place, -margin, size - 1 + margin)
        return place if padding_mode == "zeros" else place.op("clip", 0, size - 1)

    if mode == "nearest":
        places = [padded(position).op("round")]
        weights = [position.op("ones_like")]
    elif mode.endswith("linear"):
        position = padded(position)
        places = [position.op("floor"), position.op("floor") + 1]
        weights = [places[1] - position, position - places[0]]
    else:
        places = [position.op("floor") + offset for offset in range(-1, 3)]
        weights = [cubic(abs(place - position), -0.75) for place in places]
        places = [*map(padded, places)]
    flags = [(place >= 0) & (place < size) for place in places]
    return [
        (is_inside.choose(place, 0).astype(INT64), is_inside.choose(weight, 0))
        for is_inside, place, weight in zip(flags, places, weights, strict=True)
    ]


@rule("GridSample")
def _grid_sample(
    node: Node,
    x: Term,
    grid: Term,
    *,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"],
    padding_mode: Literal["zeros", "border", "reflection"],
    align_corners: Literal[0, 1],
) -> Term:
    sizes, (count, channels) = spatial_sizes(x), x.shape[:2]
    if grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (count, len(sizes)):
        raise invalid(f"the grid {grid} does not suit {x}")
    flat = _to_float(x, "linear").reshape((count, channels, math.prod(sizes)))
    points = grid.widen().reshape((count, 1, math.prod(grid.shape[1:-1]), len(sizes)))
    # A point's coordinates are in the reverse order of the axes.
    along = [
        _neighbours(points.op("take", -1 - axis, axis=3), size, mode, padding_mode, align_corners)
        for axis, size in enumerate(sizes)
    ]
    terms: list[Term] = []
    for corner in itertools.product(*along):
        indices, weights = zip(*corner, strict=True)
        values = flat.op("take_along_axis", node.emit("ravel_index", *indices, shape=sizes), axis=2)
        terms.append(values * reduce(Term.__mul__, weights))
    out = reduce(Term.__add__, terms).astype(x.dtype)
    return out.reshape((count, channels, *grid.shape[1:-1]))
