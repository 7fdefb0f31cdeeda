"""Matrix decompositions, and the least-squares functions that are built on them."""

import warnings
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array, is_tracing, op, result
from ndwire.numpy._dispatch import implements
from ndwire.numpy._solvers import as_inexact, as_matrices, checked
from ndwire.ops.dtypes import double_dtype, real_dtype
from ndwire.ops.spec import invalid

# NumPy does not export the types of its named tuples.
_EigResult, _EighResult = type(np.linalg.eig(np.eye(1))), type(np.linalg.eigh(np.eye(1)))
_QRResult, _SVDResult = type(np.linalg.qr(np.eye(1))), type(np.linalg.svd(np.eye(1)))
_GIVES_REAL_EIGENVALUES = np.linalg.eigvals(np.eye(1)).dtype.kind == "f"
_NO_SVD = "SVD did not converge"
_UNSET: Any = object()


def _may_be_differentiated(x: ndarray) -> bool:
    return is_tracing() or bool(x._cell._value.session.gradient_tapes)


@implements(np.linalg.cholesky)
def cholesky(a: Any, /, *, upper: bool = False) -> Any:
    a, failure = as_inexact(as_matrices(a, square=True)), "Matrix is not positive definite"
    return checked("cholesky", failure, a, upper=bool(upper), check_finite=False)


def _triangular_factor(a: ndarray) -> Any:
    """Gives the R of `qr`. It spares the work of Q, unless a gradient may need that."""
    if _may_be_differentiated(a):
        return op("qr", a, check_finite=False)[1]
    reflectors = op("qr_reflectors", a, check_finite=False)[0]
    return op("triu", reflectors.mT[..., : min(a.shape[-2:]), :])


@implements(np.linalg.qr)
def qr(a: Any, mode: str = "reduced") -> Any:
    if mode in ("f", "full", "e", "economic"):
        warnings.warn(f"the mode {mode!r} is deprecated", DeprecationWarning, stacklevel=4)
    elif mode not in ("reduced", "complete", "r", "raw"):
        raise ValueError(f"Unrecognized mode '{mode}'")
    a = as_inexact(as_matrices(a))
    if mode == "r":
        return _triangular_factor(a)
    if mode in ("raw", "e", "economic"):
        raw = op("qr_reflectors", a, check_finite=False)
        return raw if mode == "raw" else raw[0].mT
    shape = "complete" if mode == "complete" else "reduced"
    return _QRResult(*op("qr", a, mode=shape, check_finite=False))


def _general_eigenproblem(name: str, a: Any, **attrs: object) -> list[Any]:
    """Runs `eig` or `eigvals`. A real matrix whose eigenvalues are all real gets real results."""
    a = as_inexact(as_matrices(a, square=True))
    found = checked(name, "Array must not contain infs or NaNs", a, **attrs)
    outputs = list(found) if type(found) is tuple else [found]
    if a.dtype.kind == "c" or is_tracing() or not _GIVES_REAL_EIGENVALUES:
        return outputs
    values = outputs[0]._peek()
    if (outputs[0] if values is None else values).imag.any():
        return outputs
    return [op("real", x) for x in outputs]


@implements(np.linalg.eig)
def eig(a: Any) -> Any:
    return _EigResult(*_general_eigenproblem("eig", a, signs="solver"))


@implements(np.linalg.eigvals)
def eigvals(a: Any) -> Any:
    return _general_eigenproblem("eigvals", a)[0]


def _is_upper(triangle: str) -> bool:
    if triangle.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    return triangle.upper() == "U"


def _hermitian_eigenproblem(name: str, a: ndarray, **attrs: object) -> Any:
    if a.shape[-1] <= 2:
        # LAPACK solves these by a formula, which NaN passes through.
        return op(name, as_inexact(a), check_finite=False, **attrs)
    return checked(name, "Eigenvalues did not converge", as_inexact(a), **attrs)


@implements(np.linalg.eigh)
def eigh(a: Any, UPLO: str = "L") -> Any:
    upper, a = _is_upper(UPLO), as_matrices(a, square=True)
    return _EighResult(*_hermitian_eigenproblem("eigh", a, upper=upper, signs="solver"))


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Any, UPLO: str = "L") -> Any:
    upper, a = _is_upper(UPLO), as_matrices(a, square=True)
    return _hermitian_eigenproblem("eigvalsh", a.mT if upper else a)


def _singular_problem(name: str, a: Any, **attrs: object) -> Any:
    """Runs `svd` or `svdvals`. As in LAPACK, NaN is an error, and inf gives NaN results."""
    a = as_inexact(as_matrices(a))
    try:
        return checked(name, _NO_SVD, a, **attrs)
    except LinAlgError:
        if np.isnan(a).any() or np.isfinite(a).all():
            raise
    return op(name, a, check_finite=False, **attrs)


@implements(np.linalg.svdvals)
def svdvals(x: Any, /) -> Any:
    return _singular_problem("svdvals", x)


@implements(np.linalg.svd)
def svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    if not compute_uv:
        return op("sort", abs(eigvalsh(a)), descending=True) if hermitian else svdvals(a)
    if not hermitian:
        full = bool(full_matrices)
        return _SVDResult(*_singular_problem("svd", a, full_matrices=full, signs="solver"))
    values, vectors = eigh(a)
    order = op("argsort", abs(values))[..., ::-1]
    values = op("take_along_axis", values, order, axis=-1)
    u = op("take_along_axis", vectors, order[..., None, :], axis=-1)
    return _SVDResult(u, abs(values), op("where", values[..., None, :] < 0, -u, u).conj().mT)


@implements(np.linalg.pinv)
def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = _UNSET) -> Any:
    if rcond is not None and rtol is not _UNSET:
        raise invalid("give only one of rcond and rtol")
    cutoff = rcond if rcond is not None else 1e-15 if rtol is _UNSET else rtol
    a = as_matrices(a, square=hermitian)
    if not a.size:
        return a.mT.copy()
    a = as_inexact(a)
    if hermitian:
        a = op("tril", a) + op("tril", a, k=-1).conj().mT
    return checked("pinv", _NO_SVD, a, None if cutoff is None else as_array(cutoff))


@implements(np.linalg.matrix_rank)
def matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Any:
    if tol is not None and rtol is not None:
        raise invalid("give only one of tol and rtol")
    if (a := as_array(A)).ndim < 2:
        found = op("any", a)
        return result(found.astype(int)) if is_tracing() else int(found)
    a = as_inexact(as_matrices(a, square=hermitian))
    if tol is None and rtol is None:
        with suppress(LinAlgError):
            return result(checked("matrix_rank", _NO_SVD, a, hermitian=bool(hermitian)))
        rtol = max(a.shape[-2:]) * np.finfo(a.dtype).eps
    s = svd(a, compute_uv=False, hermitian=hermitian)
    limit = s[..., :1] * as_array(rtol)[..., None] if tol is None else as_array(tol)[..., None]
    return result(op("count_nonzero", s > limit, axis=-1))


def _least_squares(a: ndarray, b: ndarray, rcond: Any) -> tuple[Any, Any, Any, Any]:
    """Gives the shortest solution, each column's squared residual, the rank and the spectrum."""
    rows, columns = a.shape
    width = columns + b.shape[1]
    if 2 * width <= min(rows, 4 * columns + 16) and not _may_be_differentiated(a):
        # A rotation keeps lengths, so the few rows of R pose the same problem.
        r = _triangular_factor(op("concat", a, b, axis=1))
        # NaN in b spoils all of R, but should reach only its own column of the solution.
        with suppress(LinAlgError):
            return _least_squares(r[:, :columns], r[:, columns:], rcond)
    u, s, vh = checked("svd", f"{_NO_SVD} in Linear Least Squares", a, full_matrices=False)
    kept = s > rcond * s[:1]
    x = vh.conj().T @ (u.conj().T @ b / op("where", kept, s, np.inf)[:, None])
    return x, op("vector_norm", b - a @ x, axis=0) ** 2, op("sum", kept, dtype=np.int32), s


@implements(np.linalg.lstsq)
def lstsq(a: Any, b: Any, rcond: Any = None) -> Any:
    a, b = as_array(a), as_array(b)
    for x, ranks in ((a, [2]), (b, [1, 2])):
        if x.ndim not in ranks:
            raise LinAlgError(f"{x.ndim}-dimensional array given. Array must be two-dimensional")
    if len(a) != len(b):
        raise LinAlgError("Incompatible dimensions")
    a, b = as_inexact(a), as_inexact(b)
    dtype, eps = np.result_type(a.dtype, b.dtype), np.finfo(float).eps
    if rcond is None:
        rcond = eps * max(a.shape)
    elif not 0 < rcond < 1:
        # LAPACK then takes the unit roundoff.
        rcond = eps / 2
    wide, real = double_dtype(dtype), real_dtype(dtype)
    sides = b if b.ndim == 2 else b[:, None]
    x, squares, rank, s = _least_squares(as_array(a, wide), as_array(sides, wide), rcond)
    rank = result(rank)
    # A traced program cannot let the rank choose a shape, and so always has residuals if a is tall.
    if len(a) <= len(x) or not (is_tracing() or int(rank) == len(x)):
        squares = op("zeros", shape=[0], dtype=real)
    x = op("reshape", x, shape=(len(x), *b.shape[1:]))
    return as_array(x, dtype), as_array(squares, real), rank, as_array(s, real)
