"""Linear systems, inverses and determinants."""

import math
from collections.abc import Callable
from functools import partial

from ndwire.ops.dtypes import inexact_dtype, real_dtype
from ndwire.ops.families.reduction import product_of_others
from ndwire.ops.record import OUT, Cost, Input, Layout, Output, Primitive, Rule, Step, in_hand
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


def footprint(step: Step) -> tuple[int, int]:
    """How many problems a step solves, and a bound on the temporary bytes of one."""
    x, *others = filter(None, step.inputs)
    count = math.prod(x.shape[:-2])
    if others and others[0].ndim > 1:
        # The right side of `solve` may broadcast x.
        count = math.prod(step.out.shape[:-2])
    results = sum(out.size for out in step.outputs) // max(count, 1)
    itemsize = 16 if any(each.dtype.kind == "c" for each in (x, *step.outputs)) else 8
    # Copies of the matrix, a solver's workspace, and the results before they are rounded.
    return count, itemsize * (6 * math.prod(x.shape[-2:]) + 4 * results + 64 * min(x.shape[-2:]))


def solver_cost(step: Step, x: Spec, *others: Spec | None, effort: float) -> Cost:
    """`effort` is the time, in multiples of a matrix product of the same size."""
    count, each = footprint(step)
    short = min(x.shape[-2:])
    elements = count * math.prod(x.shape[-2:]) + sum(out.size for out in step.outputs)
    flops = effort * elements * (short + 40) + count * 50_000
    return Cost(
        double_flops=flops * (4 if x.dtype.kind == "c" else 1),
        bytes=24 * elements,
        launches=30 + (count * short if short > 32 else 0),
        scratch=in_hand(count, each),
    )


def outer_axes(x: Term) -> Term:
    """One number for each matrix, with the axes to multiply it."""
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


def _as_columns(x: Term, x2: Term) -> Term:
    return x.with_axis(-1) if x2.ndim == 1 else x


def _solve_matrix_vjp(g: Term, out: Term, x1: Term, x2: Term) -> Term:
    return -x1.H.op("solve", _as_columns(g, x2)) @ _as_columns(out, x2).H


def _solve_values_vjp(g: Term, out: Term, x1: Term, x2: Term) -> Term:
    return x1.H.op("solve", _as_columns(g, x2)).reshape(g.shape)


def _slogdet_vjp(g: tuple[Term | None, Term | None], out: tuple[Term, Term], x: Term) -> Term:
    g_sign, factor = g
    if g_sign and x.is_complex:
        turn = (g_sign * out[0].conj()).op("imag") * 1j
        factor = factor + turn if factor else turn
    return outer_axes(factor) * x.op("inv").H if factor else x.zeros()


def _adjugate_vjp(g: Term, out: Term, x: Term) -> Term:
    """By way of the singular values. The formula with `inv(x)` cancels near a singular matrix."""
    u, s, vh = x.emit.outputs("svd", x)
    eye = x.emit("eye", n_rows=x.shape[-1], dtype="bool")
    # The product of all the values but the row's and the column's.
    minors = eye.choose(0, product_of_others(eye.choose(1, s.with_axis(-2))))
    turned = outer_axes((u @ vh).op("det")).conj() * (vh @ g @ u)
    diagonal = (minors * turned.op("diagonal").with_axis(-2)).sum(-1, keepdims=True)
    return u @ eye.choose(diagonal, -minors * turned) @ vh


def _pinv_vjp(g: Term, out: Term, x: Term, rtol: Term | None) -> Term:
    if x.shape[-2] < x.shape[-1]:
        # For a tall matrix, every product below is as small as it can be.
        return _pinv_vjp(g.H, out.H, x.H, rtol).H
    off_columns, off_rows = g.H @ (out @ out.H), out.H @ (out @ g.H)
    outside = off_columns - x @ (out @ off_columns) + off_rows - off_rows @ (out @ x)
    return outside - out.H @ (g @ out.H)


def _of_squares(
    name: str,
    summary: str,
    doc: str,
    infer: Callable[..., Spec | tuple[Spec, ...]],
    vjp: Rule,
    outputs: tuple[Output, ...] = OUT,
) -> Primitive:
    inputs, cost = (Input("x", _SQUARE, vjp=vjp),), partial(solver_cost, effort=2)
    return Primitive(name, summary, doc, inputs, infer, cost, Layout.DENSE, True, outputs=outputs)


OPS = (
    Primitive(
        "solve",
        "The solution of x1 @ out = x2.",
        f"A 1-D x2 is one vector. Batch axes broadcast. {_SINGULAR}",
        (
            Input("x1", _SQUARE, vjp=_solve_matrix_vjp),
            Input("x2", "A vector, a matrix, or a stack of matrices.", vjp=_solve_values_vjp),
        ),
        _infer_solve,
        partial(solver_cost, effort=2),
        Layout.DENSE,
        widens=True,
    ),
    _of_squares(
        "inv", "The inverse.", _SINGULAR, _infer_square, lambda g, out, x: -out.H @ g @ out.H
    ),
    _of_squares(
        "det",
        "The determinant.",
        f"It has a gradient at a singular matrix too. {DOUBLE}",
        _infer_det,
        lambda g, out, x: outer_axes(g) * x.op("adjugate").H,
    ),
    _of_squares(
        "slogdet",
        "The determinant's sign, and the logarithm of its magnitude.",
        f"A singular matrix gives 0 and -inf. {DOUBLE}",
        _infer_slogdet,
        _slogdet_vjp,
        (Output("sign", "Of magnitude 1, or 0."), Output("logabsdet", "Real.")),
    ),
    _of_squares(
        "adjugate",
        "det(x) * inv(x), which a singular matrix has too.",
        f"Its second derivative, which is det's third, has the limits of svd's gradient. {DOUBLE}",
        _infer_square,
        _adjugate_vjp,
    ),
    Primitive(
        "pinv",
        "The Moore-Penrose pseudo-inverse.",
        "Singular values up to `rtol` times the largest count as 0. NaN or inf in x is an error. "
        f"The gradient holds the rank constant. {DOUBLE}",
        (
            Input("x", "A matrix, or a stack of them.", vjp=_pinv_vjp),
            Input("rtol", "One, or one for each matrix. By default `max(m, n) * eps`.", True),
        ),
        _infer_pinv,
        partial(solver_cost, effort=30),
        Layout.DENSE,
        widens=True,
    ),
)
