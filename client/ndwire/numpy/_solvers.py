"""Linear systems, inverses and determinants, and the checks that all of `linalg` shares."""

import math
import operator
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from ndwire._deadline import Deadline
from ndwire.errors import InvalidArgument
from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array, is_tracing, op, result
from ndwire.numpy._dispatch import implements
from ndwire.numpy._views import moveaxis
from ndwire.ops.spec import invalid

_SlogdetResult = type(np.linalg.slogdet(np.eye(1)))


def as_matrices(a: Any, *, square: bool = False) -> ndarray:
    """Converts an argument to a matrix or a stack of them, of any dtype."""
    x = as_array(a)
    if x.ndim < 2:
        raise LinAlgError(
            f"{x.ndim}-dimensional array given. Array must be at least two-dimensional"
        )
    if square and x.shape[-1] != x.shape[-2]:
        raise LinAlgError("Last 2 dimensions of the array must be square")
    return x


def as_inexact(x: ndarray) -> ndarray:
    """Converts integers and bools to float64, and rejects half precision, as `linalg` does."""
    if x.dtype.kind in "biu":
        return as_array(x, float)
    if x.dtype.itemsize < 4:
        raise TypeError(f"array type {x.dtype} is unsupported in linalg")
    return x


def checked(name: str, failure: str, *inputs: Any, **attrs: object) -> Any:
    """Records an op that some elements make fail, waits, and raises `LinAlgError` if it did.

    A program that is being traced cannot wait, so it fails when its result is read.
    """
    outputs = op(name, *inputs, **attrs)
    if is_tracing():
        return outputs
    first = outputs[0] if type(outputs) is tuple else outputs
    try:
        if first._cell.is_small:
            # The same round trip brings the elements, which a later read then needs none for.
            first._cell.fetch_mirror(Deadline())
        if first._cell.mirror is None:
            first.wait()
    except InvalidArgument as cause:
        if cause.reason != "BAD_VALUE":
            raise
    else:
        return outputs
    for x in inputs:
        if type(x) is ndarray:
            # If an earlier op is the one that failed, this raises its error.
            x.wait()
    raise LinAlgError(failure)


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Any:
    a, b = as_inexact(as_matrices(a, square=True)), as_inexact(as_array(b))
    return checked("solve", "Singular matrix", a, b)


@implements(np.linalg.inv)
def inv(a: Any) -> Any:
    return checked("inv", "Singular matrix", as_inexact(as_matrices(a, square=True)))


@implements(np.linalg.det)
def det(a: Any) -> Any:
    return result(op("det", as_inexact(as_matrices(a, square=True))))


@implements(np.linalg.slogdet)
def slogdet(a: Any) -> Any:
    return _SlogdetResult(*map(result, op("slogdet", as_inexact(as_matrices(a, square=True)))))


@implements(np.linalg.tensorsolve)
def tensorsolve(a: Any, b: Any, axes: Any = None) -> Any:
    a, b = as_array(a), as_array(b)
    if axes is not None:
        a = moveaxis(a, axes, range(-len(axes), 0))
    shape = a.shape[b.ndim - a.ndim :]
    if a.size != (size := math.prod(shape)) ** 2:
        raise LinAlgError("a must have as many elements in its first b.ndim axes as in the others")
    return solve(a.reshape(size, size), b.ravel()).reshape(shape)


@implements(np.linalg.tensorinv)
def tensorinv(a: Any, ind: int = 2) -> Any:
    if ind <= 0:
        raise invalid("ind must be positive")
    a = as_array(a)
    return inv(a.reshape(math.prod(a.shape[ind:]), -1)).reshape(a.shape[ind:] + a.shape[:ind])


@implements(np.linalg.matrix_power)
def matrix_power(a: Any, n: int) -> Any:
    a, n = as_matrices(a, square=True), operator.index(n)
    if not n:
        return op("matrix_power", a, n=0)
    power = base = inv(a) if n < 0 else a
    for bit in f"{abs(n):b}"[1:]:
        power = power @ power @ base if bit == "1" else power @ power
    return power
