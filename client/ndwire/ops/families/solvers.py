"""Linear systems, inverses and determinants."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from ndwire.ops import batching
from ndwire.ops.costs import workspace_bytes
from ndwire.ops.dtypes import double_dtype, inexact_dtype, real_dtype
from ndwire.ops.families.reduction import product_of_others
from ndwire.ops.record import (
    OUT,
    BatchInputs,
    Cost,
    Input,
    Layout,
    Output,
    Primitive,
    Step,
    VjpRule,
)
from ndwire.ops.spec import (
    Spec,
    broadcast,
    invalid,
    require_fits,
    require_kind,
    require_matrices,
    result_dtype,
)
from ndwire.ops.term import Term

DOUBLE = "It is computed in double precision. Integers give float64."
_SINGULAR = f"A matrix that is exactly singular is an error. {DOUBLE}"
_SQUARE = "A square matrix, or a stack of them."
BATCHED_SIDE = 256
"""The largest side at which a GPU always eliminates on a whole stack at once."""


def footprint(step: Step) -> tuple[int, int]:
    """Counts the problems that a step solves, and bounds the temporary bytes of one."""
    x, *others = filter(None, step.inputs)
    # The right side of `solve` may broadcast x.
    count = math.prod((step.out if others and others[0].ndim > 1 else x).shape[:-2])
    results = sum([out.size for out in step.outputs]) // max(count, 1)
    itemsize = 16 if "c" in (x.dtype.kind, step.out.dtype.kind) else 8
    rows, columns = x.shape[-2:]
    # Copies of the matrix, a solver's workspace, and the results before they are rounded.
    return count, itemsize * (6 * rows * columns + 4 * results + 64 * min(rows, columns))


def solver_cost(
    step: Step, x: Spec, *others: Spec | None, effort: float, eliminates: bool = False
) -> Cost:
    """Prices a solver. `effort` is its time, in multiples of a matrix product of the same size.

    One that `eliminates`, as LU and Cholesky do, takes a stack of larger matrices in one call.
    """
    count, each = footprint(step)
    short = min(x.shape[-2:])
    elements = count * math.prod(x.shape[-2:]) + sum(out.size for out in step.outputs)
    flops = effort * elements * (short + 40) + count * 50_000
    calls = 1 if eliminates and short <= BATCHED_SIDE else count
    return Cost(
        double_flops=flops * (4 if x.dtype.kind == "c" else 1),
        bytes=24 * elements,
        launches=30 + (calls * short if short > 32 else 0),
        scratch=workspace_bytes(count, each),
    )


def outer_axes(x: Term) -> Term:
    """Adds two axes of size 1, so that one number for each matrix broadcasts over it."""
    return x.reshape((*x.shape, 1, 1))


def _infer_square(x: Spec) -> Spec:
    require_matrices("x", x, square=True)
    return Spec(inexact_dtype(x.dtype), x.shape)


def _infer_det(x: Spec) -> Spec:
    return Spec(_infer_square(x).dtype, x.shape[:-2])


def _infer_slogdet(x: Spec) -> tuple[Spec, Spec]:
    sign = _infer_det(x)
    return sign, Spec(real_dtype(sign.dtype), sign.shape)


def _infer_solve(x1: Spec, x2: Spec) -> Spec:
    require_matrices("x1", x1, square=True)
    if x2.shape[-2:][:1] != x1.shape[-1:]:
        raise invalid(f"x2 {list(x2.shape)} must have as many rows as x1 {list(x1.shape)}")
    batch = broadcast(x1.shape[:-2], x2.shape[:-2], "the batch axes of x1 and x2")
    return Spec(inexact_dtype(result_dtype(x1, x2)), batch + x2.shape[-2:])


def _infer_pinv(x: Spec, rtol: Spec | None) -> Spec:
    require_matrices("x", x)
    if rtol:
        require_kind("rtol", rtol.dtype, "iuf")
        require_fits("rtol", rtol, x.shape[:-2])
    return Spec(inexact_dtype(x.dtype), (*x.shape[:-2], x.shape[-1], x.shape[-2]))


def adjoint_times(a: Term, b: Term) -> Term:
    """Computes `a.H @ b`, in fewer steps."""
    return a.conj().op("matmul", b, transpose_x=True)


def times_adjoint(a: Term, b: Term) -> Term:
    """Computes `a @ b.H`, in fewer steps."""
    return a.op("matmul", b.conj(), transpose_y=True)


def identity(x: Term) -> Term:
    """Makes a bool identity matrix that is as wide as x."""
    index = x.emit("arange", stop=x.shape[-1])
    return index.with_axis(-1).equal(index)


def _used(g: Term) -> Term | None:
    """Marks each matrix of a stack whose cotangent is not all 0. A lone matrix gets None."""
    if g.ndim <= 2:
        return None
    return g if g.shape[-2:] == (1, 1) else g.op("any", axis=(-2, -1), keepdims=True)


def _masked(x: Term, used: Term | None) -> Term:
    """Replaces each NaN or inf in an unused matrix of x by 0.

    Finite elements stay, since a second derivative needs them even where the cotangent is 0.
    """
    return x.op("isfinite").op("logical_or", used).choose(x, 0) if used else x


def _as_columns(x: Term, x2: Term) -> Term:
    return x.with_axis(-1) if x2.ndim == 1 else x


def _solve_matrix_vjp(g: Term, out: Term, x1: Term, x2: Term) -> Term:
    g = _as_columns(g, x2)
    used = _used(g)
    solved = _masked(x1.H.op("solve", g), used)
    return times_adjoint(-solved, _masked(_as_columns(out, x2), used))


def _solve_values_vjp(g: Term, out: Term, x1: Term, x2: Term) -> Term:
    columns = _as_columns(g, x2)
    return _masked(x1.H.op("solve", columns), _used(columns)).reshape(g.shape)


def _inv_vjp(g: Term, out: Term, x: Term) -> Term:
    out = _masked(out, _used(g))
    return -times_adjoint(adjoint_times(out, g), out)


def _det_vjp(g: Term, out: Term, x: Term) -> Term:
    # The cofactors may leave single precision's range when their product with g does not.
    adjugate, g = x.astype(double_dtype(x.dtype)).op("adjugate"), outer_axes(g)
    return g * _masked(adjugate, _used(g)).H


def _slogdet_vjp(g: tuple[Term | None, Term | None], out: tuple[Term, Term], x: Term) -> Term:
    g_sign, factor = g
    if g_sign and x.is_complex:
        rotation = (g_sign * _masked(out[0], g_sign if x.ndim > 2 else None).conj()).op("imag") * 1j
        factor = factor + rotation if factor else rotation
    if not factor:
        return x.zeros()
    # The inverse may leave single precision's range when its product with the factor does not.
    x = x.astype(double_dtype(x.dtype))
    if x.ndim > 2:
        # The server's slogdet peephole matches these two steps, and factors only unused matrices.
        keeps = out[1].op("isfinite").op("logical_or", factor)
        x = outer_axes(keeps).choose(x, identity(x))
    factor = outer_axes(factor)
    return factor * _masked(x.op("inv"), _used(factor)).H


def _adjugate_vjp(g: Term, out: Term, x: Term) -> Term:
    """Differentiates the adjugate through the SVD.

    The formula with `inv(x)` cancels near a singular matrix.
    """
    used, eye = _used(g), identity(x)
    u, s, vh = x.emit.outputs("svd", _masked(x, used))
    # The product of all the values but the row's and the column's.
    minors = _masked(eye.choose(0, product_of_others(eye.choose(1, s.with_axis(-2)))), used)
    rotated = outer_axes((u @ vh).op("det")).conj() * (vh @ g @ u)
    diagonal = (minors * rotated.op("diagonal").with_axis(-2)).sum(-1, keepdims=True)
    return u @ eye.choose(diagonal, -minors * rotated) @ vh


def _pinv_vjp(g: Term, out: Term, x: Term, rtol: Term | None) -> Term:
    if not x.size:
        return x.zeros()
    if x.shape[-2] < x.shape[-1]:
        # For a tall matrix, every product below is as small as it can be.
        return _pinv_vjp(g.H, out.H, x.H, rtol).H
    out = _masked(out, _used(g))
    # Products of up to three copies of `out` follow. Any scale cancels, so it is a constant.
    scale = abs(out.op("stop_gradient")).op("max", axis=(-2, -1), keepdims=True).nonzero_or_one()
    g, out, x = g * scale, out / scale, x * scale
    off_columns = adjoint_times(g, times_adjoint(out, out))
    across = times_adjoint(out, g)
    off_rows = adjoint_times(out, across - across @ (out @ x) - across.H)
    return (off_columns - x @ (out @ off_columns) + off_rows) * scale


def _batch_solve(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    x1, x2 = filter(None, step.inputs)
    columns = (*x2.shape, 1) if x2.ndim == 1 else x2.shape
    ndim = max(x1.ndim, len(columns))
    values = batching.aligned(inputs[1], x2, ndim, columns)
    if batching.are_batched(step, inputs)[0]:
        return batching.reapply(step, [batching.aligned(inputs[0], x1, ndim), values])
    # The items are more columns, so a shared matrix is factored once.
    values = values.move(0, -2).reshape((*values.shape[1:-1], count * columns[-1]))
    (out,) = batching.reapply(step, [inputs[0], values])
    return [out.reshape((*out.shape[:-1], count, columns[-1])).move(-2, 0)]


def _batch_pinv(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    x, rtol = batching.first_batched(step, inputs, count), inputs[1]
    return batching.reapply(step, [x, batching.aligned(rtol, step.inputs[1], step.out.ndim - 2)])


def _square_matrix_op(
    name: str,
    summary: str,
    doc: str,
    *,
    infer: Callable[..., Spec | tuple[Spec, ...]],
    vjp: VjpRule,
    outputs: tuple[Output, ...] = OUT,
    gradient_repeats_work: bool = False,
) -> Primitive:
    """Makes the record of an op that eliminates on each square matrix of a stack."""
    return Primitive(
        name,
        summary,
        doc,
        inputs=(Input("x", _SQUARE, vjp=vjp),),
        infer=infer,
        cost=partial(solver_cost, effort=2, eliminates=True),
        layout=Layout.DENSE,
        widens=True,
        outputs=outputs,
        batching=batching.MATRICES,
        gradient_repeats_work=gradient_repeats_work,
        returns_new_memory=True,
    )


OPS = (
    Primitive(
        "solve",
        "The solution of x1 @ out = x2.",
        "A 1-D x2 is one vector. Batch axes broadcast. The gradient of x1 needs that of x2 to be "
        f"within the dtype's range. {_SINGULAR}",
        inputs=(
            Input("x1", _SQUARE, vjp=_solve_matrix_vjp),
            Input("x2", "A vector, a matrix, or a stack of matrices.", vjp=_solve_values_vjp),
        ),
        infer=_infer_solve,
        cost=partial(solver_cost, effort=2, eliminates=True),
        layout=Layout.DENSE,
        widens=True,
        batching=_batch_solve,
        gradient_repeats_work=True,
        returns_new_memory=True,
    ),
    _square_matrix_op("inv", "The inverse.", _SINGULAR, infer=_infer_square, vjp=_inv_vjp),
    _square_matrix_op(
        "det",
        "The determinant.",
        "It has a gradient at a singular matrix too, which needs the cofactors to be within "
        f"float64's range. {DOUBLE}",
        infer=_infer_det,
        vjp=_det_vjp,
    ),
    _square_matrix_op(
        "slogdet",
        "The determinant's sign, and the logarithm of its magnitude.",
        "A singular matrix gives 0 and -inf. Its gradient is an error, unless it is a member of a "
        "stack and its cotangent is 0. The gradient needs the inverse to be within float64's "
        f"range. {DOUBLE}",
        infer=_infer_slogdet,
        vjp=_slogdet_vjp,
        outputs=(Output("sign", "Of magnitude 1, or 0."), Output("logabsdet", "Real.")),
        gradient_repeats_work=True,
    ),
    _square_matrix_op(
        "adjugate",
        "det(x) * inv(x), which a singular matrix has too.",
        f"Its second derivative, which is det's third, has the limits of svd's gradient. {DOUBLE}",
        infer=_infer_square,
        vjp=_adjugate_vjp,
    ),
    Primitive(
        "pinv",
        "The Moore-Penrose pseudo-inverse.",
        "Singular values up to `rtol` times the largest count as 0. NaN or inf in x is an error. "
        f"The gradient holds the rank constant. {DOUBLE}",
        inputs=(
            Input("x", "A matrix, or a stack of them.", vjp=_pinv_vjp),
            Input(
                "rtol", "One, or one for each matrix. By default `max(m, n) * eps`.", optional=True
            ),
        ),
        infer=_infer_pinv,
        cost=partial(solver_cost, effort=30),
        layout=Layout.DENSE,
        widens=True,
        batching=_batch_pinv,
        returns_new_memory=True,
    ),
)
