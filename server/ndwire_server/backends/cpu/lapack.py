"""LAPACK's solvers, called without the GIL, each on one float64 or complex128 matrix.

NumPy keeps the GIL while it solves for 500 values or fewer, however large the matrix, and SciPy
always does. Every other request would stall, so these call SciPy's routines through ctypes.
Callers keep sizes within `fortran.MAX_COUNT`.
"""

import ctypes
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ndwire.wire.tensors import Array
from ndwire_server.backends.cpu.fortran import INTEGER, MAX_COUNT, ROUTINES

_Argument: TypeAlias = bytes | int | Array

_GEMV = {"f": "sgemv", "d": "dgemv", "F": "cgemv", "D": "zgemv"}


def _call(name: str, *arguments: _Argument) -> None:
    """Calls a routine with each argument by reference, and raises if its `info` is not 0."""
    info = np.zeros(1, INTEGER)
    arrays = [
        np.array(each, INTEGER) if isinstance(each, int) else np.asarray(each)
        for each in (*arguments, info)
    ]
    ROUTINES[name](*(array.ctypes.data for array in arrays))
    if info[0]:
        raise np.linalg.LinAlgError(f"{name} failed with info={info[0]}")


def times_vector(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[..., Array]:
    """Makes an `f(matrix, vector, out)` that calls BLAS's `gemv`, for one shape and dtype.

    The routine's other arguments are prepared once, here.
    """
    gemv, numbers = ROUTINES[_GEMV[dtype.char]], np.array([1, 0], dtype)
    integer = np.ctypeslib.as_ctypes_type(INTEGER)
    rows, columns, step = (ctypes.byref(integer(count)) for count in (*shape, 1))
    one, zero = (numbers[index:].ctypes.data_as(ctypes.c_void_p) for index in (0, 1))

    def multiply(matrix: Array, vector: Array, out: Array) -> Array:
        matrix, vector = matrix if matrix.flags.forc else matrix.copy(), vector.ravel()
        way, m, n = (b"T", columns, rows) if matrix.flags.c_contiguous else (b"N", rows, columns)
        a, x, y = matrix.ctypes.data, vector.ctypes.data, out.ctypes.data
        gemv(way, m, n, one, a, m, x, step, zero, y, step)
        return out

    return multiply


def _with_workspace(
    matrix: Array, name: str, before: list[_Argument], after: list[_Argument]
) -> None:
    """Asks the routine how much workspace it wants, then runs it."""
    size = np.zeros(1, matrix.dtype)
    _call(name, *before, size, -1, *after)
    work = np.empty(int(size[0].real), matrix.dtype)
    _call(name, *before, work, len(work), *after)


def singular_values(matrix: Array) -> Array:
    """Computes the singular values of a row-major matrix, which it overwrites.

    LAPACK sees the matrix transposed.
    """
    columns, rows = matrix.shape
    values = np.empty(min(matrix.shape))
    unused = np.empty(1, matrix.dtype)
    before: list[_Argument] = [
        b"N",
        b"N",
        rows,
        columns,
        matrix,
        rows,
        values,
        unused,
        1,
        unused,
        1,
    ]
    if matrix.dtype.kind == "c":
        _with_workspace(matrix, "zgesvd", before, [np.empty(5 * len(values))])
    else:
        _with_workspace(matrix, "dgesvd", before, [])
    return values


def eigenvalues(matrix: Array) -> Array:
    """Computes the eigenvalues of a row-major Hermitian matrix, which it overwrites.

    It reads the lower triangle, which is the upper one to LAPACK.
    """
    size = len(matrix)
    values = np.empty(size)
    before: list[_Argument] = [b"N", b"U", size, matrix, size, values]
    if matrix.dtype.kind == "c":
        _with_workspace(matrix, "zheev", before, [np.empty(3 * size)])
    else:
        _with_workspace(matrix, "dsyev", before, [])
    return values


def is_positive_definite(matrix: Array) -> bool:
    """Tests whether a Hermitian matrix has a Cholesky factor, and overwrites the matrix."""
    name = "zpotrf" if matrix.dtype.kind == "c" else "dpotrf"
    try:
        _call(name, b"L", len(matrix), matrix, len(matrix))
    except np.linalg.LinAlgError:
        return False
    return True


def _routine_for(matrix: Array, name: str) -> str:
    return ("z" if matrix.dtype.kind == "c" else "d") + name


def _cholesky(matrix: Array) -> tuple[Array, ...]:
    _call(_routine_for(matrix, "potrf"), b"L", len(matrix), matrix, len(matrix))
    return (np.tril(matrix),)


def _solve(matrix: Array, values: Array) -> tuple[Array, ...]:
    size, columns = values.shape
    pivots = np.empty(size, INTEGER)
    _call(_routine_for(matrix, "gesv"), size, columns, matrix, size, pivots, values, size)
    return (values,)


def lu_factor(matrix: Array) -> Array:
    """Overwrites a column-major matrix with its LU factors, and returns the pivots."""
    size = len(matrix)
    pivots = np.empty(size, INTEGER)
    _call(_routine_for(matrix, "getrf"), size, size, matrix, size, pivots)
    return pivots


def lu_solve(factors: Array, pivots: Array, values: Array) -> None:
    """Overwrites column-major right sides with their solutions."""
    size, columns = values.shape
    _call(_routine_for(factors, "getrs"), b"N", size, columns, factors, size, pivots, values, size)


def _inv(matrix: Array) -> tuple[Array, ...]:
    return _solve(matrix, np.eye(len(matrix), dtype=matrix.dtype, order="F"))


def _slogdet(matrix: Array) -> tuple[Array, ...]:
    size = len(matrix)
    try:
        pivots = lu_factor(matrix)
    except np.linalg.LinAlgError:
        return np.zeros((), matrix.dtype), np.array(-np.inf)
    diagonal = matrix.diagonal()
    swaps = np.count_nonzero(pivots != np.arange(1, size + 1))
    sign = (-1) ** swaps * np.prod(diagonal / np.abs(diagonal))
    return np.array(sign), np.array(np.log(np.abs(diagonal)).sum())


def _qr(matrix: Array, mode: str) -> tuple[Array, ...]:
    rows, columns = matrix.shape
    scales = np.empty(min(rows, columns), matrix.dtype)
    _with_workspace(
        matrix, _routine_for(matrix, "geqrf"), [rows, columns, matrix, rows, scales], []
    )
    if mode == "raw":
        return matrix.T, scales
    inner = rows if mode == "complete" else len(scales)
    q = np.empty((rows, inner), matrix.dtype, order="F")
    q[:, : len(scales)] = matrix[:, : len(scales)]
    name = "zungqr" if matrix.dtype.kind == "c" else "dorgqr"
    _with_workspace(matrix, name, [rows, inner, len(scales), q, rows, scales], [])
    return q, np.triu(matrix[:inner])


def _svd(matrix: Array, full_matrices: bool) -> tuple[Array, ...]:
    rows, columns = matrix.shape
    short, long = sorted(matrix.shape)
    values = np.empty(short)
    u = np.empty((rows, rows if full_matrices else short), matrix.dtype, order="F")
    vh = np.empty((columns if full_matrices else short, columns), matrix.dtype, order="F")
    job = b"A" if full_matrices else b"S"
    before: list[_Argument] = [job, rows, columns, matrix, rows, values, u, rows, vh, len(vh)]
    after: list[_Argument] = [np.empty(8 * short, INTEGER)]
    if matrix.dtype.kind == "c":
        after.insert(0, np.empty(short * max(5 * short + 7, 2 * long + 2 * short + 1)))
    _with_workspace(matrix, _routine_for(matrix, "gesdd"), before, after)
    return u, values, vh


def _eigh(matrix: Array, UPLO: str) -> tuple[Array, ...]:
    size = len(matrix)
    values, integers, reals = np.empty(size), 5 * size + 3, 2 * size**2 + 5 * size + 1
    before: list[_Argument] = [b"V", UPLO.encode(), size, matrix, size, values]
    after: list[_Argument] = [np.empty(integers, INTEGER), integers]
    if matrix.dtype.kind == "c":
        _with_workspace(matrix, "zheevd", before, [np.empty(reals), reals, *after])
    else:
        _with_workspace(matrix, "dsyevd", before, after)
    return values, matrix


FACTORISATIONS: dict[str, Callable[..., tuple[Array, ...]]] = {
    "cholesky": _cholesky,
    "solve": _solve,
    "inv": _inv,
    "slogdet": _slogdet,
    "qr": _qr,
    "svd": _svd,
    "eigh": _eigh,
}
"""Like those of `numpy.linalg`, for column-major matrices, which they overwrite."""


def can_factor(name: str, *shapes: tuple[int, ...]) -> bool:
    """Says whether `FACTORISATIONS` has a solver, and LAPACK's integers can count what it needs."""
    if name in ("qr", "svd", "eigh"):
        # These have a workspace, of up to several times the matrix.
        return 8 * math.prod(shapes[0]) <= MAX_COUNT
    return name in FACTORISATIONS and max(map(max, shapes)) <= MAX_COUNT
