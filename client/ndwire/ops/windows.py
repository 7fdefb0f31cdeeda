"""The window that a convolution or a pooling slides over the spatial axes of its input."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ndwire.errors import quote
from ndwire.ops.attributes import Attribute
from ndwire.ops.record import Input, VjpRule
from ndwire.ops.spec import Shape, Spec, invalid

STRIDE = Attribute("stride", "ints", "The step between windows: 1 if unset.")
DILATION = Attribute("dilation", "ints", "The step between a window's elements: 1 if unset.")
PADDING = Attribute(
    "padding",
    "ints",
    "The padding at both ends of each spatial axis, or that before each and then that after each.",
)
ONE_FOR_ALL = "An attribute with a number for each spatial axis may instead have one for all."


class Window(NamedTuple):
    """A window's geometry, with an entry for each spatial axis in each field."""

    kernel: Shape
    stride: Shape
    dilation: Shape
    before: Shape
    after: Shape

    @property
    def taps(self) -> int:
        """Counts the elements that it covers."""
        return math.prod(self.kernel)

    @property
    def reach(self) -> Shape:
        """Gives its length along each axis, gaps included."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    def covered(self, positions: Shape) -> Shape:
        """Gives the sizes that it covers in so many positions."""
        axes = zip(positions, self.stride, self.reach, strict=True)
        return tuple((count - 1) * stride + reach for count, stride, reach in axes)

    def spanned(self, positions: Shape) -> Shape:
        """Gives the least sizes of an input in which it has so many positions."""
        axes = zip(self.covered(positions), self.before, self.after, strict=True)
        return tuple(size - before - after for size, before, after in axes)

    def positions(self, sizes: Shape, ceil_mode: bool = False) -> Shape:
        """Counts its positions along each axis of an input, and requires one.

        With `ceil_mode` the last may overhang the padding, but may not start in it.
        """
        counts = []
        axes = zip(sizes, self.stride, self.reach, self.before, self.after, strict=True)
        for size, stride, reach, before, after in axes:
            count = (before + size + after - reach + ceil_mode * (stride - 1)) // stride + 1
            counts.append(count - (ceil_mode and (count - 1) * stride >= before + size))
        if min(counts) < 1:
            raise invalid(
                f"a window that spans {list(self.reach)} does not fit in the sizes {list(sizes)} "
                f"with the padding {[*self.before, *self.after]}"
            )
        return tuple(counts)

    @property
    def attrs(self) -> dict[str, Any]:
        """Gives the attributes that describe it, but for its kernel."""
        padding = (*self.before, *self.after)
        return {"stride": self.stride, "dilation": self.dilation, "padding": padding}


def images(vjp: VjpRule | None = None, flows: bool = False) -> Input:
    """Describes the input x of an op that slides a window."""
    doc = "Its shape is `[batch, channels, ...]`, with 1 to 3 spatial axes."
    return Input("x", doc, vjp=vjp, flows=flows)


def spatial_sizes(x: Spec) -> Shape:
    """Gives the sizes after x's batch and channels, and requires 1 to 3 that are not 0."""
    if not 3 <= x.ndim <= 5 or 0 in x.shape[2:]:
        raise invalid(
            "x needs a batch axis, a channel axis and 1 to 3 spatial axes that are not empty, "
            f"but its shape is {list(x.shape)}"
        )
    return x.shape[2:]


def for_each_axis(name: str, given: Sequence[int] | None, rank: int, least: int = 1) -> Shape:
    """Checks an attribute that has one number, or one for each axis. If unset, they are `least`."""
    numbers = (least,) if given is None else tuple(given)
    if len(numbers) not in (1, rank) or min(numbers) < least:
        raise invalid(
            f"{name} must be one number or {rank}, each {least} or more, not {quote(list(numbers))}"
        )
    return numbers * (rank // len(numbers))


def window_over(
    x: Spec,
    kernel: Sequence[int],
    stride: Sequence[int] | None,
    dilation: Sequence[int] | None,
    padding: Sequence[int] | None,
) -> Window:
    """Checks the attributes of a window over x."""
    given = [None if each is None else tuple(each) for each in (kernel, stride, dilation, padding)]
    return _window(len(spatial_sizes(x)), *given)


# A kernel asks at each run.
@lru_cache(256)
def _window(
    rank: int, kernel: Shape, stride: Shape | None, dilation: Shape | None, padding: Shape | None
) -> Window:
    pads = (0,) if padding is None else padding
    if len(pads) not in (1, rank, 2 * rank):
        raise invalid(f"padding needs 1, {rank} or {2 * rank} numbers, not {quote(list(pads))}")
    pads *= 2 * rank // len(pads)
    steps = {"the kernel's size": kernel, "stride": stride, "dilation": dilation}
    kernel, stride, dilation = (for_each_axis(name, each, rank) for name, each in steps.items())
    return Window(kernel, stride, dilation, pads[:rank], pads[rank:])
