"""Functions that join, split and rearrange arrays."""

from collections.abc import Sequence
from typing import Any

from ndwire._arrays.array import RemoteArray
from ndwire._arrays.recording import require_sized_axis
from ndwire.array_api._dispatch import Axes, call, documented, to_remote
from ndwire.ops.spec import Shape, broadcast_all, normalise_axis

__all__ = [
    "broadcast_arrays",
    "broadcast_shapes",
    "broadcast_to",
    "concat",
    "expand_dims",
    "flip",
    "moveaxis",
    "permute_dims",
    "repeat",
    "reshape",
    "roll",
    "squeeze",
    "stack",
    "tile",
    "unstack",
]


def broadcast_shapes(*shapes: Sequence[int]) -> Shape:
    """Returns the shape that all of the shapes broadcast to."""
    return broadcast_all(map(tuple, shapes), "the shapes")


def broadcast_arrays(*arrays: Any) -> tuple[RemoteArray, ...]:
    """Broadcasts each array to the arrays' common shape."""
    remotes = to_remote(*arrays) if arrays else []
    shape = broadcast_shapes(*(x.shape for x in remotes))
    return tuple(broadcast_to(x, shape) for x in remotes)


@documented
def broadcast_to(x: Any, /, shape: Sequence[int]) -> RemoteArray:
    return call("broadcast_to", x, shape=shape)


def concat(arrays: Sequence[Any], /, *, axis: int | None = 0) -> RemoteArray:
    """Joins arrays along an existing axis. With `axis=None`, they are flattened first."""
    if axis is None:
        return call("concat", *[x.ravel() for x in to_remote(*arrays)])
    return call("concat", *arrays, axis=axis)


@documented
def stack(arrays: Sequence[Any], /, *, axis: int = 0) -> RemoteArray:
    return call("stack", *arrays, axis=axis)


def unstack(x: Any, /, *, axis: int = 0) -> tuple[RemoteArray, ...]:
    """Splits an array into its slices along an axis."""
    (array,) = to_remote(x)
    axis = normalise_axis(axis, array._value.spec)
    require_sized_axis(array._value, axis)
    return tuple(array[*[slice(None)] * axis, index] for index in range(array.shape[axis]))


@documented
def expand_dims(x: Any, /, axis: int | Sequence[int] = 0) -> RemoteArray:
    return call("expand_dims", x, axis=axis)


@documented
def squeeze(x: Any, /, axis: Axes = None) -> RemoteArray:
    return call("squeeze", x, axis=axis)


@documented
def flip(x: Any, /, *, axis: Axes = None) -> RemoteArray:
    return call("flip", x, axis=axis)


@documented
def moveaxis(x: Any, source: Axes, destination: Axes, /) -> RemoteArray:
    return call("moveaxis", x, source=source, destination=destination)


@documented
def permute_dims(x: Any, /, axes: Sequence[int]) -> RemoteArray:
    return call("permute_dims", x, axes=axes)


def repeat(x: Any, repeats: Any, /, *, axis: int | None = None) -> RemoteArray:
    """Repeats each element. It waits unless `repeats` is one local integer."""
    (array,) = to_remote(x, repeats)[:1] if isinstance(repeats, RemoteArray) else to_remote(x)
    return array.repeat(repeats, axis)


def reshape(x: Any, /, shape: int | Sequence[int], *, copy: bool | None = None) -> RemoteArray:
    """Gives the elements another shape. Values are immutable, so `copy` changes nothing."""
    return to_remote(x)[0].reshape(shape)


@documented
def roll(x: Any, /, shift: int | Sequence[int], *, axis: Axes = None) -> RemoteArray:
    return call("roll", x, shift=shift, axis=axis)


@documented
def tile(x: Any, repetitions: Sequence[int], /) -> RemoteArray:
    return call("tile", x, repetitions=repetitions)
