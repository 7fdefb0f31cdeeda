"""Formats arrays as NumPy does, and fetches only the elements that are shown."""

from typing import Any

import numpy as np

from ndwire._arrays.recording import Trace
from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import op
from ndwire.numpy._dispatch import implements, to_local


class array(np.ndarray[Any, Any]):
    """The corners of a large array, under the shape of the whole. `repr` shows this class's name.

    NumPy's formatter reads the corners by indices from each end, so it finds the right elements.
    """

    whole: tuple[int, ...] = ()

    @property  # type: ignore[misc]
    def shape(self) -> tuple[int, ...]:
        return self.whole

    @property
    def size(self) -> int:
        return int(np.prod(self.whole))


def _shown(a: Any, threshold: int | None = None, edgeitems: int | None = None) -> Any:
    """Downloads as much of an array as NumPy would print."""
    options: Any = np.get_printoptions()
    threshold = options["threshold"] if threshold is None else threshold
    edge = max(options["edgeitems"] if edgeitems is None else edgeitems, 1)
    if type(a) is not ndarray or a.size <= threshold:
        return a.numpy() if type(a) is ndarray else to_local(a)
    corners = a
    for axis, size in enumerate(a.shape):
        if size > 2 * edge:
            before = (slice(None),) * axis
            ends = corners[*before, :edge], corners[*before, -edge:]
            corners = op("concat", *ends, axis=axis)
    shown = corners.numpy().view(array)
    shown.whole = a.shape
    return shown


def _traced(a: Any) -> str | None:
    """Describes an array of a program that is being traced, which has no elements to show."""
    is_traced = type(a) is ndarray and isinstance(a._cell._value.tape, Trace)
    return f"<traced {a.dtype}{list(a.shape)}>" if is_traced else None


@implements(np.array_repr, aliases=True)
def array_repr(arr: Any, *args: Any, **kwargs: Any) -> str:
    return _traced(arr) or np.array_repr(_shown(arr), *args, **kwargs)


@implements(np.array_str, aliases=True)
def array_str(a: Any, *args: Any, **kwargs: Any) -> str:
    return _traced(a) or np.array_str(_shown(a), *args, **kwargs)


@implements(np.array2string, aliases=True)
def array2string(a: Any, *args: Any, **kwargs: Any) -> str:
    shown = _shown(a, kwargs.get("threshold"), kwargs.get("edgeitems"))
    return str(np.array2string(shown, *args, **kwargs))
