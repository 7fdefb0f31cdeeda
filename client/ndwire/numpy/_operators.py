"""What arrays and scalars share: Python's operators, and NumPy's methods and protocols."""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ndwire._arrays import recording
from ndwire._arrays.array import API_VERSIONS
from ndwire._arrays.device import ClientDevice
from ndwire._arrays.labels import caller
from ndwire._arrays.operands import ValueHolder
from ndwire._arrays.values import Value
from ndwire._deadline import Deadline
from ndwire.numpy._registry import DEFERRED, SERVER

# Each of these methods is the function of the same name, with the array as first argument.
_FUNCTIONS = (
    *("all", "any", "argmax", "argmin", "argpartition", "argsort", "choose", "cumprod", "cumsum"),
    *("diagonal", "dot", "max", "mean", "min", "nonzero", "prod", "ravel", "repeat", "round"),
    *("searchsorted", "squeeze", "std", "sum", "swapaxes", "take", "trace", "var"),
)

PLAIN: set[type] = {int, float, complex, np.float64, np.complex128}
"""The types of operands that a ufunc takes as they are. Our own join them once they exist."""


def numpy_function(name: str) -> Any:
    """Looks up a name in `ndwire.numpy`, which is built on these classes and so imported later."""
    return getattr(import_module("ndwire.numpy"), name)


def _function_method(name: str) -> Callable[..., Any]:
    reference = getattr(np, name)

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (SERVER.get(reference) or numpy_function(name))(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, getattr(np.ndarray, name).__doc__
    return method


def _unary(reference: np.ufunc) -> Callable[[Any], Any]:
    return lambda self: SERVER[reference].plain((self,), caller())


def _binary(reference: np.ufunc, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        operands = (other, self) if reflected else (self, other)
        if type(other) in PLAIN:
            return SERVER[reference].plain(operands, caller())
        return SERVER[reference].operate(*operands, other)

    return method


def _both_ways(reference: np.ufunc) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    return _binary(reference), _binary(reference, reflected=True)


def _equality(reference: np.ufunc, otherwise: bool) -> Callable[[Any, Any], Any]:
    """Makes `__eq__` or `__ne__`, for which no number equals None or a string."""
    compare = _binary(reference)

    def method(self: Any, other: Any) -> Any:
        if other is None or isinstance(other, str | bytes):
            return numpy_function("full")(self.shape, otherwise, device=self.device)[()]
        return compare(self, other)

    return method


class Operators(ValueHolder):
    """The base of `ndarray` and of the scalars that it gives."""

    __slots__ = ()
    __array_priority__ = 0.0
    numpy: Callable[..., Any]
    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """Stands for the methods in `_FUNCTIONS`."""

    @classmethod
    def _result(cls, value: Value) -> Any:
        array = SERVER[np.ndarray]._of(value)
        return array if value.like.shape else array[()]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return int(self.size * self.dtype.itemsize)

    @property
    def device(self) -> ClientDevice:
        """The array's client, in the form that `device=` takes to make other arrays there."""
        return ClientDevice(self._storage._value.session)

    def to_device(self, device: Any, /, *, stream: None = None) -> Any:
        if stream is not None:
            raise ValueError("The stream argument in to_device() is not supported")
        return numpy_function("asarray")(self, device=device)

    @property
    def T(self) -> Any:
        return SERVER[np.transpose](self)

    @property
    def mT(self) -> Any:
        return SERVER[np.matrix_transpose](self)

    def wait(self, timeout: float | None = None) -> Self:
        """Waits until the array is computed, and returns it without fetching its elements."""
        values = [self._storage._value]
        recording.require_elements(values).wait(values, Deadline(timeout))
        return self

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> Any:
        if not shape:
            raise TypeError("reshape() takes exactly 1 argument (0 given)")
        return SERVER[np.reshape](self, shape[0] if len(shape) == 1 else shape, order, copy=copy)

    def transpose(self, *axes: Any) -> Any:
        return SERVER[np.transpose](self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: str = "C") -> Any:
        return SERVER[np.ravel](self, order).copy()

    def conj(self) -> Any:
        return SERVER[np.conjugate](self) if self.dtype.kind == "c" else self

    conjugate = conj

    def clip(self, min: Any = None, max: Any = None, out: Any = None, **kwargs: Any) -> Any:
        return numpy_function("clip")(self, min, max, out, **kwargs)

    def compress(self, condition: Any, axis: int | None = None, out: Any = None) -> Any:
        return numpy_function("compress")(condition, self, axis, out)

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def tobytes(self, order: Any = "C") -> bytes:
        return bytes(np.asarray(self).tobytes(order))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise ValueError("a remote array cannot become a NumPy array without a copy")
        recording.require_constant(self._storage._value)
        return np.asarray(self.numpy(), dtype)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version not in (None, *API_VERSIONS):
            raise ValueError(f'Version "{api_version}" of the Array API Standard is not supported.')
        return import_module("ndwire.numpy")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return SERVER[np.ndarray.__array_ufunc__](ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return SERVER[np.ndarray.__array_function__](function, types, args, kwargs)

    def __pow__(self, other: Any) -> Any:
        reference, operands = power_call(self, other)
        if type(other) not in PLAIN:
            return SERVER[reference].operate(*operands, other)
        return SERVER[reference].plain(operands, caller())

    __rpow__ = _both_ways(np.power)[1]
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)
    __eq__, __ne__ = _equality(np.equal, False), _equality(np.not_equal, True)
    __lt__, __le__ = _binary(np.less), _binary(np.less_equal)
    __gt__, __ge__ = _binary(np.greater), _binary(np.greater_equal)
    __add__, __radd__ = _both_ways(np.add)
    __sub__, __rsub__ = _both_ways(np.subtract)
    __mul__, __rmul__ = _both_ways(np.multiply)
    __truediv__, __rtruediv__ = _both_ways(np.divide)
    __floordiv__, __rfloordiv__ = _both_ways(np.floor_divide)
    __mod__, __rmod__ = _both_ways(np.remainder)
    __divmod__, __rdivmod__ = _both_ways(np.divmod)
    __matmul__, __rmatmul__ = _both_ways(np.matmul)
    __and__, __rand__ = _both_ways(np.bitwise_and)
    __or__, __ror__ = _both_ways(np.bitwise_or)
    __xor__, __rxor__ = _both_ways(np.bitwise_xor)
    __lshift__, __rlshift__ = _both_ways(np.left_shift)
    __rshift__, __rrshift__ = _both_ways(np.right_shift)


def power_call(base: Operators, exponent: Any) -> tuple[np.ufunc, tuple[Any, ...]]:
    """Chooses the ufunc and the operands for `base ** exponent`, with NumPy's short cuts."""
    kind = type(exponent)
    # A deferred array has an axis, and would wait if it were asked for its shape.
    if id(base) in DEFERRED or base.shape:
        if kind is int and exponent == 2:
            return np.square, (base,)
        if base.dtype.kind in "fc" and kind is int and exponent == -1:
            return np.reciprocal, (base,)
        if base.dtype.kind in "fc" and kind is float and exponent == 0.5:
            return np.sqrt, (base,)
    return np.power, (base, exponent)


for _name in _FUNCTIONS:
    setattr(Operators, _name, _function_method(_name))
