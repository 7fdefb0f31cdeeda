"""Random arrays, made on the server. Each is a pure function of its seed and shape.

A seed is an integer, or a 0-d integer array, which a `program` can take as a run-time input.
"""

from collections.abc import Sequence
from typing import Any

from ndwire._arrays.array import RemoteArray
from ndwire._arrays.device import ClientDevice
from ndwire._arrays.operands import session_for
from ndwire.array_api._dispatch import DeviceLike, call
from ndwire.ops.dtypes import float_limits

__all__ = ["integers", "normal", "permutation", "uniform"]


def _draw(
    name: str, seed: Any, operands: list[Any], device: DeviceLike, **attrs: Any
) -> RemoteArray:
    """Draws standard floats, on the client of the operands that will scale them."""
    return call(name, seed, device=device or ClientDevice(session_for([seed, *operands])), **attrs)


def _scaled(x: RemoteArray, shift: Any, scale: Any) -> RemoteArray:
    """Returns `x * scale + shift`, and skips an op that would change nothing."""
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
    device: DeviceLike = None,
) -> RemoteArray:
    """Draws normal floats, with the mean `loc` and the standard deviation `scale`."""
    x = _draw("random_normal", seed, [loc, scale], device, shape=shape, dtype=dtype)
    return _scaled(x, loc, scale)


def uniform(
    shape: int | Sequence[int] = (),
    *,
    seed: Any,
    low: Any = 0.0,
    high: Any = 1.0,
    dtype: Any = None,
    device: DeviceLike = None,
) -> RemoteArray:
    """Draws uniform floats from `low` to `high`. Only rounding can give `high` itself."""
    x = _draw("random_uniform", seed, [low, high], device, shape=shape, dtype=dtype)
    if not (isinstance(high, float | int) and isinstance(low, float | int)):
        low, high = (call("multiply", end, 0.5, device=x.device) for end in (low, high))
    elif abs(high - low) > float(float_limits(x.dtype).max):
        low, high = low / 2, high / 2
    else:
        return _scaled(x, low, high - low)
    # The distance between the ends may not fit in their dtype, but half of it does.
    return _scaled(x, low, high - low) * 2


def integers(
    shape: int | Sequence[int] = (),
    *,
    seed: Any,
    low: int = 0,
    high: int,
    dtype: Any = None,
    device: DeviceLike = None,
) -> RemoteArray:
    """Draws uniform integers from `low` up to, but not including, `high`."""
    return call(
        "random_integers", seed, shape=shape, low=low, high=high, dtype=dtype, device=device
    )


def permutation(n: int, *, seed: Any, device: DeviceLike = None) -> RemoteArray:
    """Returns the integers from 0 to n - 1 in a random order."""
    return call("random_permutation", seed, n=n, device=device)
