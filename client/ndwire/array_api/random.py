"""Random arrays, made on the server. Each is a pure function of its seed and shape.

A seed is an integer, or a 0-d integer array, which a `program` can take as a run-time input.
"""

from collections.abc import Sequence
from typing import Any

from ndwire._remote.array import RemoteArray
from ndwire._remote.device import Device
from ndwire._remote.operands import session_for
from ndwire.array_api._dispatch import Where, call

__all__ = ["integers", "normal", "permutation", "uniform"]


def _scaled(
    name: str, shift: Any, scale: Any, seed: Any, device: Where, **attrs: Any
) -> RemoteArray:
    x = call(name, seed, device=device or Device(session_for([seed, shift, scale])), **attrs)
    if not (isinstance(scale, int | float) and scale == 1):
        x *= scale
    if not (isinstance(shift, int | float) and shift == 0):
        x += shift
    return x


def normal(
    shape: int | Sequence[int] = (),
    *,
    seed: Any,
    loc: Any = 0.0,
    scale: Any = 1.0,
    dtype: Any = None,
    device: Where = None,
) -> RemoteArray:
    """Normal floats, with the mean `loc` and the standard deviation `scale`."""
    return _scaled("random_normal", loc, scale, seed, device, shape=shape, dtype=dtype)


def uniform(
    shape: int | Sequence[int] = (),
    *,
    seed: Any,
    low: Any = 0.0,
    high: Any = 1.0,
    dtype: Any = None,
    device: Where = None,
) -> RemoteArray:
    """Uniform floats from `low` to `high`, which is reached only by rounding."""
    span = (
        high - low
        if isinstance(high, float | int) and isinstance(low, float | int)
        else call("subtract", high, low, device=device)
    )
    return _scaled("random_uniform", low, span, seed, device, shape=shape, dtype=dtype)


def integers(
    shape: int | Sequence[int] = (),
    *,
    seed: Any,
    low: int = 0,
    high: int,
    dtype: Any = None,
    device: Where = None,
) -> RemoteArray:
    """Uniform integers, from `low` and below `high`."""
    return call(
        "random_integers", seed, shape=shape, low=low, high=high, dtype=dtype, device=device
    )


def permutation(n: int, *, seed: Any, device: Where = None) -> RemoteArray:
    """The integers below n, in a random order."""
    return call("random_permutation", seed, n=n, device=device)
