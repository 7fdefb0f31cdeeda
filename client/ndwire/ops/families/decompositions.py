"""Factorisations of matrices, eigenvalues and singular values."""

from collections.abc import Callable
from functools import partial, reduce
from typing import TypeAlias

from ndwire.ops.attributes import Attribute
from ndwire.ops.dtypes import complex_dtype, inexact_dtype, real_dtype
from ndwire.ops.families.solvers import DOUBLE, solver_cost
from ndwire.ops.record import OUT, Composite, Input, Layout, Output, Primitive, Rule, X
from ndwire.ops.spec import Spec, require_matrices
from ndwire.ops.term import Term

Cotangents: TypeAlias = tuple[Term | None, ...]

PIVOT = 0.8731
"""A vector's first element of at least this share of its largest is made real and positive.

Solvers choose signs freely, so a rule is needed for all devices to agree. The largest element
would not do, as rounding decides between equal ones.
"""


def _total(*terms: Term | None) -> Term:
    return reduce(Term.__add__, filter(None, terms))


def _eye(x: Term) -> Term:
    return x.emit("eye", n_rows=x.shape[-1], dtype="bool")


def _diagonal_matrix(values: Term) -> Term:
    return _eye(values).choose(values.with_axis(-2), 0)


def _over_gaps(x: Term, values: Term) -> Term:
    """`x[i, j] / (values[j] - values[i])`, and 0 on the diagonal."""
    eye = _eye(values)
    return eye.choose(0, x / eye.choose(1, values.with_axis(-2) - values.with_axis(-1)))


def _hermitian_part(x: Term) -> Term:
    return (x + x.H) * 0.5


def _column_products(a: Term, b: Term) -> Term:
    return (a.conj() * b).sum(-2, keepdims=True)


def _with_phase_rule(g: Term, vectors: Term, products: Term) -> Term:
    """Adds to a cotangent the part that comes from each complex vector's pivot staying real."""
    if not vectors.is_complex:
        return g
    sizes = abs(vectors)
    large = sizes >= PIVOT * sizes.op("max", axis=-2, keepdims=True)
    pivots = large & large.op("cumulative_sum", axis=-2).equal(1)
    return g - pivots.choose(products.op("imag") * 1j / pivots.choose(sizes, 1), 0)


def _thin(g: Term | None, basis: Term, rank: int) -> tuple[Term | None, Term]:
    """A basis's first columns, and their cotangent. The others are orthogonal to those."""
    first, rest = basis.cut(-1, 0, rank), basis.cut(-1, rank, None)
    if g and rest.size:
        g = g.cut(-1, 0, rank) - rest @ (g.cut(-1, rank, None).H @ first)
    return g, first


def _cholesky_vjp(g: Term, out: Term, x: Term, *, upper: bool) -> Term:
    g, factor = (g.H, out.H) if upper else (g, out)
    product = (factor.H @ g).op("tril")
    middle = _eye(x).choose(product * 0.5, product)
    return _hermitian_part(factor.H.op("solve", factor.H.op("solve", middle).H))


def _qr_vjp(g: Cotangents, out: tuple[Term, Term], x: Term, *, mode: str) -> Term:
    rank = min(x.shape[-2:])
    g_q, q = _thin(g[0] or out[0].zeros(), out[0], rank)
    g_r, r = (
        (g[1] or out[1].zeros()).cut(-2, 0, rank),
        out[1].sliced([slice(None)] * (x.ndim - 2) + [slice(rank)] * 2),
    )
    # The columns of a wide matrix past the square part are just multiplied by q.
    g_rest = g_r.cut(-1, rank, None)
    g_q = _total(g_q, x.cut(-1, rank, None) @ g_rest.H if g_rest.size else None)
    upper = (g_r.cut(-1, 0, rank) @ r.H - q.H @ g_q).op("triu")
    middle = _eye(r).choose(upper.real, upper + upper.H)
    square = r.op("solve", (g_q + q @ middle).H).H
    return square.op("concat", q @ g_rest, axis=-1) if g_rest.size else square


def _svd_vjp(g: Cotangents, out: tuple[Term, Term, Term], x: Term, *, full_matrices: bool) -> Term:
    if not x.size:
        return x.zeros()
    s, rank = out[1], min(x.shape[-2:])
    (g_u, u), (g_v, v) = _thin(g[0], out[0], rank), _thin(g[2] and g[2].H, out[2].H, rank)
    through_values = g[1] and (u * g[1].with_axis(-2)) @ v.H
    if not g_u and not g_v:
        return _total(through_values)
    g_u, g_v, row = g_u or u.zeros(), g_v or v.zeros(), s.with_axis(-2)
    g_u = _with_phase_rule(g_u, u, _column_products(u, g_u) + _column_products(v, g_v))
    left, right = u.H @ g_u, v.H @ g_v
    middle = _over_gaps((left - left.H) * row + s.with_axis(-1) * (right - right.H), s * s)
    if x.is_complex:
        middle = middle + _diagonal_matrix(left.op("diagonal").op("imag") * 1j / s)
    return _total(
        through_values,
        u @ middle @ v.H,
        ((g_u - u @ left) / row) @ v.H if x.shape[-2] > rank else None,
        u @ ((g_v - v @ right) / row).H if x.shape[-1] > rank else None,
    )


def _svdvals_vjp(g: Term, out: Term, x: Term) -> Term:
    u, _, vh = x.emit.outputs("svd", x, full_matrices=False)
    return (u * g.with_axis(-2)) @ vh


def _eigh_vjp(g: Cotangents, out: tuple[Term, ...], x: Term) -> Term:
    (g_values, g_vectors), (values, vectors) = g, out
    if not x.size:
        return x.zeros()
    if g_vectors:
        g_vectors = _with_phase_rule(g_vectors, vectors, _column_products(vectors, g_vectors))
    left = _total(
        g_values and vectors * g_values.with_axis(-2),
        g_vectors and vectors @ _over_gaps(vectors.H @ g_vectors, values),
    )
    return _hermitian_part(left @ vectors.H)


def _eig_vjp(g: Cotangents, out: tuple[Term, ...], x: Term) -> Term:
    (g_values, g_vectors), (values, vectors) = g, out
    if not x.size:
        return x.zeros()
    if g_vectors:
        products = _column_products(vectors, g_vectors)
        # Each vector also keeps its length.
        g_vectors = _with_phase_rule(g_vectors, vectors, products) - vectors * products.real
    middle = _total(
        g_values and _diagonal_matrix(g_values),
        g_vectors and _over_gaps(vectors.H @ g_vectors, values.conj()),
    )
    return vectors.H.op("solve", middle @ vectors.H)


def _eigvalsh_vjp(g: Term, out: Term, x: Term) -> Term:
    return _eigh_vjp((g, None), x.emit.outputs("eigh", x), x)


def _infer_cholesky(x: Spec, *, upper: bool) -> Spec:
    require_matrices("x", x, square=True)
    return Spec(inexact_dtype(x.dtype), x.shape)


def _infer_svd(x: Spec, *, full_matrices: bool) -> tuple[Spec, Spec, Spec]:
    require_matrices("x", x)
    *batch, rows, columns = x.shape
    dtype, rank = inexact_dtype(x.dtype), min(rows, columns)
    return (
        Spec(dtype, [*batch, rows, rows if full_matrices else rank]),
        Spec(real_dtype(dtype), [*batch, rank]),
        Spec(dtype, [*batch, columns if full_matrices else rank, columns]),
    )


def _infer_qr(x: Spec, *, mode: str) -> tuple[Spec, Spec]:
    require_matrices("x", x)
    *batch, rows, columns = x.shape
    dtype, inner = inexact_dtype(x.dtype), rows if mode == "complete" else min(rows, columns)
    return Spec(dtype, [*batch, rows, inner]), Spec(dtype, [*batch, inner, columns])


def _infer_eigh(x: Spec) -> tuple[Spec, Spec]:
    vectors = _infer_cholesky(x, upper=False)
    return Spec(real_dtype(vectors.dtype), x.shape[:-1]), vectors


def _infer_eig(x: Spec) -> tuple[Spec, Spec]:
    require_matrices("x", x, square=True)
    return Spec(complex_dtype(x.dtype), x.shape[:-1]), Spec(complex_dtype(x.dtype), x.shape)


def _decomposition(
    name: str,
    summary: str,
    doc: str,
    infer: Callable[..., Spec | tuple[Spec, ...]],
    vjp: Rule,
    effort: float,
    *attributes: Attribute,
    **outputs: str,
) -> Primitive:
    return Primitive(
        name,
        summary,
        f"{doc} NaN or inf in x is an error. {DOUBLE}".strip(),
        (Input("x", "A matrix, or a stack of them.", vjp=vjp),),
        infer,
        partial(solver_cost, effort=effort),
        Layout.DENSE,
        widens=True,
        # cuSOLVER's general eigensolver needs a recent CUDA, and orders its results differently.
        cpu_only=name == "eig",
        attributes=attributes,
        outputs=tuple(Output(*each) for each in outputs.items()) or OUT,
    )


_TRIANGLE = "Only the lower triangle is used, and the gradient is Hermitian, as in PyTorch."
_SIGNS = (
    f"In each vector, the first element of at least {PIVOT} times the largest magnitude is real "
    "and positive, so signs may differ from NumPy's. Where two values are equal, the vectors are "
    "not unique, and a gradient through any vector is NaN or infinite."
)
_EXTRA = "Their gradient is right only for functions that do not depend on that choice."

OPS = (
    _decomposition(
        "cholesky",
        "The lower triangular L with x = L @ Lᴴ.",
        f"{_TRIANGLE} A matrix that is not positive definite is an error.",
        _infer_cholesky,
        _cholesky_vjp,
        1,
        Attribute("upper", "bool", "Use the upper triangle instead, and return Lᴴ.", False),
    ),
    _decomposition(
        "qr",
        "x = Q @ R, by Householder reflections.",
        "The gradient needs the leading square block of R to be invertible. `complete` adds to Q "
        f"any columns that make it square. {_EXTRA}",
        _infer_qr,
        _qr_vjp,
        4,
        Attribute("mode", "text", "Q's shape.", "reduced", choices=("reduced", "complete")),
        Q="Orthonormal columns.",
        R="Upper triangular.",
    ),
    _decomposition(
        "svd",
        "x = U @ diag(S) @ Vh.",
        f"For the columns of U: {_SIGNS} `full_matrices` adds any vectors that make U and Vh "
        f"square. {_EXTRA}",
        _infer_svd,
        _svd_vjp,
        20,
        Attribute("full_matrices", "bool", "Make U and Vh square.", True),
        U="Orthonormal columns.",
        S="The singular values, largest first.",
        Vh="Orthonormal rows.",
    ),
    _decomposition(
        "svdvals",
        "The singular values, largest first.",
        "",
        lambda x: _infer_svd(x, full_matrices=False)[1],
        _svdvals_vjp,
        20,
    ),
    _decomposition(
        "eigh",
        "The eigenvalues and eigenvectors of a Hermitian matrix.",
        f"{_TRIANGLE} {_SIGNS}",
        _infer_eigh,
        _eigh_vjp,
        10,
        eigenvalues="Smallest first.",
        eigenvectors="One in each column.",
    ),
    _decomposition(
        "eigvalsh",
        "The eigenvalues of a Hermitian matrix, smallest first.",
        _TRIANGLE,
        lambda x: _infer_eigh(x)[0],
        _eigvalsh_vjp,
        10,
    ),
    _decomposition(
        "eig",
        "The eigenvalues and right eigenvectors of a square matrix.",
        f"Both are always complex. {_SIGNS}",
        _infer_eig,
        _eig_vjp,
        80,
        eigenvalues="In LAPACK's order.",
        eigenvectors="One in each column, of length 1.",
    ),
    # LAPACK may give the values another order without the vectors, which the gradient needs.
    Composite(
        "eigvals",
        "The eigenvalues that `eig` gives.",
        "",
        (X,),
        lambda x: x.op("eig"),
        cpu_only=True,
    ),
)
