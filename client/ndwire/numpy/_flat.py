"""`ndarray.flat`."""

import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ndwire.numpy._cell import WRITING
from ndwire.numpy._operators import numpy_function

if TYPE_CHECKING:
    from ndwire.numpy._array import ndarray


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[["flatiter", Any], Any]:
    return lambda self, other: compare(self.copy(), other)


class flatiter:
    """Iterates over an array's elements in row-major order, and indexes them as a vector."""

    def __init__(self, base: "ndarray") -> None:
        self.base = base
        self.index = 0
        self._numbers: Iterator[Any] | None = None
        self._version = base._cell.version

    @property
    def coords(self) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(self.index, self.base.shape)))

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self.index >= len(self):
            raise StopIteration
        self.index += 1
        if self._version != self.base._cell.version:
            return self[self.index - 1]
        self._numbers = self._numbers or iter(self.base.ravel())
        return next(self._numbers)

    def _element(self, index: int) -> tuple[int, ...]:
        if not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is out of bounds for size {len(self)}")
        return tuple(map(int, np.unravel_index(index % len(self), self.base.shape)))

    def __getitem__(self, key: Any) -> Any:
        return self.base[self._element(key)] if type(key) is int else self.base.ravel()[key].copy()

    def __setitem__(self, key: Any, values: Any) -> None:
        if type(key) is int:
            self.base[self._element(key)] = values
            return
        with WRITING:
            flat = self.base.ravel()
            if np.ndim(values):
                # Too few values are repeated, and too many cut short.
                values = numpy_function("asarray")(values, flat.dtype, device=flat.device)
                if not values.size:
                    return
                values = numpy_function("resize")(values, flat[key].shape)
            flat[key] = values
            if flat._cell is not self.base._cell:
                self.base[...] = flat.reshape(self.base.shape)

    def copy(self) -> Any:
        return self.base.flatten()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.copy(), dtype)

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
