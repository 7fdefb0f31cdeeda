"""What is known of a tensor before it exists, and the shape rules that ops share."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import TypeAlias

from ndwire.errors import Error, error, quote
from ndwire.ops.dtypes import Dtype, promote

Shape: TypeAlias = tuple[int, ...]

MAX_RANK = 32
# NumPy needs the product of the non-zero sizes and the item size to fit in 63 bits.
_MAX_EXTENT = 2**58


class Spec:
    """A tensor's dtype and shape. `weak` marks a Python scalar.

    Specs compare by identity: in a graph, each one stands for one value.
    """

    __slots__ = ("dtype", "shape", "size", "weak")

    def __init__(self, dtype: Dtype, shape: Sequence[int], weak: bool = False) -> None:
        if len(shape) > MAX_RANK:
            raise error("BAD_TENSOR", f"a tensor has at most {MAX_RANK} axes, not {len(shape)}")
        self.dtype = dtype
        self.shape: Shape = tuple(shape)
        self.size = math.prod(self.shape)
        self.weak = weak
        if self.shape and min(self.shape) < 0:
            raise error("BAD_TENSOR", f"the shape {list(shape)} has a negative size")
        if self.size > _MAX_EXTENT:
            raise error("MEMORY_LIMIT", f"a tensor of shape {list(shape)} fits in no memory")
        if not self.size and math.prod(filter(None, self.shape)) > _MAX_EXTENT:
            raise error("BAD_TENSOR", f"the sizes {list(shape)} are too large, even when empty")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def invalid(message: str) -> Error:
    """A breach of an op's contract. The graph adds the op's name."""
    return error("BAD_ARGUMENT", message)


def result_dtype(*specs: Spec) -> Dtype:
    return promote(*[(spec.dtype, spec.weak) for spec in specs])


def broadcast(first: Shape, second: Shape, what: str) -> Shape:
    """The shape that both stretch to. `what` names them in the error."""
    if first == second or not second:
        return first
    sizes = []
    for a, b in zip_longest(reversed(first), reversed(second), fillvalue=1):
        if a != b and 1 not in (a, b):
            raise invalid(f"{what} do not broadcast: {list(first)} and {list(second)}")
        sizes.append(b if a == 1 else a)
    return tuple(reversed(sizes))


def padded(shape: Shape, ndim: int) -> Shape:
    """The shape with the leading 1s that broadcasting would add."""
    return (1,) * (ndim - len(shape)) + shape


def stretched_axes(shape: Shape, target: Shape) -> tuple[int, ...]:
    """The axes of `target` along which `shape` is broadcast."""
    sizes = padded(shape, len(target))
    return tuple(axis for axis, size in enumerate(target) if sizes[axis] != size)


def normalise_axes(axes: Sequence[int], x: Spec, name: str) -> tuple[int, ...]:
    """Distinct axes of x, counted from the front."""
    for axis in axes:
        if not -x.ndim <= axis < x.ndim:
            raise invalid(f"{name} {axis} is out of range for the shape {list(x.shape)}")
    result = tuple(axis % x.ndim for axis in axes)
    if len(set(result)) < len(result):
        raise invalid(f"{name} {quote(list(axes))} repeats an axis")
    return result
