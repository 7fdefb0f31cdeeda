"""Products, solvers, decompositions and norms."""

from functools import partial

import numpy as np

from support.numerics import DTYPES, REALS
from support.op_table.row import INEXACT, NUMBERS, Row, shaped, small

SQUARES = [shaped((2, 3, 3), lambda x: x + 3 * np.eye(3))]
HERMITIAN = [shaped((2, 3, 3), lambda x: x @ x.conj().mT + np.diag([1, 4, 9]))]
SINGULAR = [lambda rng, dtype: np.array([[1, 2, 3], [2, 4, 6], [0, 1, 5]]).astype(dtype)]
TALL, WIDE = [(2, 4, 3)], [(2, 2, 4)]
NOT_HALF = [dtype for dtype in DTYPES if dtype.itemsize != 2]


def numpy(op, inputs, dtypes=INEXACT, slack=1, **attrs):
    return Row(op, inputs, partial(getattr(np.linalg, op), **attrs), attrs, dtypes, slack=slack)


def hermitian(function):
    """Its gradient is that of a function of the Hermitian part."""
    return lambda x: function((x + x.conj().mT) / 2)


def phases(vectors):
    """The documented rule for signs, one column at a time."""
    out = np.empty_like(vectors[..., :1, :])
    for *batch, row, column in np.ndindex(out.shape):
        vector = vectors[*batch, :, column]
        pivot = next(each for each in vector if abs(each) >= 0.8731 * abs(vector).max())
        out[*batch, row, column] = abs(pivot) / pivot
    return out


def svd(x):
    u, s, vh = np.linalg.svd(x, full_matrices=False)
    return u * phases(u), s, vh * phases(u).conj().mT


def eigenpairs(solve, x):
    values, vectors = solve(x)
    return values, vectors * phases(vectors)


def eig(x):
    return tuple(each.astype(np.result_type(x, 1j)) for each in np.linalg.eig(x))


def adjugate(x):
    out = np.empty_like(x)
    for i, j in np.ndindex(x.shape[-2:]):
        out[..., j, i] = (-1) ** (i + j) * np.linalg.det(np.delete(np.delete(x, i, -2), j, -1))
    return out


def rank(x):
    return np.linalg.matrix_rank(x if x.dtype.kind in "fc" else x.astype(float)).astype(np.int64)


def normalised(weight, u, v):
    return weight / (u @ np.moveaxis(weight, 1, 0).reshape(len(u), -1) @ v)


def convolve(x1, x2, start=0, size=None):
    full = np.vectorize(np.convolve, signature="(n),(m)->(k)")(x1, x2)
    return np.pad(full, [(0, 0)] * (full.ndim - 1) + [(9, 9)])[..., 9 + start :][..., :size]


def einsum(subscripts, *shapes):
    return Row("einsum", list(shapes), partial(np.einsum, subscripts), {"subscripts": subscripts})


ROWS = [
    Row("matmul", [(2, 1, 3, 4), (3, 4, 2)], np.matmul),
    Row("matmul", [(2, 3, 4), (4,)], np.matmul),
    Row("matmul", [(4, 3), (3, 2)], np.matmul),
    Row(
        "matmul",
        [(2, 4, 3), (5, 4)],
        lambda x, y: -0.5 * x.mT @ y.T,
        {"transpose_x": True, "transpose_y": True, "alpha": -0.5},
        INEXACT,
    ),
    Row("matrix_rank", TALL, rank),
    Row(
        "spectral_norm",
        [(2, 3, 2), (3,), (4,)],
        normalised,
        {"dim": 1, "power_iters": 0},
        REALS,
        constant=(1, 2),
    ),
    numpy("tensordot", [(2, 3, 4), (3, 4, 2)], DTYPES),
    Row(
        "tensordot",
        [(2, 3, 4), (4, 5, 2)],
        partial(np.tensordot, axes=((2, 0), (0, 2))),
        {"axes1": (-1, 0), "axes2": (0, 2)},
    ),
    numpy("vecdot", [(2, 3, 4), (3, 1)], DTYPES, axis=-2),
    numpy("cross", [(2, 3, 4), (3, 1)], NUMBERS, axis=-2),
    numpy("outer", [(2,), (3,)], DTYPES),
    numpy("diagonal", TALL, DTYPES, offset=-2),
    numpy("trace", WIDE, DTYPES, offset=1),
    numpy("matrix_power", [(2, 3, 3)], DTYPES, n=5),
    numpy("matrix_power", SQUARES, n=-2),
    einsum("bij,jk,k->bi", (2, 3, 4), (4, 2), (2,)),
    einsum("...ii,...j", (2, 1, 3, 3), (4, 2)),
    einsum("iji->j", (3, 2, 3)),
    einsum("bA,Aa", (2, 3), (1, 4)),
    Row("convolve", [(5,), (3,)], np.convolve),
    *(
        Row("convolve", shapes, partial(convolve, **attrs), attrs)
        for shapes, attrs in [
            ([(2, 1, 3), (3, 4)], {"start": 1, "size": 4}),
            ([(2,), (4,)], {"start": -2, "size": 9}),
        ]
    ),
    numpy("vector_norm", TALL, DTYPES),
    *(numpy("vector_norm", TALL, axis=(0, 2), ord=o) for o in (0, 1, 3, -1.5, np.inf, -np.inf)),
    *(numpy("matrix_norm", TALL, ord=o) for o in ("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)),
    numpy("matrix_norm", WIDE, keepdims=True),
    numpy("solve", [*SQUARES, (3,)]),
    numpy("solve", [*SQUARES, (3, 1, 3, 2)]),
    numpy("solve", [shaped((3, 3), lambda x: x + 3 * np.eye(3)), (2, 3, 2)]),
    numpy("inv", SQUARES),
    Row("det", SQUARES, np.linalg.det, dtypes=INEXACT),
    Row("det", [small((3, 3))], np.linalg.det, dtypes=DTYPES[:9]),
    Row("det", SINGULAR, np.linalg.det, dtypes=INEXACT[2:]),
    numpy("slogdet", SQUARES),
    Row("adjugate", SQUARES, adjugate, dtypes=INEXACT),
    Row("adjugate", SINGULAR, adjugate, dtypes=REALS),
    Row("adjugate", SINGULAR, adjugate, dtypes=INEXACT, constant=(0,)),
    numpy("pinv", TALL),
    numpy("pinv", WIDE),
    Row(
        "pinv",
        [*TALL, np.array([0, 0.9])],
        lambda x, rtol: np.linalg.pinv(x, rtol=rtol),
        dtypes=INEXACT,
        constant=(0,),
    ),
    Row("cholesky", HERMITIAN, hermitian(np.linalg.cholesky), dtypes=INEXACT),
    Row(
        "cholesky",
        HERMITIAN,
        hermitian(partial(np.linalg.cholesky, upper=True)),
        {"upper": True},
        INEXACT,
    ),
    numpy("qr", TALL),
    numpy("qr", WIDE, mode="complete"),
    Row("qr_reflectors", TALL, partial(np.linalg.qr, mode="raw"), dtypes=INEXACT, constant=(0,)),
    *(Row("svd", x, svd, {"full_matrices": False}, INEXACT, slack=4) for x in (TALL, WIDE)),
    Row("svd", [(3, 3)], svd, dtypes=INEXACT, slack=4),
    numpy("svdvals", TALL, NOT_HALF),
    Row("eigh", HERMITIAN, hermitian(partial(eigenpairs, np.linalg.eigh)), dtypes=INEXACT),
    Row(
        "eigh", HERMITIAN, hermitian(partial(eigenpairs, np.linalg.eigh)), {"upper": True}, INEXACT
    ),
    Row("eigvalsh", HERMITIAN, hermitian(np.linalg.eigvalsh), dtypes=INEXACT),
    Row("eig", [(2, 3, 3)], partial(eigenpairs, eig), dtypes=INEXACT, slack=4),
    Row("eig", [(2, 3, 3)], eig, {"signs": "solver"}, INEXACT, slack=4),
    Row("eigvals", [(2, 3, 3)], lambda x: eig(x)[0], dtypes=INEXACT, slack=4),
]
