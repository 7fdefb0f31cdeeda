"""What is known of a tensor before it exists, and the shape rules that ops share."""

import math
from collections.abc import Iterable, Sequence
from functools import partial, reduce
from itertools import zip_longest
from typing import TypeAlias

from ndwire.errors import Error, InvalidArgument, error, quote
from ndwire.ops.dtypes import Dtype, kind, promote

Shape: TypeAlias = tuple[int, ...]
Form: TypeAlias = tuple[Dtype, Shape, bool]
"""A dtype, a shape, and whether it is weak."""

MAX_RANK = 32
# NumPy needs the product of the non-zero sizes and the item size to fit in 63 bits.
_MAX_EXTENT = 2**58
_KINDS = {"b": "bool", "i": "integer", "f": "real float", "c": "complex"}


class Spec:
    """A tensor's dtype and shape. `weak` marks a Python scalar.

    Specs compare by identity: in a graph, each one stands for one value.
    """

    __slots__ = ("dtype", "form", "shape", "size", "weak")

    def __init__(self, dtype: Dtype, shape: Sequence[int], weak: bool = False) -> None:
        if len(shape) > MAX_RANK:
            raise error("BAD_TENSOR", f"a tensor has at most {MAX_RANK} axes, not {len(shape)}")
        self.dtype = dtype
        self.shape: Shape = tuple(shape)
        self.size = math.prod(self.shape)
        self.weak = weak
        self.form = dtype, self.shape, weak
        """Equal for specs that no op can tell apart."""
        if self.shape and min(self.shape) < 0:
            raise error("BAD_TENSOR", f"the shape {list(shape)} has a negative size")
        if self.size > _MAX_EXTENT:
            raise error("MEMORY_LIMIT", f"a tensor of shape {list(shape)} fits in no memory")
        if not self.size and math.prod(filter(None, self.shape)) > _MAX_EXTENT:
            raise error("BAD_TENSOR", f"the sizes {list(shape)} are too large, even when empty")

    def twin(self, kind: "type[Spec] | None" = None) -> "Spec":
        """Makes a spec for another value of the same form, without checking it again."""
        twin = object.__new__(kind or Spec)
        twin.dtype, twin.shape, twin.weak = twin.form = self.form
        twin.size = self.size
        return twin

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def invalid(message: str) -> Error:
    """Makes the error for a breach of an op's contract. The graph adds the op's name to it."""
    return error("BAD_ARGUMENT", message)


class _OutOfRange(InvalidArgument, IndexError):
    """An index or an axis that is out of range. As in NumPy, it is also an `IndexError`."""


def out_of_range(message: str) -> Error:
    """Makes the error for an index or an axis that is out of range."""
    return _OutOfRange(message, "BAD_ARGUMENT")


def result_dtype(*specs: Spec) -> Dtype:
    """Finds the dtype that these values promote to."""
    return promote(*[(spec.dtype, spec.weak) for spec in specs])


def broadcast(first: Shape, second: Shape, what: str) -> Shape:
    """Broadcasts two shapes to a common one. `what` names them in the error if they do not fit."""
    if first == second or not second:
        return first
    sizes = []
    for a, b in zip_longest(reversed(first), reversed(second), fillvalue=1):
        if a != b and 1 not in (a, b):
            raise invalid(f"{what} do not broadcast: {list(first)} and {list(second)}")
        sizes.append(b if a == 1 else a)
    return tuple(reversed(sizes))


def broadcast_all(shapes: Iterable[Shape], what: str) -> Shape:
    """Broadcasts any number of shapes to a common one."""
    return reduce(partial(broadcast, what=what), shapes, ())


def padded(shape: Shape, ndim: int) -> Shape:
    """Pads a shape to `ndim` axes with leading 1s, as broadcasting does."""
    return (1,) * (ndim - len(shape)) + shape


def broadcast_axes(shape: Shape, target: Shape) -> tuple[int, ...]:
    """Finds the axes of `target` along which `shape` is broadcast."""
    if shape == target:
        return ()
    sizes = padded(shape, len(target))
    return tuple(axis for axis, size in enumerate(target) if sizes[axis] != size)


def normalise_axes(axes: Sequence[int], x: Spec, name: str) -> tuple[int, ...]:
    """Checks that axes of x are in range and distinct, and counts them from the front."""
    for axis in axes:
        if not -x.ndim <= axis < x.ndim:
            raise out_of_range(f"{name} {axis} is out of range for the shape {list(x.shape)}")
    result = tuple(axis % x.ndim for axis in axes)
    if len(set(result)) < len(result):
        raise invalid(f"{name} {quote(list(axes))} repeats an axis")
    return result


def normalise_axis(axis: int, x: Spec, name: str = "axis") -> int:
    """Checks that an axis of x is in range, and counts it from the front."""
    return normalise_axes([axis], x, name)[0]


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    """Replaces one axis of a shape, counted from the front, by any number of others."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def require_kind(name: str, dtype: Dtype, kinds: str) -> None:
    """Requires a dtype to be of one of the `kinds`, which are NumPy's kind letters."""
    if kind(dtype) not in kinds:
        allowed = " or ".join(word for letter, word in _KINDS.items() if letter in kinds)
        raise invalid(f"{name} must be {allowed}, not {dtype}")


def require_matrices(name: str, x: Spec, square: bool = False) -> None:
    """Requires x to be a matrix or a stack of matrices."""
    if x.ndim < 2:
        raise invalid(f"{name} needs at least 2 axes, but its shape is {list(x.shape)}")
    if square and x.shape[-1] != x.shape[-2]:
        raise invalid(f"{name} must hold square matrices, but its shape is {list(x.shape)}")


def require_convertible(name: str, source: Dtype, target: Dtype) -> None:
    """Requires a conversion that drops no imaginary part."""
    if source.kind == "c" and target.kind not in "cb":
        raise invalid(f"{name} is {source} and dtype is {target}; take its real part first")


def require_fits(name: str, x: Spec, shape: Shape) -> None:
    """Requires that x broadcasts to the shape."""
    sizes = zip(padded(x.shape, len(shape)), shape, strict=False)
    if x.ndim > len(shape) or any(have not in (1, want) for have, want in sizes):
        raise invalid(f"{name} of shape {list(x.shape)} does not broadcast to {list(shape)}")
