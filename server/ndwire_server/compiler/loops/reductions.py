"""Lowers reductions, and the sums of products that a matrix product is made of."""

import math
from collections.abc import Callable
from functools import partial

from ndwire.ops.dtypes import BOOL, FLOAT32, FLOAT64, kind
from ndwire.ops.families.reduction import may_leave_range, reduced_axes, reduced_shape
from ndwire.ops.record import Step
from ndwire.ops.spec import Shape, Spec, broadcast, resized
from ndwire_server.compiler.loops.accesses import Access, Formula, load
from ndwire_server.compiler.loops.decompositions import PAIRED_PRODUCTS, SUM_OF_PRODUCTS
from ndwire_server.compiler.loops.fusion import Fusion
from ndwire_server.compiler.loops.jamming import jam
from ndwire_server.compiler.loops.nests import Write

_COMBINE = {
    "sum": "add",
    "mean": "add",
    "max": "maximum",
    "min": "minimum",
    "any": "maximum",
    "all": "minimum",
}
# As in the kernels, terms that are divided by this cannot sum to infinity.
_HEADROOM = 2.0**64
# Fewer multiplications than this do not repay the compiling of more loops.
_JAMMED_WORK = 1 << 14


def adds_floats(step: Step) -> bool:
    """Says whether a loop would add a step's terms in another order than its kernel does."""
    adds = _COMBINE.get(step.op.name) == "add" or step.op.name in ("matmul", "softmax")
    return adds and kind(step.out.dtype) == "f"


def _reduction(fusion: Fusion, step: Step, x: Spec) -> None:
    """Reduces as the kernels do: floats are summed in float64, and doubles once more, scaled."""
    name, out, axes = step.op.name, step.out, reduced_axes(x, step.attrs["axis"])
    loop, (term,) = fusion.gather([x], x.shape)
    if (count := x.size // out.size) == 1:
        term = term.cast(out.dtype)
        if adds_floats(step):
            # A sum starts from zero, which takes the sign off a negative one.
            term = Formula("add", out.dtype, term, fusion.number(x.shape, 0, out.dtype))
        fusion.add(loop, out, term)
        return
    combine = _COMBINE[name]
    terms = [term.cast(FLOAT64 if adds_floats(step) else out.dtype)]
    if may_leave_range(name, x.dtype, terms[0].dtype) and not step.attrs.get("is_bounded"):
        scale = fusion.number(x.shape, 1 / _HEADROOM, FLOAT64)
        terms.append(Formula("multiply", FLOAT64, terms[0], scale))
    totals = fusion.reduce(loop, x.shape, reduced_shape(x, axes), terms, combine)
    if len(totals) == 1 and name != "mean":
        _define(fusion, out, totals[0])
        return
    loop, results = fusion.gather([fusion.named(total, out.shape) for total in totals], out.shape)
    number = partial(fusion.number, out.shape, dtype=FLOAT64)
    if name == "mean":
        results = [Formula("divide", FLOAT64, each, number(count)) for each in results]
    result = results[0]
    if results[1:]:
        rescued = Formula("multiply", FLOAT64, results[1], number(_HEADROOM))
        result = Formula("where", FLOAT64, Formula("isfinite", BOOL, result), result, rescued)
    fusion.add(loop, out, result.cast(out.dtype))


def _define(fusion: Fusion, out: Spec, total: Access) -> None:
    value = fusion.named(total, out.shape)
    if total.dtype == out.dtype:
        fusion.rename(value, out)
    else:
        loop, (formula,) = fusion.gather([value], out.shape)
        fusion.add(loop, out, formula.cast(out.dtype))


def _sum_of_products(fusion: Fusion, step: Step, a: Spec, b: Spec) -> None:
    """Sums `a * b` over the last axis but one. Where float32 overflows, float64 decides."""
    shape, dtype = broadcast(a.shape, b.shape, "the factors"), step.out.dtype
    kept = resized(shape, len(shape) - 2, 1)
    loop, factors = fusion.gather([a, b], shape)
    wide = FLOAT64 if dtype.kind == "f" else dtype
    exact = Formula(
        "product" if dtype.kind == "f" else "multiply", wide, *[x.cast(wide) for x in factors]
    )
    if dtype.kind != "f" or loop.members or math.prod(shape) < _JAMMED_WORK:
        _define(fusion, step.out, *fusion.reduce(loop, shape, kept, [exact], "add"))
        return
    fusion.close(loop)
    total = fusion.allocate(dtype, kept)
    calls = jam(loop.shape, Write(total.looped(shape), Formula("product", dtype, *factors), "add"))
    (total,) = fusion.accumulate(calls, [total], "add")
    if dtype == FLOAT32:
        _mend_overflow(fusion, total, shape, exact)
    _define(fusion, step.out, total)


def _paired_products(fusion: Fusion, step: Step, matrix: Spec, left: Spec, right: Spec) -> None:
    """Computes `left @ matrix` and `matrix @ right` in one pass over the matrix."""
    shape, dtype = matrix.shape, matrix.dtype
    whole, column, row = (fusion.access(x) for x in (matrix, left, right))
    vectors = column.window((shape[0], 1), (*column.strides, 0)), row
    factors = [(load(whole, shape), load(vector, shape)) for vector in vectors]
    totals = [fusion.allocate(dtype, kept) for kept in ((1, shape[1]), (shape[0], 1))]
    writes = [
        Write(total.looped(shape), Formula("product", dtype, *pair), "add")
        for total, pair in zip(totals, factors, strict=True)
    ]
    totals = fusion.accumulate(jam(shape, *writes), totals, "add")
    for out, total, pair in zip(step.outputs, totals, factors, strict=True):
        if dtype == FLOAT32:
            exact = Formula("product", FLOAT64, *[x.cast(FLOAT64) for x in pair])
            _mend_overflow(fusion, total, shape, exact)
        _define(fusion, out, total)
    for x in (matrix, left, right):
        fusion.release(x)


def _mend_overflow(fusion: Fusion, total: Access, shape: Shape, exact: Formula) -> None:
    kept = total.shape
    has_overflowed = Formula("logical_not", BOOL, Formula("isfinite", BOOL, load(total, kept)))
    (is_needed,) = fusion.reduce(
        fusion.begin(kept), kept, (1,) * len(kept), [has_overflowed], "maximum"
    )
    recompute_if(fusion, is_needed, total, shape, exact)


def recompute_if(
    fusion: Fusion, is_needed: Access, total: Access, shape: Shape, exact: Formula
) -> None:
    """If a flag is set, sums the float64 terms for the float32 totals that are not finite."""
    kept, narrow = total.shape, load(total, total.shape)
    test = fusion.table.test(is_needed)
    with fusion.table.seldom():
        (wide,) = fusion.reduce(fusion.begin(shape), shape, kept, [exact], "add")
        is_finite = Formula("isfinite", BOOL, narrow)
        mended = Formula("where", FLOAT32, is_finite, narrow, load(wide, kept).cast(FLOAT32))
        fusion.close(fusion.begin(kept), [Write(total.looped(kept), mended)])
    test.then = fusion.table.mark()


RULES: dict[str, Callable[..., None]] = {
    SUM_OF_PRODUCTS.name: _sum_of_products,
    PAIRED_PRODUCTS.name: _paired_products,
}
RULES |= dict.fromkeys(_COMBINE, _reduction)
