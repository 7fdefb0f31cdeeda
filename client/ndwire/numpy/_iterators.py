"""NumPy's iterator classes: `ndenumerate`, `broadcast` and `nditer`."""

import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array, holds_remote, op, with_order
from ndwire.numpy._creation import asarray
from ndwire.numpy._layout import memory_order
from ndwire.numpy._registry import SERVER
from ndwire.ops.families.strided import reach

# The flags that decide which elements come when. The others concern dtypes and checks.
_ORDER_FLAGS = frozenset(
    {"c_index", "f_index", "multi_index", "external_loop", "zerosize_ok", "ranged"}
)


def _operand(x: Any) -> Any:
    return asarray(x) if holds_remote(x) else np.asarray(x)


class ndenumerate:
    """Yields each index of an array with its element."""

    def __init__(self, arr: Any) -> None:
        arr = _operand(arr)
        self._pairs = zip(np.ndindex(arr.shape), arr.flat, strict=True)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[tuple[int, ...], Any]:
        return next(self._pairs)


class broadcast:
    """Describes how arrays broadcast together, and yields a tuple of their elements for each."""

    def __init__(self, *arrays: Any) -> None:
        nested = (x._arrays if type(x) is broadcast else [_operand(x)] for x in arrays)
        self._arrays: list[Any] = [x for group in nested for x in group]
        self.shape = np.broadcast_shapes(*[x.shape for x in self._arrays])
        self.size, self.numiter = math.prod(self.shape), len(self._arrays)
        self.nd = self.ndim = len(self.shape)
        self.reset()

    def reset(self) -> None:
        """Goes back to the first elements."""
        self.iters = tuple(np.broadcast_to(x, self.shape).flat for x in self._arrays)
        self.index = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Any, ...]:
        if self.index >= self.size:
            raise StopIteration
        self.index += 1
        return tuple(map(next, self.iters))


def _model(a: ndarray, offsets: bool = False) -> Any:
    """Makes a local array of the same layout. It may hold each element's place in memory."""
    low, high = reach(a._shape, a._strides) if a.size else (0, 0)
    memory = np.arange(low, high + 1) if offsets else np.zeros(high - low + 1, a.dtype)
    strides = [stride * memory.itemsize for stride in a._strides]
    return as_strided(memory[-low:], a._shape, strides, writeable=a._writeable)


def _allocated(model: Any) -> ndarray:
    zeros = op("zeros", shape=model.shape, dtype=model.dtype)
    return with_order(
        zeros, memory_order(model.shape, tuple(n // model.itemsize for n in model.strides))
    )


class nditer:
    """Iterates over several arrays at once, and yields views of their elements.

    NumPy's own iterator chooses the order. It runs over local arrays whose elements say where each
    remote one lies in memory. An operand that had to be converted is written back at the end.
    """

    __slots__ = ("_converted", "_is_writeable", "_places", "_working", "dtypes", "operands")

    def __new__(cls, op: Any, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(cls) if holds_remote(op) else np.nditer(op, *args, **kwargs)

    def __init__(
        self,
        op: Any,
        flags: Any = None,
        op_flags: Any = None,
        op_dtypes: Any = None,
        order: Any = "K",
        casting: Any = "safe",
        op_axes: Any = None,
        itershape: Any = None,
        buffersize: int = 0,
    ) -> None:
        given = list(op) if isinstance(op, list | tuple) else [op]
        arrays = [None if x is None else as_array(x) for x in given]
        layout = {"order": order, "op_axes": op_axes, "itershape": itershape}
        models = [None if x is None else _model(x) for x in arrays]
        with np.nditer(models, flags, op_flags, op_dtypes, casting=casting, **layout) as checked:
            self.dtypes = checked.dtypes
            pairs = zip(arrays, checked.operands, strict=True)
            arrays = [_allocated(model) if x is None else x for x, model in pairs]
            exposed = [model.dtype for model in checked.operands]
        modes = op_flags or [["writeonly" if x is None else "readonly"] for x in given]
        modes = [modes] * len(given) if isinstance(modes[0], str) else modes
        self._is_writeable = ["readonly" not in mode for mode in modes]
        self._working = [as_array(x, dtype) for x, dtype in zip(arrays, self.dtypes, strict=True)]
        targets: list[Any] = [
            x if isinstance(x, np.ndarray) else a for x, a in zip(given, arrays, strict=True)
        ]
        # An operand that is converted as a whole is shown converted, and a buffered one is not.
        self.operands = tuple(
            target if target.dtype == dtype else working
            for target, working, dtype in zip(targets, self._working, exposed, strict=True)
        )
        self._converted = [
            (target, working)
            for target, working, is_writeable in zip(
                targets, self._working, self._is_writeable, strict=True
            )
            if is_writeable and target is not working
        ]
        kept = [flag for flag in flags or () if flag in _ORDER_FLAGS]
        # A buffer may gather scattered elements, which no view could write back.
        if "buffered" in (flags or ()) and not any(self._is_writeable):
            kept.append("buffered")
        elif "ranged" in kept and "external_loop" in kept:
            kept.remove("ranged")
        offsets = [_model(x, offsets=True) for x in self._working]
        self._places: Any = np.nditer(offsets, kept, buffersize=buffersize, **layout)

    def _view(self, index: int) -> Any:
        """Views the elements of one operand that the iterator is at."""
        array, places = self._working[index], self._places[index]
        first, writeable = int(places.flat[0]), self._is_writeable[index]
        if not places.ndim:
            return array._view((), (), first, writeable=writeable)
        step = int(places[1]) - first if len(places) > 1 else 0
        if (np.diff(places) == step).all():
            return array._view(places.shape, (step,), first, writeable=writeable)
        low = int(places.min())
        return array._view((int(places.max()) - low + 1,), (1,), low)[places - low]

    @property
    def value(self) -> Any:
        return self[0] if len(self) == 1 else self[:]

    def __len__(self) -> int:
        return len(self._working)

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        return tuple(map(self._view, chosen)) if type(chosen) is range else self._view(chosen)

    def __setitem__(self, index: Any, values: Any) -> None:
        is_slice = isinstance(index, slice)
        pairs = zip(self[index], values, strict=True) if is_slice else [(self[index], values)]
        for view, each in pairs:
            view[...] = each

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if next(self._places, None) is None:
            self._write_back()
            raise StopIteration
        return self.value

    def iternext(self) -> bool:
        """Moves on, and says whether there are more elements."""
        if not (has_more := bool(self._places.iternext())):
            self._write_back()
        return has_more

    def _write_back(self) -> None:
        for target, working in self._converted:
            target[...] = working

    def reset(self) -> None:
        """Goes back to the first elements, and sees what has been assigned to `operands`."""
        for target, working in self._converted:
            if any(target is x for x in self.operands):
                working[...] = target
        self._places.reset()

    def close(self) -> None:
        """Writes converted operands back, and ends the iteration."""
        self._write_back()
        self._converted = []
        self._places.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        """Gives what concerns only the position, such as `multi_index` and `finished`."""
        if name.startswith("_") or name in ("copy", "itviews"):
            raise AttributeError(f"an nditer over remote arrays has no attribute {name!r}")
        return getattr(self._places, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__slots__:
            super().__setattr__(name, value)
        else:
            setattr(self._places, name, value)


SERVER.update({np.ndenumerate: ndenumerate, np.broadcast: broadcast, np.nditer: nditer})
