"""The standard's Fourier transform extension."""

from collections.abc import Callable, Sequence
from typing import Any

from ndwire._arrays.array import RemoteArray
from ndwire.array_api._dispatch import Axes, DeviceLike, call, documented

__all__ = [
    "fft",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftfreq",
    "rfftn",
]


def _one_axis(name: str) -> Callable[..., RemoteArray]:
    def function(
        x: Any, /, *, n: int | None = None, axis: int = -1, norm: str | None = "backward"
    ) -> RemoteArray:
        return call(name, x, n=n, axis=axis, norm=norm)

    return documented(function, name)


def _many_axes(name: str) -> Callable[..., RemoteArray]:
    def function(
        x: Any,
        /,
        *,
        s: Sequence[int] | None = None,
        axes: Axes = None,
        norm: str | None = "backward",
    ) -> RemoteArray:
        return call(name, x, s=s, axes=axes, norm=norm)

    return documented(function, name)


def _frequencies(name: str) -> Callable[..., RemoteArray]:
    def function(
        n: int, /, *, d: float = 1.0, dtype: Any = None, device: DeviceLike = None
    ) -> RemoteArray:
        return call(name, n=n, d=d, dtype=dtype, device=device)

    return documented(function, name)


def _shift(name: str) -> Callable[..., RemoteArray]:
    def function(x: Any, /, *, axes: Axes = None) -> RemoteArray:
        return call(name, x, axes=axes)

    return documented(function, name)


fft = _one_axis("fft")
ifft = _one_axis("ifft")
rfft = _one_axis("rfft")
irfft = _one_axis("irfft")
hfft = _one_axis("hfft")
ihfft = _one_axis("ihfft")
fftn = _many_axes("fftn")
ifftn = _many_axes("ifftn")
rfftn = _many_axes("rfftn")
irfftn = _many_axes("irfftn")
fftfreq = _frequencies("fftfreq")
rfftfreq = _frequencies("rfftfreq")
fftshift = _shift("fftshift")
ifftshift = _shift("ifftshift")
