"""Matrix products by direct calls of cuBLAS.

`cupy.matmul` copies a stack of float16 to float32, multiplies one of bfloat16 without cuBLAS, lets
cuBLAS add partial sums in half precision, and copies every transposed stack.
"""

from typing import Any, NamedTuple

import numpy as np

from ndwire.ops.dtypes import BFLOAT16, FLOAT32, Dtype, is_half, working_dtype
from ndwire.ops.spec import Shape
from ndwire_server.backends.cuda.launching import merged_axes
from ndwire_server.kernels.device import DeviceArray

# The values of cudaDataType, cublasComputeType_t, cublasMath_t and cublasGemmAlgo_t.
_DATA_TYPES = {
    "float32": 0,
    "float64": 1,
    "float16": 2,
    "complex64": 4,
    "complex128": 5,
    "bfloat16": 14,
}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32F_FAST_TF32 = 68, 70, 77
_DEFAULT_MATH, _DISALLOW_REDUCED_PRECISION_REDUCTION = 0, 16
_GEMM_DEFAULT = -1

_LARGEST_INT = 2**31 - 1
# The compute capability that brought bfloat16 and TF32.
_AMPERE = 80


class _Layout(NamedTuple):
    """How a matrix lies in memory, in cuBLAS's terms for its transpose."""

    is_transposed: int
    leading: int


def _layout(x: DeviceArray) -> _Layout | None:
    """Describes the matrices of a stack, or returns None if cuBLAS cannot read them in place."""
    sizes, steps = x.shape[-2:], [stride // x.itemsize for stride in x.strides[-2:]]
    for is_transposed, order in enumerate((1, -1)):
        (rows, columns), (down, across) = sizes[::order], steps[::order]
        leading = down if rows > 1 else columns
        if (columns == 1 or across == 1) and columns <= leading <= _LARGEST_INT:
            return _Layout(is_transposed, leading)
    return None


def _batch_steps(x: DeviceArray, batch: Shape) -> list[int]:
    """Finds a stack's strides in elements, along the axes of a batch that it broadcasts to."""
    own = zip(x.shape[:-2], x.strides[:-2], strict=True)
    steps = [stride // x.itemsize * (size > 1) for size, stride in own]
    return [0] * (len(batch) - len(steps)) + steps


def _is_ampere(xp: Any) -> bool:
    return int(xp.cuda.Device(xp.cuda.runtime.getDevice()).compute_capability) >= _AMPERE


def takes_halves(xp: Any, dtype: Dtype) -> bool:
    """Says whether the current GPU multiplies this half-precision dtype."""
    return dtype != BFLOAT16 or _is_ampere(xp)


def gemm(xp: Any, a: DeviceArray, b: DeviceArray, out: DeviceArray, *, tf32: bool = False) -> bool:
    """Sets `out = a @ b` in one call, for stacks of one inexact dtype, and says if it could.

    Half precision is summed in float32, which `out` may also be.
    """
    batch, (rows, columns), inner = out.shape[:-2], out.shape[-2:], a.shape[-1]
    left, right, target = _layout(a), _layout(b), _layout(out)
    axes = merged_axes(batch, *[_batch_steps(x, batch) for x in (a, b, out)])
    if not (left and right and target) or target.is_transposed or len(axes) > 1:
        return False
    count, a_step, b_step, out_step = axes[0]
    sizes = rows, columns, inner, count
    if min(sizes) < 1 or max(sizes) > _LARGEST_INT or min(a_step, b_step, out_step) < 0:
        return False
    compute = _COMPUTE_64F if out.dtype.char in "dD" else _COMPUTE_32F
    # A product with a vector waits on memory, so it would lose digits for nothing.
    if tf32 and a.dtype.char in "fF" and min(rows, columns) > 1 and _is_ampere(xp):
        compute = _COMPUTE_32F_FAST_TF32
    one, zero = (np.array(number, working_dtype(out.dtype)) for number in (1, 0))

    def operand(x: DeviceArray, layout: _Layout, step: int) -> tuple[int, ...]:
        described = x.data.ptr, _DATA_TYPES[x.dtype.name], layout.leading
        return (*described, step) if count > 1 else described

    cublas, handle = xp.cuda.cublas, xp.cuda.get_cublas_handle()
    cublas.setMathMode(handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)
    try:
        # cuBLAS is column-major, so it is asked for the transpose, `b.T @ a.T`.
        (cublas.gemmStridedBatchedEx if count > 1 else cublas.gemmEx)(
            *(handle, right.is_transposed, left.is_transposed, columns, rows, inner),
            *(one.ctypes.data, *operand(b, right, b_step), *operand(a, left, a_step)),
            *(zero.ctypes.data, *operand(out, target, out_step)),
            *([count] if count > 1 else []),
            *(compute, _GEMM_DEFAULT),
        )
    finally:
        cublas.setMathMode(handle, _DEFAULT_MATH)
    return True


def inexact_product(xp: Any, a: DeviceArray, b: DeviceArray, out: DeviceArray, tf32: bool) -> None:
    """Sets `out = a @ b`, with copies of the operands only if cuBLAS cannot walk them."""
    if gemm(xp, a, b, out, tf32=tf32):
        return
    is_grouped = min(a.ndim, b.ndim) > 2 and b.shape[-3] == 1
    if is_grouped and a.flags.c_contiguous and out.flags.c_contiguous:
        # One matrix serves a group, as in attention, so the group's rows make one tall matrix.
        a, out = (x.reshape(*x.shape[:-3], -1, x.shape[-1]) for x in (a, out))
        inexact_product(xp, a, b[..., 0, :, :], out, tf32)
        return
    if not is_half(a.dtype):
        xp.matmul(a, b, out=out)
        return
    # Operands that broadcast along some axes only are repeated, if float32 would be no smaller.
    full = [xp.broadcast_to(x, (*out.shape[:-2], *x.shape[-2:])) for x in (a, b)]
    if sum(x.nbytes for x in full) <= 4 * (a.size + b.size + out.size * is_half(out.dtype)):
        left, right = (xp.ascontiguousarray(x) for x in full)
        if gemm(xp, left, right, out):
            return
        del left, right
    xp.copyto(out, xp.matmul(a.astype(FLOAT32), b.astype(FLOAT32)), casting="unsafe")
