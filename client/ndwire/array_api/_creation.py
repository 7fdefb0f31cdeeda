"""Functions that make arrays. Only `asarray` and `from_dlpack` send any elements."""

from collections.abc import Callable, Sequence
from typing import Any

from ndwire._arguments import to_operand
from ndwire._arrays.array import RemoteArray
from ndwire._arrays.device import placed, session_on
from ndwire._arrays.operands import session_for
from ndwire._arrays.recording import is_unsized
from ndwire._deadline import Deadline
from ndwire.array_api._dispatch import DeviceLike, call, documented, to_remote
from ndwire.errors import quote
from ndwire.ops.spec import invalid

__all__ = [
    "arange",
    "asarray",
    "astype",
    "empty",
    "empty_like",
    "eye",
    "from_dlpack",
    "full",
    "full_like",
    "linspace",
    "meshgrid",
    "ones",
    "ones_like",
    "tril",
    "triu",
    "zeros",
    "zeros_like",
]


def _first_remote(nested: Any) -> RemoteArray | None:
    """Returns the first remote array in nested lists and tuples, or None."""
    if isinstance(nested, list | tuple):
        found = (_first_remote(each) for each in nested if not isinstance(each, int | float))
        return next((each for each in found if each is not None), None)
    return nested if isinstance(nested, RemoteArray) else None


def asarray(
    obj: Any, /, *, dtype: Any = None, device: DeviceLike = None, copy: bool | None = None
) -> RemoteArray:
    """Puts an array, a number or nested lists on the server. Remote arrays in them stay there."""
    if isinstance(obj, RemoteArray):
        converted = obj.astype(obj.dtype if dtype is None else dtype, copy=bool(copy))
        moved = converted if device in (None, obj.device) else converted.to_device(device or "")
        if copy is False and (moved.dtype, moved.device) != (obj.dtype, obj.device):
            raise invalid("asarray: another dtype or client needs a copy, but copy is False")
        return moved
    if copy is False:
        raise invalid("asarray: local data has to be copied to the server, but copy is False")
    if (inner := _first_remote(obj)) is not None:
        parts = [asarray(each, dtype=dtype, device=inner.device) for each in obj]
        return asarray(call("stack", *parts), device=device)
    operand = to_operand(obj, "asarray", dtype)
    session = session_on(device) or session_for(())
    # Under `program`, the copy is the function's own to change.
    return RemoteArray(placed(session.put(*operand, Deadline()), device)).copy()


def from_dlpack(x: Any, /, *, device: DeviceLike = None, copy: bool | None = None) -> RemoteArray:
    """Puts a tensor that is in this machine's memory on the server."""
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"{quote(x)} has no __dlpack__; use asarray")
    if copy is False and not isinstance(x, RemoteArray):
        raise BufferError("local data has to be copied to the server, but copy is False")
    return asarray(x, device=device, copy=copy)


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: DeviceLike = None) -> RemoteArray:
    """Converts to another dtype. A complex array converts only to complex or bool."""
    array = x if isinstance(x, RemoteArray) else asarray(x, device=device)
    return asarray(array.astype(dtype, copy=copy), device=device)


@documented
def arange(
    start: Any, /, stop: Any = None, step: Any = 1, *, dtype: Any = None, device: DeviceLike = None
) -> RemoteArray:
    start, stop = (0, start) if stop is None else (start, stop)
    remotes = [each for each in (start, stop, step) if isinstance(each, RemoteArray)]
    start, stop, step = (n.item() if isinstance(n, RemoteArray) else n for n in (start, stop, step))
    device = remotes[0].device if remotes and device is None else device
    return call("arange", start=start, stop=stop, step=step, dtype=dtype, device=device)


@documented
def linspace(
    start: Any,
    stop: Any,
    /,
    num: int,
    *,
    dtype: Any = None,
    device: DeviceLike = None,
    endpoint: bool = True,
) -> RemoteArray:
    start, stop = (
        _check_fill(end, float) if type(end) is int and not -(2**63) <= end < 2**64 else end
        for end in (start, stop)
    )
    return call("linspace", start, stop, num=num, endpoint=endpoint, dtype=dtype, device=device)


def _clamp_diagonal(k: Any) -> Any:
    """Clamps a diagonal's offset to what an attribute holds. Any beyond misses every matrix."""
    return min(max(k, -(2**62)), 2**62) if type(k) is int else k


@documented
def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: Any = None,
    device: DeviceLike = None,
) -> RemoteArray:
    return call(
        "eye", n_rows=n_rows, n_cols=n_cols, k=_clamp_diagonal(k), dtype=dtype, device=device
    )


def _check_fill(value: Any, dtype: Any) -> Any:
    """Converts a Python number to the dtype, so that a bad one raises here and not at a read."""
    if dtype is None or not isinstance(value, int | float | complex):
        return value
    return to_operand(value, "a number", dtype).array.item()


@documented
def full(
    shape: int | Sequence[int], fill_value: Any, *, dtype: Any = None, device: DeviceLike = None
) -> RemoteArray:
    return call("full", _check_fill(fill_value, dtype), shape=shape, dtype=dtype, device=device)


def _like(name: str, x: Any, *fill: Any, dtype: Any, device: DeviceLike) -> RemoteArray:
    """Records a creation op with the shape, dtype and client of x.

    It sends none of x's elements.
    """
    spec = x._value.spec if isinstance(x, RemoteArray) else to_operand(x, "x").spec
    device = x.device if device is None and isinstance(x, RemoteArray) else device
    dtype = spec.dtype if dtype is None else dtype
    if isinstance(x, RemoteArray) and is_unsized(x._value):
        return call("expand_as", call(name, *fill, shape=(), dtype=dtype, device=device), x)
    values = [_check_fill(value, dtype) for value in fill]
    return call(name, *values, shape=spec.shape, dtype=dtype, device=device)


@documented
def full_like(
    x: Any, /, fill_value: Any, *, dtype: Any = None, device: DeviceLike = None
) -> RemoteArray:
    return _like("full", x, fill_value, dtype=dtype, device=device)


def _filled(name: str) -> tuple[Callable[..., RemoteArray], Callable[..., RemoteArray]]:
    """Makes a creation function and its `_like` variant, such as `zeros` and `zeros_like`."""

    def plain(
        shape: int | Sequence[int], *, dtype: Any = None, device: DeviceLike = None
    ) -> RemoteArray:
        return call(name, shape=shape, dtype=dtype, device=device)

    def like(x: Any, /, *, dtype: Any = None, device: DeviceLike = None) -> RemoteArray:
        return _like(name, x, dtype=dtype, device=device)

    return documented(plain, name), documented(like, f"{name}_like")


empty, empty_like = _filled("empty")
ones, ones_like = _filled("ones")
zeros, zeros_like = _filled("zeros")


@documented
def tril(x: Any, /, *, k: int = 0) -> RemoteArray:
    return call("tril", x, k=_clamp_diagonal(k))


@documented
def triu(x: Any, /, *, k: int = 0) -> RemoteArray:
    return call("triu", x, k=_clamp_diagonal(k))


def meshgrid(*arrays: Any, indexing: str = "xy") -> tuple[RemoteArray, ...]:
    """Makes coordinate grids from vectors. With "xy" indexing, the first two axes are swapped."""
    if indexing not in ("xy", "ij"):
        raise invalid(f'meshgrid: indexing must be "xy" or "ij", not {quote(indexing)}')
    vectors, axes = to_remote(*arrays) if arrays else [], list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    shape = [vectors[axis].size for axis in axes]
    return tuple(
        call("broadcast_to", x.reshape([x.size if a == index else 1 for a in axes]), shape=shape)
        for index, x in enumerate(vectors)
    )
