"""Resizing images, by interpolating along one axis at a time."""

import math
from functools import reduce
from typing import NamedTuple

from ndwire.errors import quote
from ndwire.ops.attributes import Attribute
from ndwire.ops.dtypes import FLOAT64, INT64, working_dtype
from ndwire.ops.families.normalisation import float_result
from ndwire.ops.record import Composite, X
from ndwire.ops.spec import Shape, invalid
from ndwire.ops.term import Term

# Up to this many neighbours are added one by one, which fuses and needs no array of them all.
_UNROLLED = 4


class Interpolation(NamedTuple):
    """How values between an axis's elements are found. The fields are attributes of `resize`."""

    mode: str
    rounding: str
    antialias: bool
    cubic_coefficient: float
    exclude_outside: bool


def source_positions(x: Term, axis: int, size: int, scale: float, coordinates: str) -> Term:
    """Builds the position along x's axis of each of `size` results, which are `scale` as dense."""
    index, old = x.emit("arange", stop=size, dtype=FLOAT64), x.shape[axis]
    if coordinates == "align_corners":
        return index * (old - 1) / max(size - 1, 1)
    # A position that is whole, or half way, must come out so, or `nearest` would round it wrongly.
    over, under = (old, size) if old and size and scale == size / old else (1, scale)
    if coordinates == "asymmetric" or (coordinates == "pytorch_half_pixel" and size == 1):
        return index * over / under
    centres = (index + 0.5) * over / under - 0.5
    return centres + (old - size / scale) / 2 if coordinates == "half_pixel_symmetric" else centres


def cubic(distance: Term, a: float) -> Term:
    """Computes the weight of Keys's cubic convolution at a distance that is not negative."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) * (distance - 2)
    return (distance <= 1).choose(near, (distance < 2).choose(far, 0))


def _rounded(positions: Term, rounding: str) -> Term:
    if rounding == "round_prefer_floor":
        return (positions - 0.5).op("ceil")
    return (
        (positions + 0.5).op("floor") if rounding == "round_prefer_ceil" else positions.op(rounding)
    )


def resample(x: Term, axis: int, positions: Term, scale: float, how: Interpolation) -> Term:
    """Reads x at float64 positions along an axis. It must be float, unless the mode is nearest."""
    last = x.shape[axis] - 1
    if last < 0 < positions.size:
        raise invalid(f"x of shape {list(x.shape)} has no elements to interpolate")

    def taken(places: Term) -> Term:
        return x.op("take", places.op("clip", 0, last).astype(INT64), axis=axis)

    if how.mode == "nearest":
        return taken(_rounded(positions, how.rounding))
    stretch = min(scale, 1) if how.antialias else 1
    radius = math.ceil((1 if how.mode == "linear" else 2) / stretch)
    offsets = x.emit("arange", start=1 - radius, stop=1 + radius, dtype=FLOAT64)
    places = positions.op("floor") + offsets.with_axis(1)
    distance = abs(places - positions) * stretch
    if how.mode == "linear":
        weights = (1 - distance).op("maximum", 0)
    else:
        weights = cubic(distance, how.cubic_coefficient)
    if how.exclude_outside:
        weights = ((places >= 0) & (places <= last)).choose(weights, 0)
    if how.exclude_outside or how.antialias:
        weights = weights / weights.sum(0).nonzero_or_one()
    weights = weights.astype(x.dtype).reshape((*places.shape, *[1] * (x.ndim - axis - 1)))
    if 2 * radius > _UNROLLED:
        return (taken(places) * weights).sum(axis)
    terms = (
        taken(places.cut(0, i, i + 1).flatten())
        * weights.cut(0, i, i + 1).reshape(weights.shape[1:])
        for i in range(2 * radius)
    )
    return reduce(Term.__add__, terms)


def _resize(
    x: Term,
    *,
    size: Shape,
    mode: str,
    coordinates: str,
    rounding: str,
    antialias: bool,
    cubic_coefficient: float,
    exclude_outside: bool,
) -> Term:
    if len(size) > x.ndim or min(size, default=1) < 1:
        raise invalid(f"size must be up to {x.ndim} numbers above 0, not {quote(list(size))}")
    how = Interpolation(mode, rounding, antialias, cubic_coefficient, exclude_outside)
    dtype = x.dtype if mode == "nearest" else float_result(x=x)
    x = x if mode == "nearest" else x.astype(working_dtype(dtype))
    # The last axis is the slowest to gather along, so it goes first, before any other has grown.
    for axis, new in reversed(list(enumerate(size, x.ndim - len(size)))):
        if new != x.shape[axis]:
            scale = new / max(x.shape[axis], 1)
            x = resample(x, axis, source_positions(x, axis, new, scale, coordinates), scale, how)
    return x.astype(dtype)


MODE = Attribute(
    "mode", "text", "How to interpolate.", default="linear", choices=("nearest", "linear", "cubic")
)
COORDINATES = Attribute(
    "coordinates",
    "text",
    "Where result i lies in x. With n results from m elements, `half_pixel` is `(i + 0.5) * m / n "
    "- 0.5`, `asymmetric` is `i * m / n`, and `align_corners` is `i * (m - 1) / (n - 1)`. "
    "`pytorch_half_pixel` is `half_pixel` but for a lone result, which lies at 0.",
    default="half_pixel",
    choices=("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"),
)
ROUNDING = Attribute(
    "rounding",
    "text",
    "How the mode `nearest` rounds a position.",
    default="round_prefer_floor",
    choices=("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
)

OPS = (
    Composite(
        "resize",
        "x with its last axes interpolated to new sizes.",
        "It follows ONNX's `Resize`, and the elements at the ends repeat beyond them. PyTorch's "
        "`nearest` is `asymmetric` with `floor`. Its antialiasing has `exclude_outside`, and a "
        "`cubic_coefficient` of -0.5.",
        inputs=(X,),
        attributes=(
            Attribute("size", "ints", "The new sizes of x's last axes.", required=True),
            MODE,
            COORDINATES,
            ROUNDING,
            Attribute(
                "antialias",
                "bool",
                "In shrinking, widen a linear or cubic filter by as much.",
                default=False,
            ),
            Attribute("cubic_coefficient", "float", "The cubic's slope at 1.", default=-0.75),
            Attribute(
                "exclude_outside",
                "bool",
                "Give no weight to neighbours beyond the ends, and scale the others to sum to 1.",
                default=False,
            ),
        ),
        expand=_resize,
    ),
)
