"""The standard's linear algebra extension, and `einsum`."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

from ndwire._arrays.array import RemoteArray
from ndwire.array_api._dispatch import (
    Axes,
    binary,
    call,
    call_for_tuple,
    documented,
    multi_output,
    to_remote,
    unary,
)
from ndwire.ops.dtypes import COMPLEX128, FLOAT64, double_dtype

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]

det = unary("det")
eig = multi_output("eig")
eigh = multi_output("eigh")
eigvals = unary("eigvals")
eigvalsh = unary("eigvalsh")
inv = unary("inv")
matmul = binary("matmul")
matrix_transpose = unary("matrix_transpose")
outer = binary("outer")
slogdet = multi_output("slogdet")
solve = binary("solve")
svdvals = unary("svdvals")


@documented
def cholesky(x: Any, /, *, upper: bool = False) -> RemoteArray:
    return call("cholesky", x, upper=upper)


@documented
def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> RemoteArray:
    return call("cross", x1, x2, axis=axis)


@documented
def diagonal(x: Any, /, *, offset: int = 0) -> RemoteArray:
    return call("diagonal", x, offset=offset)


@documented
def einsum(subscripts: str, /, *operands: Any, optimize: object = True) -> RemoteArray:
    # `optimize` is for code that was written for NumPy. An order is always chosen.
    return call("einsum", *operands, subscripts=subscripts)


@documented
def matrix_norm(
    x: Any, /, *, keepdims: bool = False, ord: float | str | None = "fro"
) -> RemoteArray:
    return call("matrix_norm", x, keepdims=keepdims, ord=ord)


@documented
def matrix_power(x: Any, n: int, /) -> RemoteArray:
    return call("matrix_power", x, n=n)


def matrix_rank(x: Any, /, *, rtol: Any = None) -> RemoteArray:
    """Counts each matrix's singular values above `rtol` times its largest."""
    if rtol is None or isinstance(rtol, Real):
        return call("matrix_rank", x, rtol=rtol)
    x, rtol = to_remote(x, rtol)
    if x.dtype in (FLOAT64, COMPLEX128) and x.ndim > 1:
        # The largest singular value may overflow, or the threshold underflow, so x is scaled.
        size = abs(x).sum((-2, -1), keepdims=True)
        x = x * call(
            "where", size > 2.0**900, 2.0**-64, call("where", size < 2.0**-500, 2.0**500, 1.0)
        )
    largest = svdvals(x.astype(double_dtype(x.dtype)))[..., :1].sum(-1)
    return call("matrix_rank", x, largest * rtol)


@documented
def pinv(x: Any, /, *, rtol: Any = None) -> RemoteArray:
    return call("pinv", x, rtol)


@documented
def qr(x: Any, /, *, mode: str = "reduced") -> Any:
    return call_for_tuple("qr", x, mode=mode)


@documented
def svd(x: Any, /, *, full_matrices: bool = True) -> Any:
    return call_for_tuple("svd", x, full_matrices=full_matrices)


@documented
def tensordot(x1: Any, x2: Any, /, *, axes: int | Sequence[Axes] = 2) -> RemoteArray:
    if isinstance(axes, Sequence) and len(axes) == 2:
        return call("tensordot", x1, x2, axes1=axes[0], axes2=axes[1])
    return call("tensordot", x1, x2, axes=axes)


@documented
def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> RemoteArray:
    return call("trace", x, offset=offset, dtype=dtype)


@documented
def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> RemoteArray:
    return call("vecdot", x1, x2, axis=axis)


@documented
def vector_norm(
    x: Any, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2
) -> RemoteArray:
    return call("vector_norm", x, axis=axis, keepdims=keepdims, ord=ord)
