"""Factorisations of matrices, eigenvalues and singular values."""

from collections.abc import Callable
from functools import partial, reduce
from typing import TypeAlias

from ndwire.ops import batching
from ndwire.ops.attributes import Attribute
from ndwire.ops.dtypes import complex_dtype, float_limits, inexact_dtype, real_dtype
from ndwire.ops.families.solvers import (
    DOUBLE,
    adjoint_times,
    identity,
    outer_axes,
    solver_cost,
    times_adjoint,
)
from ndwire.ops.record import OUT, Composite, Input, Layout, Output, Primitive, VjpRule, X
from ndwire.ops.spec import Spec, require_matrices
from ndwire.ops.term import Term

Cotangents: TypeAlias = tuple[Term | None, ...]

PIVOT = 0.8731
"""A vector's first element of at least this share of its largest is made real and positive.

Solvers choose signs freely, so a rule is needed for all devices to agree. The largest element
would not do, as rounding decides between equal ones.
"""


def _sum_present(*terms: Term | None) -> Term:
    """Adds up the terms that are not None."""
    return reduce(Term.__add__, filter(None, terms))


def _diagonal_matrix(values: Term) -> Term:
    return identity(values).choose(values.with_axis(-2), 0)


def _safe_divide(x: Term, divisor: Term) -> Term:
    """Divides, but gives 0 where x and the divisor are both 0, as for a part that nothing uses.

    Any other divisor stays, since a second derivative needs it even where x is 0.
    """
    # Complex division takes a reciprocal, so even 0 over a subnormal number is NaN.
    vanishes = (
        abs(divisor) < float(float_limits(x.dtype).tiny) if x.is_complex else divisor.equal(0)
    )
    return x / (vanishes & x.equal(0)).choose(1, divisor)


def _divide_by_gaps(x: Term, halves: Term) -> Term:
    """Divides `x[i, j]` by `halves[j] - halves[i]`, and gives 0 on the diagonal.

    Callers halve their values, since the gap between two whole ones may overflow.
    """
    return _safe_divide(identity(halves).choose(0, x), halves.with_axis(-2) - halves.with_axis(-1))


def _plus_adjoint(x: Term) -> Term:
    return x + x.H


def _column_products(a: Term, b: Term) -> Term:
    return (a.conj() * b).sum(-2, keepdims=True)


def _with_real_row(g: Term, vectors: Term, products: Term, row: int) -> Term:
    """Adds to a cotangent the part that comes from one row of complex vectors staying real."""
    size = vectors.shape[-2]
    pivots = g.emit("arange", stop=size).with_axis(-1).equal(row % size)
    reals = pivots.choose(vectors.real, 1).nonzero_or_one()
    return g - pivots.choose(products.op("imag") * 1j / reals, 0)


def _with_phase_rule(g: Term, vectors: Term, products: Term, share: float = PIVOT) -> Term:
    """Adds to a cotangent the part that comes from each complex vector's pivot staying real."""
    sizes = abs(vectors)
    large = sizes >= share * sizes.op("max", axis=-2, keepdims=True)
    pivots = large & large.op("cumulative_sum", axis=-2).equal(1)
    return g - pivots.choose(products.op("imag") * 1j / pivots.choose(vectors.real, 1), 0)


def _thin(g: Term | None, basis: Term, rank: int) -> tuple[Term | None, Term]:
    """Cuts a basis and its cotangent to the first `rank` columns. Returns the cotangent first.

    The other columns are orthogonal to those, which is how their cotangent is folded in.
    """
    first, rest = basis.cut(-1, 0, rank), basis.cut(-1, rank, None)
    if g and rest.size:
        g = g.cut(-1, 0, rank) - rest @ adjoint_times(g.cut(-1, rank, None), first)
    return g, first


def _cholesky_vjp(g: Term, out: Term, x: Term, *, upper: bool, **attrs: object) -> Term:
    if not x.size:
        return x.zeros()
    g, factor = (g.H, out) if upper else (g, out.H)
    # A row's scale cancels in the first solve. Without it, the product stays the size of g.
    unit = factor / factor.op("diagonal").with_axis(-1)
    index = x.emit("arange", stop=x.shape[-1])
    # A half below the diagonal and a quarter on it.
    weights = (index.with_axis(-1) - index).astype(real_dtype(g.dtype)).op("sign") * 0.25 + 0.25
    return _plus_adjoint(
        factor.op("solve", unit.op("solve", (unit @ (weights > 0).choose(g, 0)) * weights).H)
    )


def _qr_vjp(g: Cotangents, out: tuple[Term, Term], x: Term, **attrs: object) -> Term:
    if not x.size:
        return x.zeros()
    rank, columns = min(x.shape[-2:]), x.shape[-1]
    (g_q, q), g_r = _thin(g[0], out[0], rank), g[1] and g[1].cut(-2, 0, rank)
    r = out[1].sliced([slice(None)] * (x.ndim - 2) + [slice(rank)] * 2)
    index = x.emit("arange", stop=columns)
    row = index.cut(0, 0, rank).with_axis(-1)
    upper, eye = row <= index, row.equal(row.mT)
    g_r = g_r and upper.choose(g_r, 0)
    # Columns of x after the last one with a cotangent play no part, and may be dependent.
    parts = [g_q.op("logical_or", g_r)] if g_q and g_r and g_q.shape == g_r.shape else [g_q, g_r]
    used = _sum_present(
        *[p and p.op("any", axis=-2, keepdims=True).resize(-1, columns) for p in parts]
    )
    is_unused = times_adjoint(used, upper).op("logical_not")
    # Each row of r is divided by its pivot, so that every product is the size of the result.
    pivots = abs(r.op("diagonal")).with_axis(-2)
    is_zero = pivots.equal(0)
    pivots = is_zero.op("logical_or", is_unused).choose(1, pivots)
    unit = r / pivots.mT + (is_zero & is_unused & eye)
    g_q, rest = g_q and g_q / pivots, None
    if g_r and columns > rank:
        # The columns of a wide matrix past the square part are just multiplied by q.
        g_r, g_rest, first = g_r.cut(-1, 0, rank), g_r.cut(-1, rank, None), pivots.cut(-1, 0, 1)
        g_q = _sum_present(
            g_q, times_adjoint(x.cut(-1, rank, None) / first, g_rest) * (first / pivots)
        )
        rest = q @ g_rest
    from_r, from_q = g_r and times_adjoint(g_r, unit), g_q and adjoint_times(q, g_q)
    inner = from_r - from_q if from_r and from_q else _sum_present(from_r, from_q and -from_q)
    # The ratio of two pivots may overflow where it multiplies 0, and its square root cannot.
    roots = pivots.op("sqrt")
    ratios = roots.mT / roots
    middle = upper.cut(-1, 0, rank).choose(inner, inner.H * ratios * ratios)
    if x.is_complex:
        middle = eye.choose(inner.real, middle)
    square = unit.op("solve", _sum_present(g_q, q @ middle).H).H
    return square.op("concat", rest, axis=-1) if rest else square.resize(-1, columns)


def _svd_vjp(
    g: Cotangents, out: tuple[Term, Term, Term], x: Term, *, signs: str | None, **attrs: object
) -> Term:
    if not x.size:
        return x.zeros()
    s, rank = out[1], min(x.shape[-2:])
    (g_u, u), (g_v, v) = _thin(g[0], out[0], rank), _thin(g[2] and g[2].H, out[2].H, rank)
    through_values = g[1] and u * g[1].with_axis(-2)
    if not g_u and not g_v:
        return times_adjoint(_sum_present(through_values), v)
    g_u, g_v, row = g_u or u.zeros(), g_v or v.zeros(), s.with_axis(-2)
    if x.is_complex:
        products = _column_products(u, g_u) + _column_products(v, g_v)
        if signs != "solver":
            g_u = _with_phase_rule(g_u, u, products)
        elif x.shape[-2] < x.shape[-1]:
            g_u = _with_real_row(g_u, u, products, 0)
        else:
            g_v = _with_real_row(g_v, v, products, 0)
    left, right, halves = adjoint_times(u, g_u), adjoint_times(v, g_v), s * 0.5
    # Partial fractions of 1 / (s[j]² - s[i]²), as the squares may be out of range.
    apart, sums = left - right, halves.with_axis(-2) + halves.with_axis(-1)
    middle = _plus_adjoint(_divide_by_gaps(left + right, halves)) + _safe_divide(
        apart - apart.H, sums
    )
    columns = _sum_present(
        through_values,
        u @ (middle * 0.25),
        _safe_divide(g_u - u @ left, row) if x.shape[-2] > rank else None,
    )
    return _sum_present(
        times_adjoint(columns, v),
        times_adjoint(u, _safe_divide(g_v - v @ right, row)) if x.shape[-1] > rank else None,
    )


def _svdvals_vjp(g: Term, out: Term, x: Term, **attrs: object) -> Term:
    u, _, vh = x.emit.outputs("svd", x, full_matrices=False, **attrs)
    return (u * g.with_axis(-2)) @ vh


def _eigh_vjp(g: Cotangents, out: tuple[Term, ...], x: Term, **attrs: object) -> Term:
    (g_values, g_vectors), (values, vectors) = g, out
    if not x.size:
        return x.zeros()
    if g_vectors and x.is_complex:
        products = _column_products(vectors, g_vectors)
        if attrs["signs"] == "solver":
            g_vectors = _with_real_row(g_vectors, vectors, products, -1 if attrs["upper"] else 0)
        else:
            g_vectors = _with_phase_rule(g_vectors, vectors, products)
    half = _sum_present(
        g_values and vectors * (g_values * 0.5).with_axis(-2),
        g_vectors
        and vectors @ _divide_by_gaps(adjoint_times(vectors, g_vectors) * 0.25, values * 0.5),
    )
    return _plus_adjoint(times_adjoint(half, vectors))


def _eig_vjp(g: Cotangents, out: tuple[Term, ...], x: Term, *, signs: str | None) -> Term:
    (g_values, g_vectors), (values, vectors) = g, out
    if not x.size:
        return x.zeros()
    if g_vectors:
        products = _column_products(vectors, g_vectors)
        share = 1 if signs == "solver" else PIVOT
        # Each vector also keeps its length.
        g_vectors = _with_phase_rule(g_vectors, vectors, products, share) - vectors * products.real
    middle = _sum_present(
        g_values and _diagonal_matrix(g_values),
        g_vectors and _divide_by_gaps(adjoint_times(vectors, g_vectors) * 0.5, values.conj() * 0.5),
    )
    basis = vectors.H
    if x.ndim > 2:
        # A defective matrix's vectors may be dependent, which must not matter if it is unused.
        keeps = basis.op("slogdet").op("logical_or", middle.op("any", axis=(-2, -1)))
        basis = outer_axes(keeps).choose(basis, identity(x))
    return basis.op("solve", middle @ basis)


def _eigvalsh_vjp(g: Term, out: Term, x: Term, **attrs: object) -> Term:
    return _eigh_vjp((g, None), x.emit.outputs("eigh", x, **attrs), x)


def _infer_cholesky(x: Spec, **attrs: object) -> Spec:
    require_matrices("x", x, square=True)
    return Spec(inexact_dtype(x.dtype), x.shape)


def _infer_svd(x: Spec, *, full_matrices: bool, **attrs: object) -> tuple[Spec, Spec, Spec]:
    require_matrices("x", x)
    *batch, rows, columns = x.shape
    dtype, rank = inexact_dtype(x.dtype), min(rows, columns)
    return (
        Spec(dtype, [*batch, rows, rows if full_matrices else rank]),
        Spec(real_dtype(dtype), [*batch, rank]),
        Spec(dtype, [*batch, columns if full_matrices else rank, columns]),
    )


def _infer_qr(x: Spec, *, mode: str, **attrs: object) -> tuple[Spec, Spec]:
    require_matrices("x", x)
    *batch, rows, columns = x.shape
    dtype, inner = inexact_dtype(x.dtype), rows if mode == "complete" else min(rows, columns)
    return Spec(dtype, [*batch, rows, inner]), Spec(dtype, [*batch, inner, columns])


def _infer_reflectors(x: Spec, **attrs: object) -> tuple[Spec, Spec]:
    require_matrices("x", x)
    *batch, rows, columns = x.shape
    dtype = inexact_dtype(x.dtype)
    return Spec(dtype, [*batch, columns, rows]), Spec(dtype, [*batch, min(rows, columns)])


def _infer_eigh(x: Spec, **attrs: object) -> tuple[Spec, Spec]:
    vectors = _infer_cholesky(x)
    return Spec(real_dtype(vectors.dtype), x.shape[:-1]), vectors


def _infer_eig(x: Spec, **attrs: object) -> tuple[Spec, Spec]:
    require_matrices("x", x, square=True)
    return Spec(complex_dtype(x.dtype), x.shape[:-1]), Spec(complex_dtype(x.dtype), x.shape)


def _decomposition(
    name: str,
    summary: str,
    doc: str,
    *,
    infer: Callable[..., Spec | tuple[Spec, ...]],
    vjp: VjpRule | None,
    effort: float,
    attributes: tuple[Attribute, ...] = (),
    **outputs: str,
) -> Primitive:
    """Makes a decomposition's record. Each further keyword names an output, and gives its doc."""
    return Primitive(
        name,
        summary,
        f"{doc} NaN or inf in an element that is used is an error. {DOUBLE}".strip(),
        inputs=(Input("x", "A matrix, or a stack of them.", vjp=vjp),),
        infer=infer,
        cost=partial(solver_cost, effort=effort, eliminates=name == "cholesky"),
        layout=Layout.DENSE,
        widens=True,
        # cuSOLVER's general eigensolver needs a recent CUDA, and orders its results differently.
        cpu_only=name == "eig",
        attributes=attributes if name == "eig" else (*attributes, _CHECK_FINITE),
        outputs=tuple(Output(*each) for each in outputs.items()) or OUT,
        batching=batching.MATRICES,
        returns_new_memory=True,
    )


# These three have no defaults, so that they are not sent to the servers that lack them.
_CHECK_FINITE = Attribute(
    "check_finite", "bool", "If false, a matrix with NaN or inf gives NaN results, not an error."
)
_UPPER = Attribute("upper", "bool", "Use the upper triangle instead.")
_SIGN_RULE = Attribute(
    "signs", "text", "What chooses the signs: `pivot` if unset.", choices=("pivot", "solver")
)
_TRIANGLE = "Only the lower triangle is used, and the gradient is Hermitian, as in PyTorch."
_SIGNS = (
    f"In each vector, the first element of at least {PIVOT} times the largest magnitude is real "
    "and positive, so signs may differ from NumPy's. With `signs=solver`, a CPU gives LAPACK's "
    "vectors, as NumPy does. A GPU then gives cuSOLVER's, each of which may be the negative of "
    "LAPACK's. Where two values are equal, the vectors are "
    "not unique, and a gradient through them is NaN or infinite. Vectors whose cotangent is 0 "
    "add nothing to it, unless a value has overflowed. The values are accurate relative to the "
    "largest."
)
_EXTRA = "Their gradient is right only for functions that do not depend on that choice."

OPS = (
    _decomposition(
        "cholesky",
        "The lower triangular L with x = L @ Lᴴ.",
        f"{_TRIANGLE} A matrix that is not positive definite is an error.",
        infer=_infer_cholesky,
        vjp=_cholesky_vjp,
        effort=1,
        attributes=(
            Attribute(
                "upper", "bool", "Use the upper triangle instead, and return Lᴴ.", default=False
            ),
        ),
    ),
    _decomposition(
        "qr",
        "x = Q @ R, by Householder reflections.",
        "The gradient needs the columns of x to be independent, up to the last one whose "
        "cotangent in Q or R is not 0. `complete` adds to Q any columns that make it square. "
        f"{_EXTRA}",
        infer=_infer_qr,
        vjp=_qr_vjp,
        effort=4,
        attributes=(
            Attribute(
                "mode", "text", "Q's shape.", default="reduced", choices=("reduced", "complete")
            ),
        ),
        Q="Orthonormal columns.",
        R="Upper triangular.",
    ),
    _decomposition(
        "qr_reflectors",
        "The Householder reflections of `qr`, as LAPACK stores them.",
        "This is NumPy's `raw` mode. There is no gradient.",
        infer=_infer_reflectors,
        vjp=None,
        effort=2,
        h="Transposed, it has R on and above the diagonal, and the reflections' vectors below.",
        tau="Each reflection's factor.",
    ),
    _decomposition(
        "svd",
        "x = U @ diag(S) @ Vh.",
        f"For the columns of U: {_SIGNS} `full_matrices` adds any vectors that make U and Vh "
        f"square. {_EXTRA}",
        infer=_infer_svd,
        vjp=_svd_vjp,
        effort=20,
        attributes=(
            Attribute("full_matrices", "bool", "Make U and Vh square.", default=True),
            _SIGN_RULE,
        ),
        U="Orthonormal columns.",
        S="The singular values, largest first.",
        Vh="Orthonormal rows.",
    ),
    _decomposition(
        "svdvals",
        "The singular values, largest first.",
        "",
        infer=lambda x, **attrs: _infer_svd(x, full_matrices=False)[1],
        vjp=_svdvals_vjp,
        effort=20,
    ),
    _decomposition(
        "eigh",
        "The eigenvalues and eigenvectors of a Hermitian matrix.",
        f"{_TRIANGLE} {_SIGNS}",
        infer=_infer_eigh,
        vjp=_eigh_vjp,
        effort=10,
        attributes=(_UPPER, _SIGN_RULE),
        eigenvalues="Smallest first.",
        eigenvectors="One in each column.",
    ),
    _decomposition(
        "eigvalsh",
        "The eigenvalues of a Hermitian matrix, smallest first.",
        _TRIANGLE,
        infer=lambda x, **attrs: _infer_eigh(x)[0],
        vjp=_eigvalsh_vjp,
        effort=10,
    ),
    _decomposition(
        "eig",
        "The eigenvalues and right eigenvectors of a square matrix.",
        f"Both are always complex. {_SIGNS}",
        infer=_infer_eig,
        vjp=_eig_vjp,
        effort=80,
        attributes=(_SIGN_RULE,),
        eigenvalues="In LAPACK's order.",
        eigenvectors="One in each column, of length 1.",
    ),
    # LAPACK may give the values another order without the vectors, which the gradient needs.
    Composite(
        "eigvals",
        "The eigenvalues that `eig` gives.",
        inputs=(X,),
        expand=lambda x: x.op("eig"),
        cpu_only=True,
    ),
)
