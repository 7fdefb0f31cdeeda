"""The loop form: what a nest of loops computes, without its sizes, strides or addresses.

A compiled loop is called with an array of int64 arguments. They are the size of each axis, and then
for each operand a register that holds an address, an offset from that, and a stride for each axis.
Offsets and strides count bytes.
"""

from enum import Enum, auto
from typing import NamedTuple

from ndwire.ops.dtypes import Dtype


class Stride(Enum):
    """How an operand moves along the innermost axis."""

    ZERO = auto()
    UNIT = auto()
    ANY = auto()


class Operand(NamedTuple):
    """Memory that a loop reads or writes."""

    dtype: Dtype
    stride: Stride


class Node(NamedTuple):
    """A value that a loop computes for each element."""

    op: str
    """The name of a ufunc, or "load", "cast" or "where". A "product" may fuse with a "sum"."""
    dtype: Dtype
    args: tuple[int, ...]
    """The numbers of earlier nodes. For a load, the number of its operand."""


class Store(NamedTuple):
    """The writing of a node to an operand. It comes after all of that element's loads."""

    operand: int
    node: int
    combine: str
    """For a reduction, the ufunc that joins the node to what the operand holds. Otherwise ""."""


class Loop(NamedTuple):
    """A nest of loops. Its elements are independent, apart from those that a reduction joins."""

    ndim: int
    operands: tuple[Operand, ...]
    nodes: tuple[Node, ...]
    stores: tuple[Store, ...]
    prefetched: tuple[int, ...]
    """The operands that are too large for the caches, and are read in order."""

    def place(self, operand: int) -> int:
        """Gives the index of an operand's register among the arguments."""
        return self.ndim + operand * (2 + self.ndim)
