"""The immutable scalars that reductions and indexing give."""

import math
import operator
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from ndwire._arrays import recording
from ndwire._arrays.session import Session
from ndwire._arrays.values import Value
from ndwire._deadline import Deadline
from ndwire.numpy._operators import Operators, numpy_function
from ndwire.ops.dtypes import Dtype
from ndwire.ops.spec import Spec
from ndwire.wire.tensors import Array


def _by_value(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a method that waits for the number, and applies a function to NumPy's scalar."""
    return lambda self, *args: function(self._fetch(), *args)


class scalar(Operators):
    """A number that may not have been computed yet. It acts as NumPy's scalar of its dtype.

    Arithmetic on it is recorded like an array's. Once its number is known here, arithmetic with
    other known numbers is done here.
    """

    __slots__ = ("_held", "_known", "_session", "dtype")
    __array_priority__ = -1e6
    shape = strides = ()
    size = 1
    base = None
    _held: Value | None
    _known: Any
    dtype: Dtype
    _session: Session

    def __new__(cls, number: Any) -> Any:
        """Gives NumPy's scalar, for code that calls `type(x)(number)`, as `statistics` does."""
        found = np.asarray(number)
        return found[()] if found.dtype.kind in "biufc" else np.float64(number)

    @classmethod
    def _of(cls, value: Value) -> Self:
        self = object.__new__(cls)
        self._held, self._known, self._session = value, None, value.session
        self.dtype = value.like.dtype
        return self

    @classmethod
    def _of_number(cls, number: Any, session: Session) -> Self:
        self = object.__new__(cls)
        self._held, self._known, self._session, self.dtype = None, number, session, number.dtype
        return self

    @property
    def _value(self) -> Value:
        if self._held is None:
            self._held = self._session.put(
                np.asarray(self._known), Spec(self.dtype, ()), Deadline()
            )
        return self._held

    @_value.setter
    def _value(self, value: Value) -> None:
        """A traced scalar that a program left in an object gets its value when that has run."""
        self._held = value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Lets `isinstance` see a `float`, an `np.integer` or a `numbers.Real`, as in NumPy."""
        kind: type = self.dtype.type
        return kind

    def _fetch(self, timeout: float | None = None) -> Any:
        if self._known is not None:
            return self._known
        number = recording.read([self._value], Deadline(timeout))[0][()]
        # A gradient has to see what is computed from it next.
        if not self._session.gradient_tapes:
            self._known = number
        return number

    def numpy(self, timeout: float | None = None) -> Array:
        """Waits for the number, and returns it as a 0-d NumPy array."""
        return np.array(self._fetch(timeout))

    def _array(self) -> Any:
        return numpy_function("array")(self)

    @property
    def real(self) -> Any:
        return self._array().real[()] if self.dtype.kind == "c" else self

    @property
    def imag(self) -> Any:
        return self._array().imag[()]

    @property
    def T(self) -> Self:
        return self

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        return self._array().astype(dtype, *args, **kwargs)[()]

    def view(self, dtype: Any) -> Any:
        return self._array().view(dtype)[()]

    def copy(self, order: str = "C") -> Self:
        return self

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getitem__(self, key: Any) -> Any:
        items = key if type(key) is tuple else (key,)
        if any(type(item) in (int, slice) for item in items):
            raise IndexError("invalid index to scalar variable.")
        return self._array()[key]

    __iter__ = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.dtype.type, name):
            raise AttributeError(f"'numpy.{self.dtype}' object has no attribute {name!r}")
        return getattr(self._fetch(), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._fetch().__reduce_ex__(protocol)

    def __index__(self) -> int:
        if self.dtype.kind not in "iu":
            raise TypeError(f"'numpy.{self.dtype}' object cannot be interpreted as an integer")
        return operator.index(self._fetch())

    def _is_traced(self) -> bool:
        return self._held is not None and isinstance(self._held.tape, recording.Trace)

    def __repr__(self) -> str:
        return f"<traced {self.dtype}>" if self._is_traced() else repr(self._fetch())

    def __str__(self) -> str:
        return repr(self) if self._is_traced() else str(self._fetch())

    __bool__, __int__ = _by_value(bool), _by_value(int)
    __float__, __complex__ = _by_value(float), _by_value(complex)
    __hash__, __format__, __round__ = _by_value(hash), _by_value(format), _by_value(round)
    __floor__, __ceil__ = _by_value(math.floor), _by_value(math.ceil)
    __trunc__ = _by_value(math.trunc)
