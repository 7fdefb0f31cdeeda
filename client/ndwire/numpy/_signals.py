"""Convolution, correlation and windows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array, op
from ndwire.numpy._dispatch import implements
from ndwire.numpy._views import atleast_1d
from ndwire.ops.spec import invalid


def _convolution(a: ndarray, v: ndarray, mode: Any, *, leans_late: bool = False) -> Any:
    """Gives the part of a convolution that a mode asks for.

    "same" has two middles to choose from if the shorter operand's length is even.
    """
    if a.ndim != 1 or v.ndim != 1 or not (a.size and v.size):
        raise invalid("a and v must be vectors that are not empty")
    short, long = sorted((a.size, v.size))
    if mode in ("valid", 0):
        start, size = short - 1, long - short + 1
    elif mode in ("same", 1):
        start, size = (short - 1 + leans_late) // 2, long
    elif mode in ("full", 2):
        start, size = 0, long + short - 1
    else:
        raise invalid("the mode is unknown")
    dtype = np.result_type(a.dtype, v.dtype)
    return op("convolve", as_array(a, dtype), as_array(v, dtype), start=start, size=size)


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: Any = "full") -> Any:
    return _convolution(atleast_1d(a), atleast_1d(v), mode)


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: Any = "valid") -> Any:
    a, v = as_array(a), as_array(v)
    return _convolution(a, op("flip", v.conj()), mode, leans_late=v.size > a.size)


def _window(length: Any, profile: Callable[[ndarray], Any]) -> Any:
    """Samples a function at evenly spaced points from -1 to 1."""
    length = float(length)
    if length <= 1:
        return op("ones", shape=[int(length == 1)], dtype=np.float64)
    return profile(op("arange", start=1 - length, stop=length, step=2.0) / (length - 1))


@implements(np.hanning)
def hanning(M: Any) -> Any:
    return _window(M, lambda x: 0.5 + 0.5 * np.cos(np.pi * x))


@implements(np.hamming)
def hamming(M: Any) -> Any:
    return _window(M, lambda x: 0.54 + 0.46 * np.cos(np.pi * x))


@implements(np.blackman)
def blackman(M: Any) -> Any:
    return _window(M, lambda x: 0.42 + 0.5 * np.cos(np.pi * x) + 0.08 * np.cos(2 * np.pi * x))


@implements(np.bartlett)
def bartlett(M: Any) -> Any:
    return _window(M, lambda x: 1 - abs(x))


@implements(np.kaiser)
def kaiser(M: Any, beta: Any) -> Any:
    beta = as_array(beta, float)
    return _window(M, lambda x: op("i0", beta * np.sqrt(1 - x**2)) / op("i0", beta))
