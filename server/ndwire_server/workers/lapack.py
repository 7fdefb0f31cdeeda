"""LAPACK's solvers, called without the GIL.

NumPy keeps the GIL while it solves for 500 values or fewer, however large the matrix, and SciPy
always does. Every other request would stall, so these call SciPy's routines through ctypes.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import TypeAlias

import numpy as np
from scipy.linalg import cython_lapack

from ndwire.wire.capsules import open_capsule
from ndwire.wire.tensors import Array

_Argument: TypeAlias = bytes | int | Array

MAX_SIDE = 2**31 - 1


@cache
def _routine(name: str, arity: int) -> Callable[..., None]:
    capsule = vars(cython_lapack)["__pyx_capi__"][name]
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arity)
    return prototype(open_capsule(capsule)[1])


def _call(name: str, *arguments: _Argument) -> None:
    info = np.zeros(1, np.int32)
    arrays = [
        np.array(each, np.int32) if isinstance(each, int) else np.asarray(each)
        for each in (*arguments, info)
    ]
    _routine(name, len(arrays))(*(array.ctypes.data for array in arrays))
    if info[0]:
        raise np.linalg.LinAlgError(f"{name} failed with info={info[0]}")


def _with_workspace(matrix: Array, name: str, before: list[_Argument], after: list[Array]) -> None:
    """Asks the routine how much workspace it wants, then runs it."""
    size = np.zeros(1, matrix.dtype)
    _call(name, *before, size, -1, *after)
    work = np.empty(int(size[0].real), matrix.dtype)
    _call(name, *before, work, len(work), *after)


def singular_values(matrix: Array) -> Array:
    """Overwrites a row-major float64 or complex128 matrix, which LAPACK sees transposed."""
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
    """Overwrites a row-major matrix. Its lower triangle is the upper one to LAPACK."""
    size = len(matrix)
    values = np.empty(size)
    before: list[_Argument] = [b"N", b"U", size, matrix, size, values]
    if matrix.dtype.kind == "c":
        _with_workspace(matrix, "zheev", before, [np.empty(3 * size)])
    else:
        _with_workspace(matrix, "dsyev", before, [])
    return values


def is_positive_definite(matrix: Array) -> bool:
    """Whether a Hermitian matrix, which it overwrites, has a Cholesky factor."""
    name = "zpotrf" if matrix.dtype.kind == "c" else "dpotrf"
    try:
        _call(name, b"L", len(matrix), matrix, len(matrix))
    except np.linalg.LinAlgError:
        return False
    return True
