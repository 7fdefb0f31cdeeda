"""cuBLAS's general products, on the host memory that the fake's pointers address."""

import ctypes

import ml_dtypes
import numpy as np

from cupy import cuda
from cupy._counts import note

_DTYPES = {0: "f4", 1: "f8", 2: "f2", 4: "c8", 5: "c16", 14: ml_dtypes.bfloat16}
_FLOAT, _DOUBLE, _TF32 = 68, 70, 77
# The rows of cuBLAS's table: the compute type, the operands' data type and the result's.
_SUPPORTED = {
    *[(_FLOAT, operand, result) for operand in (2, 14) for result in (operand, 0)],
    *[(compute, each, each) for compute in (_FLOAT, _TF32) for each in (0, 4)],
    *[(_DOUBLE, each, each) for each in (1, 5)],
}
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_modes = {}


def get_cublas_handle():
    return id(cuda.current.stream)


def setMathMode(handle, mode):
    _modes[handle] = mode


def _stack(address, dtype, transposed, rows, columns, leading, stride, count):
    """Views column-major matrices, which are `rows` by `columns` once they are transposed."""
    dtype = np.dtype(dtype)
    if transposed:
        return _stack(address, dtype, 0, columns, rows, leading, stride, count).swapaxes(1, 2)
    assert leading >= rows, "CUBLAS_STATUS_INVALID_VALUE"
    size = (count - 1) * stride + (columns - 1) * leading + rows
    memory = (ctypes.c_char * (size * dtype.itemsize)).from_address(address)
    strides = [step * dtype.itemsize for step in (stride, 1, leading)]
    return np.ndarray((count, rows, columns), dtype, memory, 0, strides)


def _as_tf32(x):
    x = np.array(x, order="C")
    x.view(np.uint32)[...] &= 0xFFFFE000
    return x


def _gemm(name, handle, transa, transb, m, n, k, alpha, a, b, beta, c, count, compute):
    assert a[1] == b[1], "CUBLAS_STATUS_NOT_SUPPORTED"
    assert (compute, a[1], c[1]) in _SUPPORTED, "CUBLAS_STATUS_NOT_SUPPORTED"
    cuda.launch()
    note("library_calls", name)
    out = _stack(c[0], _DTYPES[c[1]], 0, m, n, *c[2:], count)
    working = np.dtype("f4") if out.itemsize == 2 else out.dtype
    left = _stack(a[0], _DTYPES[a[1]], transa, m, k, *a[2:], count).astype(working, copy=False)
    right = _stack(b[0], _DTYPES[b[1]], transb, k, n, *b[2:], count).astype(working, copy=False)
    scalars = [_stack(each, working, 0, 1, 1, 1, 0, 1).item() for each in (alpha, beta)]
    assert scalars == [1, 0], "the fake neither scales nor accumulates"
    if compute == _TF32:
        left, right = _as_tf32(left), _as_tf32(right)
    with np.errstate(all="ignore"):
        if out.itemsize == 2 and not _modes.get(handle, 0) & _DISALLOW_REDUCED_PRECISION_REDUCTION:
            # It may split the sums, and round each part to the result's type.
            parts = slice(k // 2), slice(k // 2, k)
            out[...] = sum((left[..., part] @ right[:, part]).astype(out.dtype) for part in parts)
        else:
            out[...] = left @ right


def gemmEx(
    handle, transa, transb, m, n, k, alpha, A, Atype, lda, B, Btype, ldb, beta, C, Ctype, ldc,
    computeType, algo,
):  # fmt: skip
    a, b, c = (A, Atype, lda, 0), (B, Btype, ldb, 0), (C, Ctype, ldc, 0)
    _gemm("gemmEx", handle, transa, transb, m, n, k, alpha, a, b, beta, c, 1, computeType)


def gemmStridedBatchedEx(
    handle, transa, transb, m, n, k, alpha, A, Atype, lda, strideA, B, Btype, ldb, strideB, beta,
    C, Ctype, ldc, strideC, batchCount, computeType, algo,
):  # fmt: skip
    a, b, c = (A, Atype, lda, strideA), (B, Btype, ldb, strideB), (C, Ctype, ldc, strideC)
    name = "gemmStridedBatchedEx"
    _gemm(name, handle, transa, transb, m, n, k, alpha, a, b, beta, c, batchCount, computeType)
