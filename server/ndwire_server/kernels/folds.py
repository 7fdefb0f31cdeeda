"""Walks a reduction's input in blocks, so that its arithmetic is written without them."""

import math
from collections.abc import Callable, Iterator
from functools import partial, reduce
from itertools import takewhile
from typing import Any, NamedTuple, Protocol, TypeAlias

from ndwire.ops.dtypes import FLOAT32, FLOAT64, is_half
from ndwire.ops.families.reduction import reduced_axes, reduced_shape
from ndwire.ops.record import Step
from ndwire.ops.spec import Shape, Spec
from ndwire_server.kernels.device import Device, DeviceArray
from ndwire_server.kernels.direct import DirectCall
from ndwire_server.kernels.tiles import Tile, blocks, slabs, widened

_SMALL = 1 << 14


class Fold(Protocol):
    """One pass over the elements that make some of a reduction's results."""

    def __call__(
        self, each: Callable[[DeviceArray], Any], combine: Callable[[Any, Any], Any], /
    ) -> Any:
        """Combines what `each` gives for every block. It must keep the axes that it reduces."""


class Reduction(NamedTuple):
    """A reduction's arithmetic. It holds nothing of a run, so it may be kept."""

    compute: Callable[[Fold], DeviceArray]
    """Gives the results in any dtype, from as many passes as it needs."""
    copies: bool = True
    """Whether it makes temporaries the size of a block, which must then be small."""


Reducer: TypeAlias = Callable[[Device, Step, Shape], Reduction]
"""Chooses the arithmetic for a step and the axes that it reduces."""


def single_block(x: DeviceArray) -> Fold:
    """Makes the fold that takes all of x as one block."""
    return lambda each, combine: each(x)


def in_small_blocks(device: Device, axes: Shape) -> Callable[[Fold], Fold]:
    """Makes a function that turns a fold into one whose blocks are small enough to copy.

    It holds nothing of the run, so it may be kept.
    """
    limit = _copy_limit(device)

    def pieces(each: Callable[..., Any], combine: Callable[..., Any], x: DeviceArray) -> Any:
        return reduce(combine, (each(x[part]) for part in _parts(x.shape, axes, limit)))

    return lambda fold: lambda each, combine: fold(partial(pieces, each, combine), combine)


def _copy_limit(device: Device) -> int:
    return device.block_bytes // 32


def _parts(shape: Shape, axes: Shape, limit: int) -> Iterator[Tile]:
    """Cuts a shape along its reduced axes only, into tiles of about `limit` elements."""
    reduced = tuple([size if axis in axes else 1 for axis, size in enumerate(shape)])
    kept = math.prod(size for axis, size in enumerate(shape) if axis not in axes)
    return blocks(reduced, max(limit // kept, 1))


def run_reduction(reducer: Reducer, device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    """Runs a reducer's arithmetic over x in blocks, with the results shared among the cores."""
    (spec,) = filter(None, step.inputs)
    axes = reduced_axes(spec, step.attrs["axis"])
    out = device.empty(reduced_shape(spec, axes), step.out.dtype)
    compute, copies = reducer(device, step, axes)
    limit = _copy_limit(device) if copies or is_half(x.dtype) else 2 * device.block_bytes

    def of_input(tile: Tile) -> Tile:
        return tuple(slice(None) if axis in axes else span for axis, span in enumerate(tile))

    def fold(terms: DeviceArray, each: Callable[..., Any], combine: Callable[..., Any]) -> Any:
        def partial_result(part: Tile) -> Any:
            device.checkpoint()
            return each(widened(device, terms[part]))

        # A view may be far larger than memory, so it goes in blocks that a cancel can stop.
        return reduce(combine, map(partial_result, _parts(terms.shape, axes, limit)))

    def work(slab: Tile) -> None:
        source, target = x[of_input(slab)], out[slab]
        # Few enough results at once that a block holds whole rows, which lie together in memory.
        row = math.prod(x.shape[a] for a in takewhile(axes.__contains__, range(x.ndim)[::-1]))
        for tile in blocks(target.shape, max(min(limit // row, device.block_bytes // 128), 1)):
            terms = source[of_input(tile)]
            # Widening is slow, so terms that fit in one block are widened once for all passes.
            terms = widened(device, terms) if terms.size <= limit else terms
            device.assign(target[tile], compute(partial(fold, terms)))

    if x.size >= _SMALL:
        device.each(work, slabs(device, out.shape, x.nbytes))
    elif out.size:
        device.assign(out, compute(single_block(widened(device, x))))
    return out.reshape(step.out.shape)


def is_plain_reduction(step: Step, x: Spec) -> bool:
    """Says whether a step reduces some elements of float32 or float64, to the same dtype."""
    has_terms = bool(x.size and reduced_axes(x, step.attrs["axis"]))
    return has_terms and x.dtype == step.out.dtype and x.dtype in (FLOAT32, FLOAT64)


def direct_reduction(reducer: Reducer, device: Device, step: Step, x: Spec) -> DirectCall | None:
    """Makes a direct call that gives a reducer's arithmetic the whole input as one block."""
    if not is_plain_reduction(step, x):
        return None
    xp, dtype, shape = device.xp, step.out.dtype, step.out.shape
    compute = reducer(device, step, reduced_axes(x, step.attrs["axis"])).compute
    return DirectCall(lambda array: xp.asarray(compute(single_block(array)), dtype).reshape(shape))
