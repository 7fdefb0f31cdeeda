"""The matrix product."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ndwire.ops import batching
from ndwire.ops.attributes import Attribute, Attrs
from ndwire.ops.dtypes import FLOAT16, is_half, is_inexact, real_dtype, working_dtype
from ndwire.ops.record import (
    BatchInputs,
    Cost,
    Input,
    Layout,
    Primitive,
    Step,
)
from ndwire.ops.spec import Shape, Spec, broadcast, broadcast_axes, invalid, padded, result_dtype
from ndwire.ops.term import Term


class Factor(NamedTuple):
    """An operand of a product, seen as a stack of matrices."""

    shape: Shape
    """As it is stored, with a vector's added axis."""
    swapped: bool

    @property
    def batch(self) -> Shape:
        return self.shape[:-2]

    @property
    def rows(self) -> int:
        return self.shape[-1 if self.swapped else -2]

    @property
    def columns(self) -> int:
        return self.shape[-2 if self.swapped else -1]


def factors(x: Shape, y: Shape, transpose_x: bool, transpose_y: bool) -> tuple[Factor, Factor]:
    """Describes two operands as stacks of matrices. A 1-D x is a row, and a 1-D y a column."""
    return (
        Factor((1, *x), False) if len(x) == 1 else Factor(x, transpose_x),
        Factor((*y, 1), False) if len(y) == 1 else Factor(y, transpose_y),
    )


def product_factors(x: Shape, y: Shape, out: Shape, attrs: Attrs) -> tuple[Factor, Factor, Shape]:
    """Describes a step's two operands as factors, and finds the batch shape of their product."""
    a, b = factors(x, y, attrs["transpose_x"], attrs["transpose_y"])
    return a, b, out[: max(len(a.batch), len(b.batch))]


def _infer(x: Spec, y: Spec, *, transpose_x: bool, transpose_y: bool, alpha: float) -> Spec:
    for name, operand in (("x", x), ("y", y)):
        if not operand.ndim:
            raise invalid(f"{name} is 0-d, and needs at least one axis")
    a, b = factors(x.shape, y.shape, transpose_x, transpose_y)
    if a.columns != b.rows:
        raise invalid(
            f"the inner sizes {a.columns} and {b.rows} differ: "
            f"x is {list(x.shape)}{' transposed' * a.swapped} "
            f"and y is {list(y.shape)}{' transposed' * b.swapped}"
        )
    batch = broadcast(a.batch, b.batch, "the batch axes of x and y")
    dtype = result_dtype(x, y)
    if alpha != 1 and not is_inexact(dtype):
        raise invalid(f"alpha must be 1 for a product of {dtype}, not {alpha}")
    return Spec(dtype, batch + (a.rows,) * (x.ndim > 1) + (b.columns,) * (y.ndim > 1))


def prefers_float_product(x: int, y: int, out: int, inner: int) -> bool:
    """Says whether an integer product of these sizes is worth converting to float64, for BLAS."""
    return out * inner > 8 * (x + y + out)


def _widened_bytes(step: Step, x: Spec, y: Spec) -> int:
    """Counts the float32 copies of a half-precision product that a GPU is sure not to make."""
    a, b, batch = product_factors(x.shape, y.shape, step.out.shape, step.attrs)
    is_one_walk = all(math.prod(each.batch) in (1, math.prod(batch)) for each in (a, b))
    if not (is_half(x.dtype) and x.dtype == y.dtype and is_one_walk):
        return 0
    # Applying alpha takes float32 sums, and for bfloat16 it may take a look at the operands.
    if step.attrs["alpha"] != 1:
        return 4 * (x.size + y.size) * (x.dtype == FLOAT16)
    return 4 * (x.size + y.size + step.out.size)


def _cost(step: Step, x: Spec, y: Spec) -> Cost:
    out = step.out
    working = working_dtype(out.dtype)
    inner = product_factors(x.shape, y.shape, out.shape, step.attrs)[0].columns
    flops = (8 if working.kind == "c" else 2) * out.size * inner
    if is_inexact(working) or not prefers_float_product(x.size, y.size, out.size, inner):
        scratch = sum(t.size for t in (x, y, out) if t.dtype != working) * working.itemsize
    else:
        # Float64 copies, and an int64 result that then wraps.
        scratch = 8 * (x.size + y.size + 2 * out.size)
    moved = x.nbytes + y.nbytes + out.nbytes + 2 * scratch
    if step.attrs["alpha"] != 1:
        # Blocks in double precision, in case a product has to be recomputed.
        scratch += min(64 * (x.size + y.size + out.size), 8 << 20)
    if not is_inexact(working):
        # Priced for the loop without BLAS, since the elements decide which route is taken.
        return Cost(double_flops=30 * flops, bytes=moved, scratch=scratch)
    if real_dtype(working).itemsize == 8:
        return Cost(double_flops=flops, bytes=moved, scratch=scratch)
    half_flops = flops if out.dtype.itemsize == 2 else 0
    widened = _widened_bytes(step, x, y)
    return Cost(flops=flops, bytes=moved, scratch=scratch, half_flops=half_flops, widened=widened)


class _Side(NamedTuple):
    """One side of a gradient's product, and which of its last two axes is summed over."""

    value: Term
    shape: Shape
    sums_last: bool


def _fold(side: _Side, batch: Shape, folded: Shape) -> tuple[Term, bool]:
    """Merges the `folded` batch axes into the summed axis. Also says if that axis is last."""
    if not folded:
        return side.value.reshape(side.shape), side.sums_last
    rank = len(batch)
    shape = padded(side.shape, rank + 2)
    kept = [axis for axis in range(rank) if axis not in folded]
    summed, free = (rank + 1, rank) if side.sums_last else (rank, rank + 1)
    moved = side.value.reshape(shape).permute((*kept, *folded, summed, free))
    merged = math.prod(shape[axis] for axis in (*folded, summed))
    return moved.reshape((*(shape[axis] for axis in kept), merged, shape[free])), False


def _gradient(rows: _Side, columns: _Side, factor: Factor, batch: Shape, alpha: float) -> Term:
    """Computes a factor's gradient as one product, which also sums over its broadcast axes."""
    if factor.swapped:
        rows, columns = columns, rows
    folded = broadcast_axes(factor.batch, batch)
    left, left_sums_last = _fold(rows, batch, folded)
    right, right_sums_last = _fold(columns, batch, folded)
    return left.op(
        "matmul", right, transpose_x=not left_sums_last, transpose_y=right_sums_last, alpha=alpha
    )


def _x_vjp(g: Term, out: Term, x: Term, y: Term, **attrs: Any) -> Term:
    a, b, batch = product_factors(x.shape, y.shape, out.shape, attrs)
    rows = _Side(g, (*batch, a.rows, b.columns), sums_last=True)
    columns = _Side(y.conj(), b.shape, sums_last=not b.swapped)
    return _gradient(rows, columns, a, batch, attrs["alpha"]).reshape(x.shape)


def _y_vjp(g: Term, out: Term, x: Term, y: Term, **attrs: Any) -> Term:
    a, b, batch = product_factors(x.shape, y.shape, out.shape, attrs)
    rows = _Side(x.conj(), a.shape, sums_last=a.swapped)
    columns = _Side(g, (*batch, a.rows, b.columns), sums_last=False)
    return _gradient(rows, columns, b, batch, attrs["alpha"]).reshape(y.shape)


def _batch_matmul(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    x, y = filter(None, step.inputs)
    a, b, batch = product_factors(x.shape, y.shape, step.out.shape, step.attrs)
    if y.ndim == 1 and x.ndim <= 2 and not batching.are_batched(step, inputs)[0]:
        # The vectors are the rows of one matrix, so the shared operand is read once.
        operands = [inputs[1], inputs[0].reshape(a.shape)]
        return batching.reapply(step, operands, transpose_x=False, transpose_y=not a.swapped)
    if x.ndim == 1 and y.ndim <= 2 and not batching.are_batched(step, inputs)[1]:
        return batching.reapply(step, inputs, transpose_x=False)
    operands = [
        batching.aligned(term, spec, len(batch) + 2, factor.shape)
        for term, spec, factor in zip(inputs, (x, y), (a, b), strict=True)
    ]
    return batching.reapply(step, operands, transpose_x=a.swapped, transpose_y=b.swapped)


OPS = (
    Primitive(
        "matmul",
        "The matrix product, batched and scaled.",
        """\
`out = alpha * (A @ B)`. A is x, with its last two axes swapped if `transpose_x`, and B is y \
likewise. Nothing is conjugated. A 1-D x is a row and a 1-D y is a column: the added axis is \
dropped again, and that operand's flag is ignored. Batch axes broadcast. An inner size of 0 gives \
zeros. Integer products are exact and wrap on overflow.

Floats are summed in their own precision, or half precision in float32. If terms overflow there, \
the result is inf or NaN even where they would have cancelled. But a CPU sums single-precision \
terms again in double, if `alpha` is 1 and the result has at most 65,536 elements, or each sums at \
least 128 terms, or each matrix of it is 1 by 1. A product that only `alpha` brings \
into range is not lost. As in any product, 0 times NaN or inf is NaN, in a gradient too.

Errors: a 0-d operand, inner sizes that differ (1 does not stretch), batch axes that do not \
broadcast, an `alpha` other than 1 for integers or bool.

Gradient: `dA = alpha * g @ conj(B)ᵀ` and `dB = alpha * conj(A)ᵀ @ g`, each summed over the batch \
axes that its operand was broadcast along.

Paddle's early kernel dropped size-1 axes after the first, applied a flag to a 1-D operand, scaled \
gradients by `1/alpha`, and spelled the flags `transpose_X` and `transpose_Y`. Here shapes are \
NumPy's, the factor is `alpha`, and the flags are lower case.""",
        inputs=(
            Input("x", "The left operand.", vjp=_x_vjp),
            Input("y", "The right operand.", vjp=_y_vjp),
        ),
        infer=_infer,
        cost=_cost,
        attributes=(
            Attribute("transpose_x", "bool", "Swap the last two axes of x.", default=False),
            Attribute("transpose_y", "bool", "Swap the last two axes of y.", default=False),
            Attribute("alpha", "float", "A factor on the product.", default=1.0),
        ),
        layout=Layout.DENSE,
        batching=_batch_matmul,
        returns_new_memory=True,
    ),
)
