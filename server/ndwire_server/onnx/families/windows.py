"""Convolution and pooling."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from ndwire.ops.dtypes import FLOAT64, INT64
from ndwire.ops.families.pooling import plane_starts, pool_window, window_sums
from ndwire.ops.families.strided import window_indices
from ndwire.ops.spec import Spec, invalid
from ndwire.ops.term import Term
from ndwire.ops.windows import Window, for_each_axis, window_over
from ndwire_server.onnx.rules import Node, rule

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Numbers: TypeAlias = Sequence[int] | None


def _shared(window: Window, totals: Sequence[int], auto_pad: str) -> Window:
    """Shares each axis's padding between its ends. `auto_pad` says which gets an odd element."""
    smaller = tuple(total // 2 for total in totals)
    larger = tuple(total - half for total, half in zip(totals, smaller, strict=True))
    before, after = (smaller, larger) if auto_pad == "SAME_UPPER" else (larger, smaller)
    return window._replace(before=before, after=after)


def _window(
    x: Spec, kernel: Sequence[int], strides: Numbers, dilations: Numbers, pads: Numbers, auto: str
) -> Window:
    window = window_over(x, kernel, strides or None, dilations or None, pads or None)
    if auto == "NOTSET":
        return window
    sizes = x.shape[2:]
    positions = tuple(-(-size // step) for size, step in zip(sizes, window.stride, strict=True))
    totals = [need - size for need, size in zip(window.covered(positions), sizes, strict=True)]
    return _shared(window, [0 if auto == "VALID" else max(total, 0) for total in totals], auto)


def _kernel_of(weight: Term, kernel_shape: Numbers) -> Sequence[int]:
    if kernel_shape and tuple(kernel_shape) != weight.shape[2:]:
        raise invalid(f"kernel_shape is not that of the weight, {weight}")
    return weight.shape[2:]


@rule("Conv")
def _conv(
    node: Node,
    x: Term,
    weight: Term,
    bias: Term | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: Numbers = None,
    strides: Numbers = None,
    dilations: Numbers = None,
    pads: Numbers = None,
) -> Term:
    window = _window(x, _kernel_of(weight, kernel_shape), strides, dilations, pads, auto_pad)
    return x.op("conv", weight, bias, groups=group, **window.attrs)


@rule("ConvInteger")
def _conv_integer(
    node: Node,
    x: Term,
    weight: Term,
    x_zero: Term | None = None,
    weight_zero: Term | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: Numbers = None,
    strides: Numbers = None,
    dilations: Numbers = None,
    pads: Numbers = None,
) -> Term:
    # Sums of products of bytes are exact in float64.
    x, weight = x.astype(FLOAT64), weight.astype(FLOAT64)
    x = x - x_zero.reshape(()) if x_zero else x
    weight = weight - weight_zero.along(0, weight.ndim) if weight_zero else weight
    window = _window(x, _kernel_of(weight, kernel_shape), strides, dilations, pads, auto_pad)
    sums = x.op("conv", weight, groups=group, **window.attrs)
    return sums.astype(INT64).astype(np.dtype(np.int32))


@rule("ConvTranspose")
def _conv_transpose(
    node: Node,
    x: Term,
    weight: Term,
    bias: Term | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: Numbers = None,
    strides: Numbers = None,
    dilations: Numbers = None,
    pads: Numbers = None,
    output_padding: Numbers = None,
    output_shape: Numbers = None,
) -> Term:
    kernel, positions = _kernel_of(weight, kernel_shape), x.shape[2:]
    window = _window(x, kernel, strides, dilations, pads, auto_pad)
    extra = for_each_axis("output_padding", output_padding or None, len(positions), least=0)
    if output_shape or auto_pad.startswith("SAME"):
        same = [count * step for count, step in zip(positions, window.stride, strict=True)]
        sizes = output_shape[-len(positions) :] if output_shape else same
        axes = zip(window.covered(positions), extra, sizes, strict=True)
        totals = [covered + more - size for covered, more, size in axes]
        if output_shape:
            # A result that is longer than the windows cover is lengthened at its end.
            extra = tuple(more - min(total, 0) for more, total in zip(extra, totals, strict=True))
            totals = [max(total, 0) for total in totals]
        window = _shared(window, totals, auto_pad)
    return x.op("conv_transpose", weight, bias, groups=group, output_padding=extra, **window.attrs)


def _pooling(window: Window, auto_pad: str, ceil_mode: int) -> dict[str, Any]:
    """Gives the attributes of our pooling ops. With `auto_pad`, `ceil_mode` changes no size."""
    return window.attrs | {"kernel": window.kernel, "ceil_mode": ceil_mode and auto_pad == "NOTSET"}


@rule("MaxPool")
def _max_pool(
    node: Node,
    x: Term,
    *,
    auto_pad: AutoPad,
    kernel_shape: Sequence[int],
    strides: Numbers = None,
    dilations: Numbers = None,
    pads: Numbers = None,
    ceil_mode: Literal[0, 1] = 0,
    storage_order: Literal[0, 1] = 0,
) -> tuple[Term, ...]:
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    attrs = _pooling(window, auto_pad, ceil_mode)
    if not node.wants(1):
        return (x.op("max_pool", **attrs),)
    indices, sizes = x.op("max_pool_indices", **attrs), x.shape[2:]
    if storage_order:
        column_major = node.emit("arange", stop=math.prod(sizes)).reshape(sizes[::-1])
        indices = column_major.permute(range(len(sizes))[::-1]).op("take", indices)
    return x.op("max_pool", **attrs), indices + plane_starts(x)


def _check_overhang(attributes: Mapping[str, Any], outputs: int) -> str | None:
    # ONNX's test of these counts what a last window overhangs, and ONNX Runtime does not.
    is_dilated = any(step != 1 for step in attributes.get("dilations") or ())
    if is_dilated and attributes.get("ceil_mode") and attributes.get("count_include_pad"):
        return "all of dilations, ceil_mode and count_include_pad"
    return None


@rule("AveragePool", check=_check_overhang)
def _average_pool(
    node: Node,
    x: Term,
    *,
    auto_pad: AutoPad,
    kernel_shape: Sequence[int],
    strides: Numbers = None,
    dilations: Numbers = None,
    pads: Numbers = None,
    ceil_mode: Literal[0, 1] = 0,
    count_include_pad: Literal[0, 1] = 0,
) -> Term:
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    attrs = _pooling(window, auto_pad, ceil_mode)
    return x.op("avg_pool", count_include_pad=count_include_pad, **attrs)


@rule("LpPool")
def _lp_pool(
    node: Node,
    x: Term,
    *,
    auto_pad: AutoPad,
    kernel_shape: Sequence[int],
    p: int,
    strides: Numbers = None,
    dilations: Numbers = None,
    pads: Numbers = None,
    ceil_mode: Literal[0, 1] = 0,
) -> Term:
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    sums = window_sums(abs(x.widen()) ** p, *pool_window(x, _pooling(window, auto_pad, ceil_mode)))
    return (sums ** (1 / p)).astype(x.dtype)


@rule("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: Node, x: Term) -> Term:
    reduction = "max" if node.op_type == "GlobalMaxPool" else "mean"
    return x.op(reduction, axis=range(2, x.ndim), keepdims=True)


@rule("GlobalLpPool")
def _global_lp_pool(node: Node, x: Term, *, p: int) -> Term:
    return x.op("vector_norm", axis=range(2, x.ndim), keepdims=True, ord=p)


@rule("MaxUnpool")
def _max_unpool(
    node: Node,
    x: Term,
    indices: Term,
    output_shape: Term | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Numbers = None,
    pads: Numbers = None,
) -> Term:
    window = _window(x, kernel_shape, strides, None, pads, "NOTSET")
    shape = (
        node.ints(output_shape) if output_shape else [*x.shape[:2], *window.spanned(x.shape[2:])]
    )
    zeros = node.emit("zeros", shape=shape, dtype=x.dtype)
    return zeros.flatten().op("index_put", indices.flatten(), x.flatten()).reshape(shape)


@rule("Col2Im")
def _col2im(
    node: Node,
    x: Term,
    image_shape: Term,
    block_shape: Term,
    *,
    strides: Numbers = None,
    dilations: Numbers = None,
    pads: Numbers = None,
) -> Term:
    sizes = tuple(node.ints(image_shape))
    image = Spec(x.dtype, (1, 1, *sizes))
    window = _window(image, node.ints(block_shape), strides, dilations, pads, "NOTSET")
    padded = tuple(map(sum, zip(window.before, sizes, window.after, strict=True)))
    units = [math.prod(padded[axis + 1 :]) for axis in range(len(sizes))]
    steps = zip(units * 2, (*window.dilation, *window.stride), strict=True)
    shape = (*window.kernel, *window.positions(sizes))
    indices = window_indices(x, None, shape, tuple(unit * step for unit, step in steps))
    planes = x.shape[0], x.shape[1] // window.taps
    zeros = node.emit("zeros", shape=(*planes, math.prod(padded)), dtype=x.dtype)
    sums = zeros.op("index_add", indices, x.reshape((*planes, *shape)), axis=2)
    inside = [slice(start, start + size) for start, size in zip(window.before, sizes, strict=True)]
    return sums.reshape((*planes, *padded)).sliced([slice(None), slice(None), *inside])
