"""Pooling: the greatest or the mean of each window."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from ndwire.ops import batching
from ndwire.ops.attributes import Attribute, Attrs
from ndwire.ops.costs import workspace_bytes
from ndwire.ops.dtypes import INT64, Dtype, working_dtype
from ndwire.ops.families.conv import merged
from ndwire.ops.families.elementwise import REAL
from ndwire.ops.families.normalisation import float_result
from ndwire.ops.record import BatchInputs, Composite, Cost, Primitive, Step
from ndwire.ops.spec import Shape, Spec, invalid, require_kind
from ndwire.ops.term import Term
from ndwire.ops.windows import DILATION, ONE_FOR_ALL, PADDING, Window, images, window_over

_WINDOW = (
    Attribute("kernel", "ints", "The window's size.", required=True),
    Attribute("stride", "ints", "The step between windows: `kernel` if unset."),
    PADDING,
    DILATION,
    Attribute(
        "ceil_mode",
        "bool",
        "Add a last window that overhangs the end, unless it would start in the padding.",
        default=False,
    ),
)


def pool_window(x: Spec, attrs: Attrs) -> tuple[Window, Shape]:
    """Checks a pooling's attributes, and gives its window and the counts of its positions."""
    stride = attrs["kernel"] if attrs["stride"] is None else attrs["stride"]
    window = window_over(x, attrs["kernel"], stride, attrs["dilation"], attrs["padding"])
    if min(padding := window.attrs["padding"]) < 0:
        raise invalid(f"padding must be 0 or more, not {list(padding)}")
    return window, window.positions(x.shape[2:], attrs["ceil_mode"])


def plane_bytes(x: Spec, out: Spec) -> int:
    """Bounds the temporaries for the maxima of one channel, and for their indices."""
    return 24 * math.prod(map(max, x.shape[2:], out.shape[2:]))


def _infer(dtype: Dtype | None, x: Spec, **attrs: Any) -> Spec:
    require_kind("x", x.dtype, REAL)
    return Spec(x.dtype if dtype is None else dtype, (*x.shape[:2], *pool_window(x, attrs)[1]))


def _cost(step: Step, x: Spec) -> Cost:
    taps = pool_window(x, step.attrs)[0].taps
    return Cost(
        flops=8 * taps * step.out.size,
        bytes=2 * x.nbytes + taps * step.out.nbytes,
        launches=2 * taps,
        scratch=workspace_bytes(math.prod(x.shape[:2]) + 1, plane_bytes(x, step.out)),
    )


def plane_starts(x: Term) -> Term:
    """Builds the flat index in x at which each channel of each item starts."""
    planes = x.emit("arange", stop=math.prod(x.shape[:2])) * math.prod(x.shape[2:])
    return planes.reshape((*x.shape[:2], *[1] * (x.ndim - 2)))


def _max_pool_vjp(g: Term, out: Term, x: Term, **attrs: Any) -> Term:
    indices = x.op("max_pool_indices", **attrs)
    zeros = g.emit("zeros", shape=x.size, dtype=g.dtype)
    shares = (indices < 0).choose(0, g)
    return zeros.op("index_add", indices + plane_starts(x), shares).reshape(x.shape)


def _batch(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    return batching.reapply(step, [merged(inputs[0])])


def window_sums(x: Term, window: Window, positions: Shape) -> Term:
    """Sums each window of a float x, with zeros beyond its ends."""
    sizes = x.shape[2:]
    axes = zip(window.covered(positions), window.before, sizes, strict=True)
    window = window._replace(after=tuple(covered - before - size for covered, before, size in axes))
    ones = x.emit("ones", shape=(x.shape[1], 1, *window.kernel), dtype=x.dtype)
    if not x.shape[1]:
        return x.reshape((*x.shape[:2], *positions))
    return x.op("conv", ones, groups=x.shape[1], **window.attrs)


def _avg_pool(x: Term, *, count_include_pad: bool, **attrs: Any) -> Term:
    dtype, (window, positions) = float_result(x=x), pool_window(x, attrs)
    x = x.astype(working_dtype(dtype))
    sums, counted = window_sums(x, window, positions), x.shape[2:]
    if count_include_pad:
        counted = tuple(map(sum, zip(window.before, counted, window.after, strict=True)))
        window = window._replace(before=(0,) * len(counted))
    is_inside = all(map(int.__le__, window.covered(positions), counted))
    if is_inside and not any(window.before):
        return (sums / window.taps).astype(dtype)
    ones = x.emit("ones", shape=(1, 1, *counted), dtype=x.dtype)
    return (sums / window_sums(ones, window, positions)).astype(dtype)


_maxima = partial(
    Primitive, attributes=_WINDOW, cost=_cost, batching=_batch, returns_new_memory=True
)

OPS = (
    _maxima(
        "max_pool",
        "The greatest element of each window.",
        "NaN is the greatest, and the padding is the least value of the dtype. The gradient goes "
        f"to the first of equal elements. {ONE_FOR_ALL}",
        inputs=(images(_max_pool_vjp),),
        infer=partial(_infer, None),
        widens=True,
    ),
    _maxima(
        "max_pool_indices",
        "Where `max_pool` finds each result, as a flat index into its channel.",
        "It is the first of equal elements, and -1 for a window that is all padding.",
        inputs=(images(),),
        infer=partial(_infer, INT64),
    ),
    Composite(
        "avg_pool",
        "The mean of each window.",
        f"{ONE_FOR_ALL} Half precision is summed in float32.",
        inputs=(images(flows=True),),
        attributes=(
            *_WINDOW,
            Attribute("count_include_pad", "bool", "The padding counts as zeros.", default=True),
        ),
        expand=_avg_pool,
    ),
)
