"""Linear quantisation to 8, 16 and 32-bit integers, and products of quantised tensors."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from ndwire.ops.dtypes import DTYPES, FLOAT32, FLOAT64, Dtype, is_inexact, kind
from ndwire.ops.spec import invalid, normalise_axis
from ndwire.ops.term import Term
from ndwire_server.onnx.rules import RULES, Node, rule

_INT32, _UINT8 = DTYPES["int32"], DTYPES["uint8"]


def _spread(parameter: Term, x: Term, axis: int, block_size: int = 0) -> Term:
    """Lays out a scale or a zero point, for the tensor, an axis or blocks, to broadcast to x."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = normalise_axis(axis, x)
    if block_size > 0:
        blocks = x.emit("arange", stop=x.shape[axis]) // block_size
        return parameter.op("take", blocks, axis=axis).expand(x.shape)
    if parameter.shape != (x.shape[axis],):
        raise invalid(f"the scale or zero point {parameter} does not fit axis {axis} of {x}")
    return parameter.along(axis, x.ndim)


def _saturated(x: Term, zero_point: Term | None, dtype: Dtype) -> Term:
    if kind(dtype) not in "iu":
        raise invalid(f"it quantises only to integers, not to {dtype}")
    limits = np.iinfo(dtype)
    x = x.astype(FLOAT64 if dtype.itemsize > 2 else x.widen().dtype).op("round")
    x = x + zero_point.astype(x.dtype) if zero_point else x
    return x.op("clip", limits.min, limits.max).astype(dtype)


@rule("QuantizeLinear")
def _quantize_linear(
    node: Node,
    x: Term,
    scale: Term,
    zero_point: Term | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Dtype = _UINT8,
    precision: Dtype | None = None,
    saturate: int = 1,
) -> Term:
    working = precision or (scale.dtype if is_inexact(scale.dtype) else FLOAT64)
    scaled = x.astype(working) / _spread(scale, x, axis, block_size).astype(working)
    if not zero_point:
        return _saturated(scaled, None, output_dtype)
    return _saturated(scaled, _spread(zero_point, x, axis, block_size), zero_point.dtype)


@rule("DequantizeLinear")
def _dequantize_linear(
    node: Node,
    x: Term,
    scale: Term,
    zero_point: Term | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Dtype | None = None,
) -> Term:
    centred = _centred(x, zero_point and _spread(zero_point, x, axis, block_size), FLOAT32)
    return (centred * _spread(scale, x, axis, block_size)).astype(output_dtype or scale.dtype)


def _centred(x: Term, zero_point: Term | None, dtype: Dtype) -> Term:
    return x.astype(dtype) - zero_point.astype(dtype) if zero_point else x.astype(dtype)


def _exact_dtype(terms: int) -> Dtype:
    """Picks a float that holds a sum of so many products of bytes, since BLAS has no integers."""
    return FLOAT32 if terms * 255**2 <= 2**24 else FLOAT64


def _by_row(parameter: Term) -> Term:
    return parameter.with_axis(1) if parameter.ndim == 1 and parameter.size > 1 else parameter


def _integer_product(a: Term, b: Term, a_zero: Term | None, b_zero: Term | None) -> Term:
    dtype = _exact_dtype(a.shape[-1])
    return _centred(a, a_zero and _by_row(a_zero), dtype) @ _centred(b, b_zero, dtype)


@rule("MatMulInteger")
def _mat_mul_integer(
    node: Node, a: Term, b: Term, a_zero: Term | None = None, b_zero: Term | None = None
) -> Term:
    return _integer_product(a, b, a_zero, b_zero).astype(_INT32)


@rule("QLinearMatMul")
def _q_linear_mat_mul(
    node: Node,
    a: Term,
    a_scale: Term,
    a_zero: Term,
    b: Term,
    b_scale: Term,
    b_zero: Term,
    y_scale: Term,
    y_zero: Term,
) -> Term:
    scale = _by_row(a_scale).widen() * b_scale / y_scale
    return _saturated(_integer_product(a, b, a_zero, b_zero) * scale, y_zero, y_zero.dtype)


@rule("QLinearConv")
def _q_linear_conv(
    node: Node,
    *inputs: Term,
    auto_pad: Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"],
    group: int,
    dilations: Sequence[int] | None = None,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Term:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
    y: Term = RULES["", "ConvInteger"].lower(
        *(node, x, w, x_zero, w_zero),
        auto_pad=auto_pad,
        group=group,
        dilations=dilations,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    y = y + _spread(bias[0], y, 1) if bias else y
    scale = x_scale.reshape(()) * _spread(w_scale, y, 1) / y_scale.reshape(())
    return _saturated(y * scale, y_zero.reshape(()), y_zero.dtype)
