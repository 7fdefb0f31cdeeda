"""Ops that make a tensor from a few numbers."""

import math
from functools import partial

import numpy as np

from ndwire.ops import batching, itemwise
from ndwire.ops.attributes import Attribute
from ndwire.ops.costs import blockwise_cost
from ndwire.ops.dtypes import FLOAT64, INT64, UINT64, Dtype, double_dtype, is_inexact
from ndwire.ops.record import Composite, Cost, Input, Primitive, Reads, X
from ndwire.ops.spec import (
    Shape,
    Spec,
    invalid,
    require_fits,
    require_kind,
    require_matrices,
    result_dtype,
)
from ndwire.ops.term import Emit, Term

SHAPE = Attribute("shape", "ints", "The result's shape.", required=True)
DTYPE = Attribute("dtype", "dtype", "The result's dtype: float64 if unset.")
_LIKE = Input("x", "Gives the shape. Its elements are not read.", reads=Reads.SPEC)
_LIKE_DTYPE = Attribute("dtype", "dtype", "The result's dtype: x's if unset.")
_FILL = Input("fill_value", "A scalar, or a tensor that broadcasts to the shape.", flows=True)
_DIAGONAL = Attribute("k", "int", "The diagonal: positive above the main one.", default=0)
_VIEW = "On the server the result is a view of one element."


def dtype_or(dtype: Dtype | None, default: Dtype) -> Dtype:
    """Takes a `dtype` attribute, or the default if it is unset."""
    return default if dtype is None else dtype


def _full(fill_value: Term, *, shape: Shape, dtype: Dtype | None) -> Term:
    require_fits("fill_value", fill_value, Spec(fill_value.dtype, shape).shape)
    return fill_value.astype(dtype_or(dtype, fill_value.dtype)).expand(shape)


def _filled(name: str, number: int, summary: str) -> tuple[Composite, Composite]:
    """Makes the records of an op that fills a tensor with one number, and of its `_like` form."""

    def expand(emit: Emit, *, shape: Shape, dtype: Dtype | None) -> Term:
        return emit("full", number, shape=shape, dtype=dtype_or(dtype, FLOAT64))

    def like(x: Term, *, dtype: Dtype | None) -> Term:
        return expand(x.emit, shape=x.shape, dtype=dtype_or(dtype, x.dtype))

    alike = f"`{name}` with the shape of x."
    return (
        Composite(name, summary, _VIEW, inputs=(), expand=expand, attributes=(SHAPE, DTYPE)),
        Composite(f"{name}_like", alike, inputs=(_LIKE,), expand=like, attributes=(_LIKE_DTYPE,)),
    )


def _steps_between(start: float, stop: float, step: float) -> float:
    """Computes `(stop - start) / step`, even where the distance overflows."""
    if math.isinf(stop - start):
        return (stop / 2 - start / 2) / step * 2
    # A quotient that underflows still leaves room for the start.
    return (stop - start) / step or float(start != stop and (start < stop) == (step > 0))


def _infer_arange(*, start: float, stop: float, step: float, dtype: Dtype | None) -> Spec:
    numbers = (start, stop, step)
    if not step or any(isinstance(n, complex) or not math.isfinite(n) for n in numbers):
        raise invalid(f"start, stop and step must be finite and real, and step not 0: {numbers}")
    # One past the greatest uint64 can only travel as a float.
    stop = int(stop) if stop == 2**64 and dtype == UINT64 else stop
    whole = all(isinstance(number, int) for number in (start, stop, step))
    count = -((start - stop) // step) if whole else _steps_between(start, stop, step)
    size = math.ceil(min(max(count, 0), 2**63))
    dtype = dtype_or(dtype, INT64 if whole else FLOAT64)
    require_kind("dtype", dtype, "iufc")
    if size and not is_inexact(dtype):
        limits = np.iinfo(dtype)
        for end in (start, start + step * (size - 1)):
            if not math.isfinite(end) or not limits.min <= int(end) <= limits.max:
                raise invalid(f"{end} does not fit in {dtype}")
    return Spec(dtype, [size])


def _infer_linspace(
    start: Spec, stop: Spec, *, num: int, endpoint: bool, dtype: Dtype | None
) -> Spec:
    if num < 0 or start.ndim or stop.ndim:
        raise invalid(f"num must be 0 or more, and the ends 0-d, not {num}, {start} and {stop}")
    wide = double_dtype(result_dtype(start, stop))
    if wide.kind == "c":
        require_kind("dtype", dtype_or(dtype, wide), "c")
    return Spec(dtype_or(dtype, wide), [num])


def _linspace_vjp(
    is_start: bool, g: Term, *values: Term, num: int, endpoint: bool, **attrs: object
) -> Term:
    gaps = max(num - endpoint, 1)
    first, step = (gaps, -1) if is_start else (0, 1)
    index = g.emit("arange", start=first, stop=first + step * num, step=step, dtype=FLOAT64)
    return (g * (index / gaps)).sum(-1)


def _against_diagonal(emit: Emit, comparison: str, rows: int, columns: int, k: int) -> Term:
    """Compares each element's column, less k, with its row."""
    shape = Spec(INT64, [rows, columns]).shape
    if 0 in shape:
        return emit("zeros", shape=shape, dtype="bool")
    k = min(max(k, -rows), columns)
    shifted = emit("arange", start=-k, stop=columns - k, dtype=INT64)
    return emit(comparison, shifted, emit("arange", stop=rows).with_axis(1))


def _eye(emit: Emit, *, n_rows: int, n_cols: int | None, k: int, dtype: Dtype | None) -> Term:
    mask = _against_diagonal(emit, "equal", n_rows, n_rows if n_cols is None else n_cols, k)
    return mask.astype(dtype_or(dtype, FLOAT64))


def _triangle(name: str, side: str, comparison: str) -> Composite:
    """Makes the record of `tril` or `triu`."""

    def expand(x: Term, *, k: int) -> Term:
        require_matrices("x", x)
        if not x.size:
            return x
        return _against_diagonal(x.emit, comparison, x.shape[-2], x.shape[-1], k).choose(x, False)

    summary = f"Each matrix with zeros {side} a diagonal."
    return Composite(name, summary, inputs=(X,), expand=expand, attributes=(_DIAGONAL,))


OPS = (
    Primitive(
        "constant",
        "A weak scalar, like a Python number among the inputs.",
        inputs=(),
        infer=lambda value: Spec(np.asarray(value).dtype, (), weak=True),
        cost=lambda step: Cost(),
        batching=batching.NEVER,
        attributes=(Attribute("value", "number", "The number.", required=True),),
        returns_new_memory=True,
    ),
    *_filled("zeros", 0, "A tensor of zeros."),
    *_filled("ones", 1, "A tensor of ones."),
    *_filled("empty", 0, "A tensor of unspecified elements."),
    Composite(
        "full",
        "A tensor of one value.",
        _VIEW,
        inputs=(_FILL,),
        expand=_full,
        attributes=(SHAPE, Attribute("dtype", "dtype", "If unset, that of fill_value.")),
    ),
    Composite(
        "full_like",
        "`full` with the shape of x.",
        inputs=(_LIKE, _FILL),
        expand=lambda x, fill, dtype: _full(fill, shape=x.shape, dtype=dtype_or(dtype, x.dtype)),
        attributes=(_LIKE_DTYPE,),
    ),
    Primitive(
        "arange",
        "start + i * step, for as long as that falls short of stop.",
        inputs=(),
        infer=_infer_arange,
        batching=batching.NEVER,
        cost=blockwise_cost,
        attributes=(
            Attribute("start", "number", "The first element.", default=0),
            Attribute("stop", "number", "The end, which is left out.", required=True),
            Attribute("step", "number", "The distance between elements.", default=1),
            Attribute("dtype", "dtype", "If unset, int64 for three integers, or else float64."),
        ),
        returns_new_memory=True,
    ),
    itemwise.primitive(
        "linspace",
        "Evenly spaced numbers.",
        "They are computed in double precision, and rounded down for an integer dtype. Integers "
        "between integer ends are exact. If an end is beyond 2**53, both are first rounded down to "
        "integers, and the float nearest to the dtype's greatest integer stands for it.",
        inputs=(
            Input("start", "A scalar.", vjp=partial(_linspace_vjp, True)),
            Input("stop", "A scalar.", vjp=partial(_linspace_vjp, False)),
        ),
        infer=_infer_linspace,
        cost=blockwise_cost,
        attributes=(
            Attribute("num", "int", "How many.", required=True),
            Attribute("endpoint", "bool", "Whether the last is stop.", default=True),
            Attribute("dtype", "dtype", "If unset, float64 or complex128."),
        ),
        returns_new_memory=True,
    ),
    Composite(
        "eye",
        "A matrix with ones on a diagonal.",
        inputs=(),
        expand=_eye,
        attributes=(
            Attribute("n_rows", "int", "The number of rows.", required=True),
            Attribute("n_cols", "int", "The number of columns: n_rows if unset."),
            _DIAGONAL,
            DTYPE,
        ),
    ),
    _triangle("tril", "above", "less_equal"),
    _triangle("triu", "below", "greater_equal"),
)
