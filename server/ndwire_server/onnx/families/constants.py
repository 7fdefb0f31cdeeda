"""Ops that make tensors, or convert their dtype."""

from collections.abc import Sequence

import numpy as np

from ndwire.ops.dtypes import BOOL, FLOAT32, FLOAT64, INT64, Dtype, is_half, is_inexact
from ndwire.ops.spec import invalid, require_matrices
from ndwire.ops.term import Term
from ndwire_server.onnx.rules import Node, rule


@rule("Constant")
def _constant(
    node: Node,
    *,
    value: Term | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Term:
    for given, dtype in (
        *((value_float, FLOAT32), (value_floats, FLOAT32)),
        *((value_int, INT64), (value_ints, INT64)),
    ):
        if given is not None:
            return node.constant(given, dtype)
    if not value:
        raise invalid("it has no value")
    return value


@rule("ConstantOfShape")
def _constant_of_shape(node: Node, shape: Term, *, value: Term | None = None) -> Term:
    return (value or node.constant(0, FLOAT32)).reshape(()).expand(node.ints(shape))


@rule("EyeLike")
def _eye_like(node: Node, x: Term, *, k: int, dtype: Dtype | None = None) -> Term:
    rows, columns = x.shape
    return node.emit("eye", n_rows=rows, n_cols=columns, k=k, dtype=dtype or x.dtype)


@rule("Range")
def _range(
    node: Node, start: Term, limit: Term, delta: Term, *, stash_type: Dtype = FLOAT32
) -> Term:
    first, last, step = map(node.number, (start, limit, delta))
    if not step:
        raise invalid("delta is 0")
    if not is_inexact(start.dtype):
        return node.emit("arange", start=first, stop=last, step=step, dtype=start.dtype)
    working = stash_type if is_half(start.dtype) else start.dtype
    count = max(int(np.ceil((last - first) / step)), 0)
    index = node.emit("arange", stop=count, dtype=FLOAT64).astype(working)
    return (index * float(step) + float(first)).astype(start.dtype)


@rule("Trilu")
def _trilu(node: Node, x: Term, k: Term | None = None, *, upper: int) -> Term:
    require_matrices("the input", x)
    rows, columns = (node.emit("arange", stop=size) for size in x.shape[-2:])
    offsets = columns - rows.with_axis(1)
    limit = k.reshape(()) if k else 0
    return (offsets >= limit if upper else offsets <= limit).choose(x, node.constant(0, x.dtype))


# Saturation and rounding modes bear only on the 8-bit floats, which we do not have.
@rule("Cast")
def _cast(node: Node, x: Term, *, to: Dtype, saturate: int = 1, round_mode: str = "") -> Term:
    return x.astype(to)


@rule("CastLike")
def _cast_like(node: Node, x: Term, like: Term, *, saturate: int = 1, round_mode: str = "") -> Term:
    return x.astype(like.dtype)


@rule("BitCast")
def _bit_cast(node: Node, x: Term, *, to: Dtype) -> Term:
    if to.itemsize != x.dtype.itemsize:
        raise invalid(f"{x.dtype} and {to} differ in size")
    if BOOL in (to, x.dtype):
        return x.astype(to)
    return x.op("bitcast", dtype=to).reshape(x.shape)
