"""RoiAlign and DeformConv, which read an image between its pixels."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from typing import Literal, NamedTuple

from ndwire.ops.dtypes import INT64
from ndwire.ops.families.indexing import gather
from ndwire.ops.spec import invalid
from ndwire.ops.term import Term
from ndwire_server.onnx.rules import Node, rule


class _Tap(NamedTuple):
    """One of the pixels that a sample is made of, along one axis."""

    position: Term
    weight: Term


def _linear_taps(at: Term) -> list[_Tap]:
    below = at.op("floor")
    return [_Tap(below, below + 1 - at), _Tap(below + 1, at - below)]


def _weighted(x: Term, images: Term, taps: Sequence[Sequence[_Tap]]) -> Iterator[Term]:
    """Yields each pixel of the samples, times its weight. A pixel outside the image is 0.

    x has its channels last. `images` indexes its first axis, and each list of taps one of the next.
    """
    for corner in product(*taps):
        indices, checks = [], []
        for tap, size in zip(corner, x.shape[1:-1], strict=True):
            checks.append(is_inside := (tap.position >= 0) & (tap.position < size))
            indices.append(is_inside.choose(tap.position, 0).astype(INT64))
        flat, positions = gather(x, [images, *indices], 0)
        weight = reduce(Term.__mul__, [tap.weight for tap in corner])
        pixels = flat.op("take", positions, axis=0) * weight.with_axis(-1)
        yield reduce(Term.__and__, checks).with_axis(-1).choose(pixels, 0)


@rule("RoiAlign")
def _roi_align(
    node: Node,
    x: Term,
    rois: Term,
    batch_indices: Term,
    *,
    mode: Literal["avg", "max"],
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: Literal[
        "half_pixel", "output_half_pixel"
    ] = "output_half_pixel",
) -> Term:
    is_centred = coordinate_transformation_mode == "half_pixel"
    if x.ndim != 4 or rois.shape != (batch_indices.size, 4):
        raise invalid(f"{x}, the boxes {rois} and their images {batch_indices} do not fit")
    # The samples' axes are the box, the bin's row and column, and the row and column within it.
    corners = rois.widen() * spatial_scale - 0.5 * is_centred
    x1, y1, x2, y2 = (corners.cut(1, i, i + 1).along(0, 5) for i in range(4))
    taps, counts, used = [], [], []
    for axis, (start, end, bins) in enumerate([(y1, y2, output_height), (x1, x2, output_width)]):
        step = (end - start if is_centred else (end - start).op("maximum", 1)) / bins
        if sampling_ratio > 0 or not rois.size:
            count = node.constant(max(sampling_ratio, 1), step.dtype)
        else:
            count = step.op("ceil")
        most = max(int(node.number(count.op("max"))), 1)
        sample = node.emit("arange", stop=most, dtype=step.dtype).along(3 + axis, 5)
        first = node.emit("arange", stop=bins, dtype=step.dtype).along(1 + axis, 5)
        counts.append(count.op("maximum", 1))
        at, size = start + (first + (sample + 0.5) / counts[-1]) * step, x.shape[2 + axis]
        used.append(sample < count)
        is_near = used[-1] & (at >= -1) & (at <= size)
        taps.append([_Tap(p, w * is_near) for p, w in _linear_taps(at.op("clip", 0, size - 1))])
    parts = _weighted(x.move(1, -1), batch_indices.along(0, 5), taps)
    if mode == "avg":
        samples = reduce(Term.__add__, parts) / (counts[0] * counts[1]).with_axis(-1)
        return samples.sum((3, 4)).move(-1, 1).astype(x.dtype)
    samples = reduce(lambda a, b: a.op("maximum", b), parts)
    # Samples beyond a box's own count repeat its first.
    samples = (used[0] & used[1]).with_axis(-1).choose(samples, samples.cut(3, 0, 1).cut(4, 0, 1))
    return samples.op("max", axis=(3, 4)).move(-1, 1).astype(x.dtype)


def _window_positions(
    node: Node,
    image: Sequence[int],
    window: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    strides: Sequence[int],
) -> list[Term]:
    """Gives each coordinate of a sliding window, by element and then by the window's place."""
    rank, positions = len(image), []
    if rank > 3:
        raise invalid(f"it takes 1 to 3 spatial axes, not {rank}")
    pads = pads or [0] * 2 * rank
    for axis, (size, length, dilation, before, after, stride) in enumerate(
        zip(
            *(image, window, dilations or [1] * rank),
            *(pads[:rank], pads[rank:], strides or [1] * rank),
            strict=True,
        )
    ):
        if min(length, dilation, stride) < 1 or min(before, after) < 0:
            raise invalid("sizes, dilations and strides must be positive, and pads 0 or more")
        span = dilation * (length - 1) + 1
        within = node.emit("arange", stop=span, step=dilation)
        place = node.emit("arange", start=-before, stop=size + after - span + 1, step=stride)
        positions.append(within.along(axis, 2 * rank) + place.along(rank + axis, 2 * rank))
    return positions


@rule("DeformConv")
def _deform_conv(
    node: Node,
    x: Term,
    w: Term,
    offset: Term,
    b: Term | None = None,
    mask: Term | None = None,
    *,
    group: int,
    offset_group: int,
    dilations: Sequence[int] = (),
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Term:
    (count, channels, *image), window, places = x.shape, w.shape[2:], offset.shape[2:]
    rank, images, area = len(image), count * offset_group, math.prod(places)
    shifts = offset.widen().reshape((images, *window, rank, *places))
    taps = [
        _linear_taps(shifts.op("take", axis, axis=1 + rank) + at.astype(shifts.dtype))
        for axis, at in enumerate(_window_positions(node, image, window, dilations, pads, strides))
    ]
    pixels = x.reshape((images, channels // offset_group, *image)).move(1, -1)
    index = node.emit("arange", stop=images).along(0, 1 + 2 * rank)
    columns = reduce(Term.__add__, _weighted(pixels, index, taps))
    if mask:
        columns = columns * mask.reshape((*columns.shape[:-1], 1))
    depth = math.prod(w.shape[1:])
    columns = columns.move(-1, 1).reshape((count, group, depth, area))
    y = (w.reshape((group, w.shape[0] // group, depth)) @ columns).reshape(
        (count, w.shape[0], *places)
    )
    return (y + b.along(1, y.ndim) if b else y).astype(x.dtype)
