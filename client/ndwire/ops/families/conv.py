"""The convolution layers of neural networks, and their transposes.

Each is the other's gradient for x. The gradient for a weight is a convolution too, in which the
batch and the channels have changed places.
"""

import math
from collections.abc import Sequence
from typing import Any

from ndwire.ops import batching
from ndwire.ops.attributes import Attribute, Attrs
from ndwire.ops.costs import workspace_bytes
from ndwire.ops.dtypes import FLOAT64, working_dtype
from ndwire.ops.families.normalisation import float_result
from ndwire.ops.record import BatchInputs, Cost, Input, Primitive, Step
from ndwire.ops.spec import Shape, Spec, invalid
from ndwire.ops.term import Term
from ndwire.ops.windows import (
    DILATION,
    ONE_FOR_ALL,
    PADDING,
    STRIDE,
    Window,
    for_each_axis,
    images,
    window_over,
)

_GROUPS = Attribute("groups", "int", "The channels are in so many separate groups.", default=1)


def conv_window(x: Spec, weight: Spec, attrs: Attrs) -> Window:
    """Checks and gives the window of a convolution or its transpose."""
    if weight.ndim != x.ndim:
        raise invalid(f"weight needs as many axes as x, but they are {weight} and {x}")
    return window_over(x, weight.shape[2:], attrs["stride"], attrs["dilation"], attrs["padding"])


def _result(x: Spec, weight: Spec, bias: Spec | None, channels: int, sizes: Shape) -> Spec:
    if bias and bias.shape != (channels,):
        raise invalid(f"bias must have the shape [{channels}], not {list(bias.shape)}")
    return Spec(float_result(x=x, weight=weight, bias=bias), (x.shape[0], channels, *sizes))


def _require_channels(x: Spec, weight: Spec, groups: int, channels: int) -> None:
    if groups < 1 or weight.shape[0] % groups:
        raise invalid(f"groups must divide weight's first size {weight.shape[0]}, not be {groups}")
    if x.shape[1] != channels:
        raise invalid(
            f"a weight of shape {list(weight.shape)} with groups={groups} needs {channels} "
            f"channels, but x has {x.shape[1]}"
        )


def _infer_conv(x: Spec, weight: Spec, bias: Spec | None, *, groups: int, **attrs: Any) -> Spec:
    window = conv_window(x, weight, attrs)
    _require_channels(x, weight, groups, weight.shape[1] * groups)
    return _result(x, weight, bias, weight.shape[0], window.positions(x.shape[2:]))


def _infer_transpose(
    x: Spec, weight: Spec, bias: Spec | None, *, groups: int, **attrs: Any
) -> Spec:
    window = conv_window(x, weight, attrs)
    _require_channels(x, weight, groups, weight.shape[0])
    extra = for_each_axis("output_padding", attrs["output_padding"], x.ndim - 2, least=0)
    sizes = tuple(map(sum, zip(window.spanned(x.shape[2:]), extra, strict=True)))
    if min(sizes) < 1:
        raise invalid(f"the padding leaves no result: its sizes would be {list(sizes)}")
    return _result(x, weight, bias, weight.shape[1] * groups, sizes)


def _cost(step: Step, x: Spec, weight: Spec, bias: Spec | None, wide: Spec, narrow: Spec) -> Cost:
    """Prices either op. `narrow` has an element for each position of the window in `wide`."""
    window, dtype = conv_window(x, weight, step.attrs), working_dtype(step.out.dtype)
    positions, groups = narrow.shape[0] * math.prod(narrow.shape[2:]), step.attrs["groups"]
    flops = 2 * positions * weight.size
    # The wide side is padded, and each window is laid out in memory beside its results.
    padded = math.prod(wide.shape[:2]) * math.prod(window.covered(narrow.shape[2:]))
    column = (weight.shape[1] * window.taps + weight.shape[0] // groups) * dtype.itemsize
    copies = x.size + weight.size + step.out.shape[1] + step.out.size * (step.out.dtype != dtype)
    scratch = (padded + copies) * dtype.itemsize + workspace_bytes(2 * positions * groups, column)
    return Cost(
        flops=0 if dtype == FLOAT64 else flops,
        double_flops=flops if dtype == FLOAT64 else 0,
        bytes=x.nbytes + weight.nbytes + step.out.nbytes + positions * groups * column,
        launches=5 + (0 if wide is x else min(window.taps, positions)),
        scratch=scratch,
    )


def _weight_gradient(wide: Term, narrow: Term, window: Window, groups: int) -> Term:
    """Sums each element of `narrow` times its window in `wide`, over the batch and positions."""
    (count, channels, *sizes), rank = wide.shape, len(window.kernel)
    by_channel = wide.reshape((count, groups, channels // groups, *sizes))
    by_channel = by_channel.permute((2, 1, 0, *range(3, 3 + rank)))
    # This much padding after each axis leaves just the weight's size.
    axes = zip(window.covered(narrow.shape[2:]), window.before, sizes, strict=True)
    after = [covered - before - size for covered, before, size in axes]
    gradient = by_channel.reshape((channels // groups, groups * count, *sizes)).op(
        "conv",
        narrow.move(0, 1),
        stride=window.dilation,
        dilation=window.stride,
        padding=(*window.before, *after),
        groups=groups,
    )
    return gradient.move(0, 1)


def _conv_x_vjp(g: Term, out: Term, x: Term, weight: Term, bias: Term, **attrs: Any) -> Term:
    window = conv_window(x, weight, attrs)
    sizes = zip(x.shape[2:], window.spanned(g.shape[2:]), strict=True)
    unread = [size - least for size, least in sizes]
    return g.op("conv_transpose", weight, output_padding=unread, **attrs)


def _conv_weight_vjp(g: Term, out: Term, x: Term, weight: Term, bias: Term, **attrs: Any) -> Term:
    return _weight_gradient(x, g, conv_window(x, weight, attrs), attrs["groups"])


def _transpose_x_vjp(g: Term, out: Term, x: Term, weight: Term, bias: Term, **attrs: Any) -> Term:
    window = conv_window(x, weight, attrs)
    gradient = g.op("conv", weight, groups=attrs["groups"], **window.attrs)
    return gradient.sliced([slice(size) for size in x.shape])


def _transpose_weight_vjp(
    g: Term, out: Term, x: Term, weight: Term, bias: Term, **attrs: Any
) -> Term:
    return _weight_gradient(g, x, conv_window(x, weight, attrs), attrs["groups"])


def _bias_vjp(g: Term, *rest: Term, **attrs: Any) -> Term:
    return g.sum((0, *range(2, g.ndim)))


def merged(x: Term, axis: int = 0) -> Term:
    """Joins an axis and the next into one."""
    return x.reshape((*x.shape[:axis], math.prod(x.shape[axis : axis + 2]), *x.shape[axis + 2 :]))


def _batch(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    """Makes items a longer batch if they share the weights, and else more groups."""
    if not any(batching.are_batched(step, inputs)[1:]):
        return batching.reapply(step, [merged(inputs[0]), *inputs[1:]])
    if not count:
        return [inputs[0].emit("zeros", shape=0, dtype=step.out.dtype)]
    x, weight, bias = batching.all_batched(step, inputs, count)
    operands = [merged(x.move(0, 1), 1), merged(weight), bias and merged(bias)]
    (out,) = batching.reapply(step, operands, groups=step.attrs["groups"] * count)
    return [out.reshape((step.out.shape[0], count, *step.out.shape[1:])).move(0, 1)]


_BIAS = Input("bias", "A term for each channel of the result.", optional=True, vjp=_bias_vjp)
_NOTES = f"{ONE_FOR_ALL} Half precision is summed in float32."

OPS = (
    Primitive(
        "conv",
        "A convolution layer: the sum of each window of x, times each filter.",
        "As in PyTorch and ONNX, the filters are not mirrored. The padding is zeros, and a "
        f"negative one cuts x short. {_NOTES}",
        inputs=(
            images(_conv_x_vjp),
            Input(
                "weight",
                "The filters. Its shape is `[result's channels, channels / groups, ...]`.",
                vjp=_conv_weight_vjp,
            ),
            _BIAS,
        ),
        attributes=(STRIDE, PADDING, DILATION, _GROUPS),
        infer=_infer_conv,
        cost=lambda step, x, weight, bias: _cost(step, x, weight, bias, x, step.out),
        batching=_batch,
        widens=True,
        returns_new_memory=True,
    ),
    Primitive(
        "conv_transpose",
        "The transpose of `conv`: each element of x adds a multiple of a filter to its window.",
        f"The attributes are those of the `conv`, so the padding is cut from the result. {_NOTES}",
        inputs=(
            images(_transpose_x_vjp),
            Input(
                "weight",
                "The filters. Its shape is `[channels, result's channels / groups, ...]`.",
                vjp=_transpose_weight_vjp,
            ),
            _BIAS,
        ),
        attributes=(
            STRIDE,
            PADDING,
            Attribute("output_padding", "ints", "It lengthens each spatial axis at its end."),
            DILATION,
            _GROUPS,
        ),
        infer=_infer_transpose,
        cost=lambda step, x, weight, bias: _cost(step, x, weight, bias, step.out, x),
        batching=_batch,
        widens=True,
        returns_new_memory=True,
    ),
)
