"""Where a region's values lie in memory, and the formulas that read them."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from ndwire.ops.dtypes import Dtype
from ndwire.ops.families.strided import reach
from ndwire.ops.spec import Shape, Spec, padded


class Buffer:
    """Memory whose address is in a register."""

    __slots__ = ("depth", "first", "holders", "is_writable", "last", "nbytes", "register")

    def __init__(self, register: int, nbytes: int, depth: int, is_writable: bool) -> None:
        self.register, self.nbytes, self.is_writable = register, nbytes, is_writable
        self.depth = depth
        """How many loops and branches it was made inside. Deeper code must not change it."""
        self.holders: dict[Spec, None] = {}
        """The values that lie in it, and are still needed."""
        self.first, self.last = math.inf, -1
        """The first and the last instruction that use it."""


@lru_cache(1024)
def row_major(shape: Shape, itemsize: int) -> Shape:
    """Gives the strides of an array without gaps. An axis of size 1 gets 0, here as everywhere."""
    return tuple(
        itemsize * math.prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape)
    )


@lru_cache(1024)
def squeezed(shape: Shape) -> Shape:
    return tuple([size for size in shape if size != 1])


class Access(NamedTuple):
    """An array inside a buffer. Its offset and its strides count bytes."""

    buffer: Buffer
    register: int
    """Its buffer's, or one that an index has moved at run time."""
    offset: int
    dtype: Dtype
    shape: Shape
    strides: Shape

    @classmethod
    def whole(cls, buffer: Buffer, dtype: Dtype, shape: Shape) -> "Access":
        return cls(buffer, buffer.register, 0, dtype, shape, row_major(shape, dtype.itemsize))

    @property
    def is_dense(self) -> bool:
        return self.strides == row_major(self.shape, self.dtype.itemsize)

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its buffer, in row-major order."""
        fills = math.prod(self.shape) * self.dtype.itemsize == self.buffer.nbytes
        return fills and self.register == self.buffer.register and not self.offset and self.is_dense

    def window(self, shape: Shape, strides: Sequence[int], moved: int = 0) -> "Access":
        steps = tuple([stride * (size > 1) for size, stride in zip(shape, strides, strict=True)])
        return Access(self.buffer, self.register, self.offset + moved, self.dtype, shape, steps)

    def broadcast(self, shape: Shape) -> "Access":
        return self.window(shape, (0,) * (len(shape) - len(self.shape)) + self.strides)

    def reshaped(self, shape: Shape) -> "Access | None":
        """Gives it another shape, or returns None if that may need a copy."""
        if squeezed(shape) == squeezed(self.shape):
            steps = (s for size, s in zip(self.shape, self.strides, strict=True) if size != 1)
            return self.window(shape, [next(steps) if size != 1 else 0 for size in shape])
        return self.window(shape, row_major(shape, self.dtype.itemsize)) if self.is_dense else None

    def looped(self, shape: Shape) -> "Access":
        """Broadcasts it to a shape, and drops the axes of size 1, as a loop sees it."""
        assert all(
            n in (1, size) for n, size in zip(padded(self.shape, len(shape)), shape, strict=True)
        )
        strides = (0,) * (len(shape) - len(self.shape)) + self.strides
        kept = tuple([stride for size, stride in zip(shape, strides, strict=True) if size != 1])
        return Access(self.buffer, self.register, self.offset, self.dtype, squeezed(shape), kept)

    def may_disturb(self, read: "Access") -> bool:
        """Says whether writing one of its elements may change another that a loop has to read."""
        if read.buffer is not self.buffer or read == self or not self.shape:
            return False
        (low, high), (start, end) = reach(self.shape, self.strides), reach(read.shape, read.strides)
        is_before = self.offset + high + self.dtype.itemsize <= read.offset + start
        is_after = read.offset + end + read.dtype.itemsize <= self.offset + low
        return read.register != self.register or not (is_before or is_after)


class Formula:
    """A node of a loop that is still being put together."""

    __slots__ = ("access", "args", "dtype", "op")

    def __init__(
        self, op: str, dtype: Dtype, *args: "Formula", access: Access | None = None
    ) -> None:
        self.op, self.dtype, self.args, self.access = op, dtype, args, access

    def cast(self, dtype: Dtype) -> "Formula":
        return self if dtype == self.dtype else Formula("cast", dtype, self)


def load(access: Access, shape: Shape) -> Formula:
    """Makes the formula that reads an access, in a loop over that shape."""
    return Formula("load", access.dtype, access=access.looped(shape))
