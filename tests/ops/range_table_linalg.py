"""The linear algebra and Fourier ops in mpmath, with how each result scales with its inputs."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import mpmath as mp
import numpy as np

from ndwire.ops.families.decompositions import PIVOT

# Small integers are exact in every dtype at every scale. Eliminating SQUARE makes it grow.
SQUARE = np.array([[7, 6, -5], [-6, 7, 2], [5, -3, 7]]) + 1j * np.array(
    [[1, 0, 2], [3, -1, 0], [0, 4, 1]]
)
DEFINITE = np.array([[7, 2 + 1j, -1], [2 - 1j, 5, 1j], [-1, -1j, 3]])
INDEFINITE = np.array([[6, 2 + 1j, -1], [2 - 1j, -6, 1j], [-1, -1j, 1]])
TALL, WIDE = SQUARE[:, :2], SQUARE[:2]
SIGNAL = np.array([[7, 6, 7, 5 + 1j], [6 - 2j, 7, 4, 7]])


class Case(NamedTuple):
    op: str
    inputs: list
    """Complex. A real dtype gets their real parts."""
    reference: Callable
    """From arrays of mpmath's numbers to one, or to a tuple of them."""
    degrees: tuple
    """When the inputs are scaled by s, each output is scaled by s to this power."""
    attrs: dict = {}  # noqa: RUF012
    powers: tuple = (1, 1)
    """The power of s that each input is scaled by."""
    stacks: bool = True
    real: bool = False


def array(matrix):
    return np.array(matrix.tolist(), object)


def matrix(x):
    return mp.matrix(x.tolist())


def adjoint(x):
    return np.conjugate(x).T


def det(x):
    return mp.det(matrix(x))


def inv(x):
    return array(mp.inverse(matrix(x)))


def pinv(x):
    return inv(adjoint(x) @ x) @ adjoint(x)


def cholesky(x):
    return array(mp.cholesky(matrix((x + adjoint(x)) / 2)))


def qr(x):
    """LAPACK's reflections decide only the signs."""
    rounded = x.astype(complex if isinstance(x[0, 0], mp.mpc) else float)
    signs, square = np.sign(np.linalg.qr(rounded).R.diagonal().real), x[:, : len(x)]
    q = square @ inv(adjoint(cholesky(adjoint(square) @ square))) * signs
    return q, adjoint(q) @ x


def in_phase(vectors):
    pivots = [next(v for v in each if abs(v) >= PIVOT * max(abs(each))) for each in vectors.T]
    return vectors * [abs(pivot) / pivot for pivot in pivots]


def eigh(x):
    values, vectors = mp.eigh(matrix((x + adjoint(x)) / 2))
    return array(values)[:, 0], in_phase(array(vectors))


def svd(x):
    squares, vectors = eigh(x @ adjoint(x))
    s, u = squares[::-1][: min(x.shape)] ** 0.5, vectors[:, ::-1][:, : min(x.shape)]
    return u, s, adjoint(u / s) @ x


def eig(x):
    """LAPACK decides only the order."""
    values, vectors = mp.eig(matrix(x))
    rounded = x.astype(complex if isinstance(x[0, 0], mp.mpc) else float)
    order = [abs(np.array(values) - each).argmin() for each in np.linalg.eig(rounded)[0]]
    vectors = array(vectors)[:, order]
    return np.array(values)[order], in_phase(vectors / (abs(vectors) ** 2).sum(0) ** 0.5)


def dft(x, sign, power=0):
    """Along the last axis, and divided by its length to that power."""
    n = x.shape[-1]
    roots = [[mp.expjpi(mp.mpf(2 * sign * j * k) / n) for j in range(n)] for k in range(n)]
    return x @ np.array(roots) / mp.mpf(n) ** power


def dft2(x, sign, power):
    return dft(dft(x, sign, power).T, sign, power).T


def real_dft(half, sign):
    whole = np.concat([half, np.conjugate(half[:, -2:0:-1])], axis=1)
    return np.frompyfunc(mp.re, 1, 1)(dft(whole, sign, 1))


def spectral_norm(weight):
    """With the fixed u and v that it converges to, which leaves the gradient as it is."""
    return weight / svd(weight)[1][0]


def cross(a, b):
    return np.roll(a, -1) * np.roll(b, 1) - np.roll(a, 1) * np.roll(b, -1)


def product(op, a, b, reference, **attrs):
    """One operand is huge and the other tiny."""
    return Case(op, [a, b], reference, (0,), attrs, (1, -1), stacks=False)


def transform(op, reference, real=False, **attrs):
    return Case(op, [SIGNAL], reference, (1,), attrs, real=real)


FORWARD, BOTH = {"norm": "forward"}, {"axes": (-2, -1)}
THIN = {"full_matrices": False}

CASES = [
    Case("inv", [SQUARE], inv, (-1,)),
    Case("det", [SQUARE], det, (3,)),
    Case("slogdet", [SQUARE], lambda x: (mp.sign(det(x)), mp.log(abs(det(x)))), (0, 0)),
    Case("adjugate", [SQUARE], lambda x: det(x) * inv(x), (2,)),
    Case("adjugate", [SQUARE[:2, :2]], lambda x: det(x) * inv(x), (1,)),
    Case("solve", [SQUARE, TALL[::-1]], lambda a, b: inv(a) @ b, (0,)),
    Case("solve", [SQUARE, TALL[::-1]], lambda a, b: inv(a) @ b, (1,), powers=(0, 1)),
    Case("solve", [SQUARE, TALL[::-1]], lambda a, b: inv(a) @ b, (-1,), powers=(1, 0)),
    Case("pinv", [TALL], pinv, (-1,)),
    Case("pinv", [WIDE], lambda x: pinv(x.T).T, (-1,)),
    Case("cholesky", [DEFINITE], cholesky, (0.5,)),
    Case("cholesky", [DEFINITE], lambda x: adjoint(cholesky(x)), (0.5,), {"upper": True}),
    *(Case("qr", [x], qr, (0, 1)) for x in (TALL, WIDE)),
    *(Case("svd", [x], svd, (0, 1, 0), THIN) for x in (TALL, WIDE)),
    Case("svdvals", [TALL], lambda x: svd(x)[1], (1,)),
    Case("eigh", [INDEFINITE], eigh, (1, 0)),
    Case("eigvalsh", [INDEFINITE], lambda x: eigh(x)[0], (1,)),
    Case("eig", [SQUARE[1:, 1:]], eig, (1, 0)),
    Case("eigvals", [SQUARE[1:, 1:]], lambda x: eig(x)[0], (1,)),
    Case("matrix_power", [SQUARE], lambda x: x @ x @ x, (3,), {"n": 3}),
    Case("matrix_power", [SQUARE], lambda x: inv(x @ x), (-2,), {"n": -2}),
    Case("trace", [INDEFINITE], np.trace, (1,)),
    Case("matmul", [WIDE, TALL], np.dot, (0,), powers=(1, -1)),
    product("tensordot", WIDE, TALL, np.dot, axes=1),
    product("einsum", WIDE, TALL, np.dot, subscripts="ij,jk"),
    product("vecdot", SQUARE[0], SQUARE[1], lambda a, b: np.conjugate(a) @ b),
    product("outer", SQUARE[0], SQUARE[1], np.outer),
    product("cross", SQUARE[0], SQUARE[1], cross),
    Case(
        "spectral_norm",
        [np.array([[6, 2], [4, 1], [2, 1]])],
        spectral_norm,
        (0,),
        {"eps": 0.0, "power_iters": 8},
        stacks=False,
        real=True,
    ),
    transform("fft", partial(dft, sign=-1)),
    transform("fft", partial(dft, sign=-1, power=0.5), norm="ortho"),
    transform("ifft", partial(dft, sign=1, power=1)),
    transform("rfft", lambda x: dft(x, -1, 1)[:, :3], real=True, **FORWARD),
    transform("ihfft", lambda x: dft(x, 1, 1)[:, :3], real=True),
    transform("irfft", partial(real_dft, sign=1)),
    transform("hfft", partial(real_dft, sign=-1), **FORWARD),
    transform("fftn", lambda x: dft2(x, -1, 1), **FORWARD, **BOTH),
    transform("ifftn", lambda x: dft2(x, 1, 1), **BOTH),
    transform("rfftn", lambda x: dft2(x, -1, 1)[:, :3], real=True, **FORWARD, **BOTH),
    transform("irfftn", lambda x: real_dft(dft(x.T, 1, 1).T, 1), **BOTH),
]

EXCUSED = {
    "qr_reflectors": "it is LAPACK's own storage, and is not scaled",
    "diagonal": "it only moves elements",
    "fftshift": "it only moves elements",
    "ifftshift": "it only moves elements",
}
