"""Products and diagonals, in terms of `matmul` and views."""

import math
from collections.abc import Sequence

from ndwire.errors import quote
from ndwire.ops.attributes import Attribute
from ndwire.ops.dtypes import Dtype, is_half
from ndwire.ops.families.reduction import TOTAL_DTYPE, TOTALS
from ndwire.ops.record import Composite, Input, X
from ndwire.ops.spec import (
    Shape,
    invalid,
    normalise_axes,
    normalise_axis,
    require_matrices,
    result_dtype,
)
from ndwire.ops.term import Term

_PAIR = (Input("x1", "A tensor.", flows=True), Input("x2", "A tensor.", flows=True))
_TERMS = "Terms that overflow are treated as in `matmul`."
_VECTOR_AXIS = Attribute("axis", "int", "The axis of the vectors, in each operand.", default=-1)
_OFFSET = Attribute("offset", "int", "The diagonal: positive above the main one.", default=0)


def grouped(x: Term, *groups: Sequence[int]) -> Term:
    """Reorders the axes of x by groups, and merges each group into one axis."""
    moved = x.permute([axis for group in groups for axis in group])
    return moved.reshape([math.prod(x.shape[axis] for axis in group) for group in groups])


def _tensordot(x1: Term, x2: Term, *, axes: int, axes1: Shape | None, axes2: Shape | None) -> Term:
    if axes1 is None and axes2 is None:
        if not 0 <= axes <= min(x1.ndim, x2.ndim):
            raise invalid(f"axes must be from 0 to {min(x1.ndim, x2.ndim)}, not {axes}")
        axes1, axes2 = tuple(range(-axes, 0)), tuple(range(axes))
    axes1 = normalise_axes(axes1 or (), x1, "axes1")
    axes2 = normalise_axes(axes2 or (), x2, "axes2")
    sizes1, sizes2 = [x1.shape[axis] for axis in axes1], [x2.shape[axis] for axis in axes2]
    if sizes1 != sizes2:
        raise invalid(f"the summed sizes {quote(sizes1)} and {quote(sizes2)} differ")
    free1 = [axis for axis in range(x1.ndim) if axis not in axes1]
    free2 = [axis for axis in range(x2.ndim) if axis not in axes2]
    product = grouped(x1, free1, axes1) @ grouped(x2, axes2, free2)
    return product.reshape([x1.shape[axis] for axis in free1] + [x2.shape[axis] for axis in free2])


def _vectors(x1: Term, x2: Term, axis: int) -> tuple[Term, Term]:
    """Moves each operand's vector axis to the end, and requires the two to be of one size."""
    a, b = (x.move(normalise_axis(axis, x), -1) for x in (x1, x2))
    if a.shape[-1] != b.shape[-1]:
        raise invalid(f"the vectors' sizes {a.shape[-1]} and {b.shape[-1]} differ")
    return a, b


def _vecdot(x1: Term, x2: Term, *, axis: int) -> Term:
    a, b = _vectors(x1, x2, axis)
    product = a.conj().with_axis(-2) @ b.with_axis(-1)
    return product.reshape(product.shape[:-2])


def _cross(x1: Term, x2: Term, *, axis: int) -> Term:
    a, b = (x.widen() for x in _vectors(x1, x2, axis))
    if a.shape[-1] != 3:
        raise invalid(f"the vectors must have 3 elements, not {a.shape[-1]}")
    rotated = a * b.op("roll", shift=-1, axis=-1) - a.op("roll", shift=-1, axis=-1) * b
    return rotated.op("roll", shift=-1, axis=-1).move(-1, axis).astype(result_dtype(x1, x2))


def _outer(x1: Term, x2: Term) -> Term:
    if x1.ndim != 1 or x2.ndim != 1:
        raise invalid(f"x1 and x2 must be 1-D, not {list(x1.shape)} and {list(x2.shape)}")
    return x1.with_axis(1) * x2


def _diagonal(x: Term, *, offset: int) -> Term:
    require_matrices("x", x)
    *batch, rows, columns = x.shape
    size = max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    start = offset if offset >= 0 else -offset * columns
    flat = x.reshape([*batch, rows * columns])
    return flat.cut(-1, start, start + size * (columns + 1), columns + 1)


def _trace(x: Term, *, offset: int, dtype: Dtype | None) -> Term:
    return _diagonal(x, offset=offset).op("sum", axis=-1, dtype=dtype)


def _matrix_power(x: Term, *, n: int) -> Term:
    require_matrices("x", x, square=True)
    if not n:
        return x.emit("eye", n_rows=x.shape[-1], dtype=x.dtype).expand(x.shape)
    power = base = x.widen().op("inv") if n < 0 else x.widen()
    for bit in f"{abs(n):b}"[1:]:
        power = power @ power @ base if bit == "1" else power @ power
    return power.astype(x.dtype) if is_half(x.dtype) else power


OPS = (
    Composite(
        "tensordot",
        "Sums the products of two tensors over pairs of axes.",
        f"The result has x1's other axes, then x2's. {_TERMS}",
        inputs=_PAIR,
        expand=_tensordot,
        attributes=(
            Attribute(
                "axes", "int", "Pair this many of x1's last axes with x2's first.", default=2
            ),
            Attribute("axes1", "ints", "x1's summed axes, in place of `axes`."),
            Attribute("axes2", "ints", "x2's summed axes, in the same order."),
        ),
    ),
    Composite(
        "vecdot",
        "sum(conj(x1) * x2) along an axis.",
        f"The other axes broadcast. {_TERMS}",
        inputs=_PAIR,
        expand=_vecdot,
        attributes=(_VECTOR_AXIS,),
    ),
    Composite(
        "cross",
        "The cross product of 3-element vectors.",
        "The other axes broadcast. Terms that overflow give inf or NaN even where they cancel.",
        inputs=_PAIR,
        expand=_cross,
        attributes=(_VECTOR_AXIS,),
    ),
    Composite("outer", "The outer product of two vectors.", inputs=_PAIR, expand=_outer),
    Composite(
        "diagonal",
        "A diagonal of each matrix.",
        inputs=(X,),
        expand=_diagonal,
        attributes=(_OFFSET,),
    ),
    Composite(
        "trace",
        "The sum of a diagonal of each matrix.",
        TOTALS,
        inputs=(X,),
        expand=_trace,
        attributes=(_OFFSET, TOTAL_DTYPE),
    ),
    Composite(
        "matrix_power",
        "Each square matrix to an integer power.",
        f"A negative power is a power of the inverse. It is found by repeated squaring. {_TERMS}",
        inputs=(X,),
        expand=_matrix_power,
        attributes=(Attribute("n", "int", "The power.", required=True),),
    ),
)
