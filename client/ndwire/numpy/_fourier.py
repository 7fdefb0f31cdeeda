"""Discrete Fourier transforms, and their frequencies."""

import operator
import warnings
from typing import Any

import numpy as np

from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array, op, result
from ndwire.numpy._creation import on_device
from ndwire.numpy._dispatch import implements
from ndwire.numpy._layout import to_shape
from ndwire.ops.spec import invalid


def _transform(name: str, x: ndarray, n: Any, axis: int, norm: str | None) -> Any:
    size = None if n is None else operator.index(n)
    found = op(name, x, n=size, axis=operator.index(axis), norm=norm)
    return as_array(found, x.dtype) if x.dtype == np.float16 and found.dtype.kind == "f" else found


def _one_axis(name: str) -> None:
    """Implements the transform that the op of the same name computes."""

    @implements(getattr(np.fft, name))
    def function(
        a: Any, n: Any = None, axis: int = -1, norm: str | None = None, out: Any = None
    ) -> Any:
        return result(_transform(name, as_array(a), n, axis, norm), out)


def _lengths(x: ndarray, s: Any, axes: Any) -> list[tuple[int, Any]]:
    """Pairs each axis to transform with its signal's length, or with None for the default."""
    if s is None:
        return [(axis, None) for axis in (range(x.ndim) if axes is None else axes)]
    s = list(s)
    if axes is None or any(n is None for n in s):
        message = "s without axes, and None in s, are deprecated"
        warnings.warn(message, DeprecationWarning, stacklevel=5)
    axes = range(-len(s), 0) if axes is None else list(axes)
    if len(s) != len(axes):
        raise invalid("s and axes differ in length")
    return [(axis, x.shape[axis] if n == -1 else n) for axis, n in zip(axes, s, strict=True)]


def _several_axes(name: str, last: str, others: str, default_axes: Any) -> None:
    """Implements the transform that is the op `last` on its last axis, and `others` elsewhere."""

    @implements(getattr(np.fft, name))
    def function(
        a: Any, s: Any = None, axes: Any = default_axes, norm: str | None = None, out: Any = None
    ) -> Any:
        x = as_array(a)
        # An axis may come twice, and its default length is then still the one that it began with.
        plan = [
            (others, axis, x.shape[axis] if n is None and s is None else n)
            for axis, n in _lengths(x, s, axes)
        ]
        if last != others:
            _, axis, n = plan.pop()
            plan.append((last, axis, None if last == "irfft" and s is None else n))
        for step, axis, n in plan if last == "irfft" else plan[::-1]:
            x = _transform(step, x, n, axis, norm)
        return x if out is None else result(x, out)


for _name, _others in (("fft", "fft"), ("ifft", "ifft"), ("rfft", "fft"), ("irfft", "ifft")):
    _one_axis(_name)
    _several_axes(f"{_name}2", _name, _others, (-2, -1))
    _several_axes(f"{_name}n", _name, _others, None)
_one_axis("hfft")
_one_axis("ihfft")


def _spacing(n: Any, d: Any) -> Any:
    """Gives the step between the frequencies of n samples that are d apart."""
    if not isinstance(n, int | np.integer):
        raise ValueError("n should be an integer")
    return 1.0 / (n * d)


@implements(np.fft.fftfreq)
def fftfreq(n: int, d: Any = 1.0, device: Any = None) -> Any:
    spacing, n = _spacing(n, d), int(n)
    if n < 0:
        raise invalid("n is negative")
    with on_device(device):
        return op("ifftshift", op("arange", start=-(n // 2), stop=n - n // 2)) * spacing


@implements(np.fft.rfftfreq)
def rfftfreq(n: int, d: Any = 1.0, device: Any = None) -> Any:
    spacing = _spacing(n, d)
    with on_device(device):
        return op("arange", stop=int(n) // 2 + 1) * spacing


def _shifted(x: ndarray, axes: Any, sign: int) -> Any:
    chosen = range(x.ndim) if axes is None else to_shape(axes)
    shifts = [0] * x.ndim
    for axis in chosen:
        shifts[axis] += sign * (x.shape[axis] // 2)
    return op("roll", x, shift=shifts, axis=list(range(x.ndim)))


@implements(np.fft.fftshift)
def fftshift(x: Any, axes: Any = None) -> Any:
    return _shifted(as_array(x), axes, 1)


@implements(np.fft.ifftshift)
def ifftshift(x: Any, axes: Any = None) -> Any:
    return _shifted(as_array(x), axes, -1)
