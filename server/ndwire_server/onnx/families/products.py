"""Matrix products, Einsum and determinants."""

from ndwire.ops.dtypes import is_inexact
from ndwire.ops.spec import invalid, require_fits
from ndwire.ops.term import Term
from ndwire_server.onnx.rules import Node, rule


@rule("MatMul")
def _mat_mul(node: Node, a: Term, b: Term) -> Term:
    return a @ b


@rule("Gemm")
def _gemm(
    node: Node,
    a: Term,
    b: Term,
    c: Term | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Term:
    if b.ndim != 2:
        raise invalid(f"B must be a matrix, not {b}")
    transposes = {"transpose_x": bool(transA) and a.ndim > 1, "transpose_y": bool(transB)}
    if is_inexact(a.dtype):
        y = a.op("matmul", b, alpha=alpha, **transposes)
    else:
        y = a.op("matmul", b, **transposes)
        y = y if alpha == 1 else y * alpha
    if c and beta:
        require_fits("C", c, y.shape)
        y = y + (c if beta == 1 else c * beta)
    return y.astype(a.dtype)


@rule("Einsum")
def _einsum(node: Node, *operands: Term, equation: str) -> Term:
    result = node.emit("einsum", *operands, subscripts=equation.replace(" ", ""))
    return result.astype(operands[0].dtype)


@rule("Det")
def _det(node: Node, x: Term) -> Term:
    return x.widen().op("det").astype(x.dtype)
