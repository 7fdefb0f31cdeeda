"""Functions that index, search and sort, and that find distinct elements."""

from typing import Any

from ndwire._arrays.array import RemoteArray
from ndwire.array_api._dispatch import call, documented, multi_output, to_remote, unary

__all__ = [
    "argmax",
    "argmin",
    "argsort",
    "isin",
    "nonzero",
    "searchsorted",
    "sort",
    "take",
    "take_along_axis",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
    "where",
]

unique_all = multi_output("unique_all")
unique_counts = multi_output("unique_counts")
unique_inverse = multi_output("unique_inverse")
unique_values = unary("unique_values")


@documented
def take(x: Any, indices: Any, /, *, axis: int | None = None) -> RemoteArray:
    return (x if isinstance(x, RemoteArray) else to_remote(x, indices)[0]).take(indices, axis)


@documented
def take_along_axis(x: Any, indices: Any, /, *, axis: int = -1) -> RemoteArray:
    return call("take_along_axis", x, indices, axis=axis)


@documented
def argmax(x: Any, /, *, axis: int | None = None, keepdims: bool = False) -> RemoteArray:
    return call("argmax", x, axis=axis, keepdims=keepdims)


@documented
def argmin(x: Any, /, *, axis: int | None = None, keepdims: bool = False) -> RemoteArray:
    return call("argmin", x, axis=axis, keepdims=keepdims)


def nonzero(x: Any, /) -> tuple[RemoteArray, ...]:
    """Returns the indices of the non-zero elements, as an array for each axis.

    It waits for the server, since their number sets the shape.
    """
    return to_remote(x)[0].nonzero()


@documented
def searchsorted(x1: Any, x2: Any, /, *, side: str = "left", sorter: Any = None) -> RemoteArray:
    return call("searchsorted", x1, x2, sorter, side=side)


@documented
def where(condition: Any, x1: Any, x2: Any, /) -> RemoteArray:
    return call("where", condition, x1, x2)


@documented
def isin(x1: Any, x2: Any, /, *, invert: bool = False) -> RemoteArray:
    return call("isin", x1, x2, invert=invert)


@documented
def argsort(
    x: Any, /, *, axis: int | None = -1, descending: bool = False, stable: bool = True
) -> RemoteArray:
    return call(
        "argsort",
        to_remote(x)[0].ravel() if axis is None else x,
        axis=axis,
        descending=descending,
        stable=stable,
    )


@documented
def sort(
    x: Any, /, *, axis: int | None = -1, descending: bool = False, stable: bool = True
) -> RemoteArray:
    return call(
        "sort",
        to_remote(x)[0].ravel() if axis is None else x,
        axis=axis,
        descending=descending,
        stable=stable,
    )
