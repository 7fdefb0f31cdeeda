"""`RemoteArray` and `ndwire.op`: reading elements, operators and indexing."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any, Self

import numpy as np

from ndwire._arguments import name_list, split_arguments, to_operand
from ndwire._arrays import indexing, recording
from ndwire._arrays.device import ClientDevice, placed, session_on
from ndwire._arrays.labels import caller
from ndwire._arrays.methods import ArrayMethods
from ndwire._arrays.operands import ValueHolder, apply_op, is_plain_number
from ndwire._arrays.values import Value
from ndwire._deadline import Deadline
from ndwire._outputs import pack_outputs
from ndwire.errors import InvalidArgument, quote
from ndwire.graph.function import check_names
from ndwire.ops import find_op
from ndwire.ops.dtypes import outranks
from ndwire.ops.spec import invalid
from ndwire.wire.tensors import Array

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_DLPACK_CPU = (1, 0)

_Binary = Callable[["RemoteArray", Any], "RemoteArray"]


def op(
    name: str,
    /,
    *inputs: Any,
    outputs: str | Sequence[str] | None = None,
    device: ClientDevice | str | None = None,
    timeout: float | None = None,
    **named: Any,
) -> Any:
    """Applies any op to remote arrays, and returns its results as remote arrays.

    It takes the arguments of `Client.call`, and likewise gives an array or a named tuple. Local
    arrays among the inputs are put on the server. If an input is an array of `ndwire.numpy`, so are
    the results.

    Args:
        device: A worker to move the results to, such as "cuda:0", or another array's `device` to
            choose the client.
        timeout: If it is given, the results are waited for, for at most this many seconds.

    Example:
        w = client.put(np.diag([2.0, 1.0]))
        result = ndwire.op("spectral_norm", w, power_iters=30)
        assert np.isclose(float(result.sigma), 2)

    Without those two, it waits only if a result's shape depends on elements, as for `nonzero`.
    Inside a `program`, a worker's name and `timeout` are ignored.
    """
    deadline = None if timeout is None else Deadline(timeout)
    record, given, attrs = split_arguments(find_op(name), inputs, named)
    names = record.output_names
    if outputs is not None:
        names = name_list(outputs, "outputs")
        check_names(record, "output", names, record.output_names)
    arguments = [given.get(port) for port in record.input_names]
    values = apply_op(record, arguments, attrs, None if device is None else session_on(device))
    if outputs is not None:
        values = [values[record.output_names.index(each)] for each in names]
    values = [recording.strong(value, value.session) for value in values]
    if deadline and not recording.current.trace:
        values[0].session.wait(values, deadline)
    if device is not None:
        values = [placed(value, device) for value in values]
    return pack_outputs(outputs, names, tuple(map(result_maker(arguments), values)))


def result_maker(arguments: Iterable[Any]) -> Callable[[Value], Any]:
    """Chooses the results' type: that of `ndwire.numpy` if an argument is its, or `RemoteArray`."""
    return next((x._result for x in arguments if _is_numpys(x)), RemoteArray)


def _is_numpys(x: Any) -> bool:
    return not isinstance(x, RemoteArray) and isinstance(x, ValueHolder)


def _unary(name: str) -> Callable[["RemoteArray"], "RemoteArray"]:
    """Makes the method for a unary operator, which records the op of that name."""
    record = find_op(name)

    def method(self: "RemoteArray") -> "RemoteArray":
        return RemoteArray(recording.apply(self._value.session, record, [self._value], {})[0])

    return method


def _binary(name: str, reflected: bool = False, defers: bool = True) -> _Binary:
    """Makes the method for a binary operator, which records the op of that name.

    With `defers`, it leaves an operand of `ndwire.numpy` to that operand's own method.
    """
    record = find_op(name)

    def method(self: "RemoteArray", other: Any, /) -> "RemoteArray":
        value = self._value
        if type(other) is RemoteArray or is_plain_number(other):
            given = other._value if type(other) is RemoteArray else other
            inputs = (given, value) if reflected else (value, given)
            return RemoteArray(recording.apply(value.session, record, inputs, {}, caller())[0])
        if defers and _is_numpys(other):
            return NotImplemented  # type: ignore[no-any-return]
        operands = (other, self) if reflected else (self, other)
        return RemoteArray(apply_op(record, operands, {}, value.session)[0])

    return method


def _equality(name: str) -> Callable[["RemoteArray", Any], Any]:
    """Makes `__eq__` or `__ne__`, which compare by element but decline None and strings."""
    compare = _binary(name)

    def method(self: "RemoteArray", other: Any, /) -> Any:
        # Code such as `option == "auto"` must give False for an array, and not raise.
        return NotImplemented if other is None or isinstance(other, str) else compare(self, other)

    return method


def _operators(name: str) -> tuple[_Binary, _Binary, _Binary]:
    """Makes an operator's three methods, such as `__add__`, `__radd__` and `__iadd__`."""
    compute = _binary(name, defers=False)

    def in_place(self: "RemoteArray", other: Any, /) -> "RemoteArray":
        if self._value.like.weak:
            # This is a program's float argument. As in Python, `x += 1` makes a new one.
            return NotImplemented  # type: ignore[no-any-return]
        result = compute(self, other)
        # As in NumPy, the result must keep the shape, and cast back within its kind.
        signs = self.dtype.kind + result.dtype.kind
        if result.shape != self.shape or outranks(result.dtype, self.dtype) or signs == "ui":
            raise invalid(
                f"{name}: a result of {result._value.spec} cannot replace {self._value.spec}"
            )
        self._rebind(result.astype(self.dtype)._value)
        return self

    return _binary(name), _binary(name, reflected=True), in_place


class RemoteArray(ArrayMethods):
    """An array that lives on a server, and is used like a NumPy array.

    It comes from `Client.put`, `ndwire.array_api` or an op on other remote arrays. It has Python's
    operators and NumPy's indexing. Ops are recorded and sent in batches, so the shape and dtype are
    always known, and only reading the elements waits. `np.asarray`, `float`, `int`, `bool` and
    DLPack all read them.

    Example:
        x = client.put(np.arange(6.0)).reshape(2, 3)
        y = (x @ x.T)[0] + 1  # does not wait
        assert y.shape == (2,)
        assert y.numpy().tolist() == [6, 15]  # waits

    Unlike in NumPy, there are no views. `x += 1` and `x[0] = 1` give the object `x` a new value,
    and arrays that were made from it earlier do not change. An `out` argument must be None. The
    server frees an array when the last reference to it is dropped. `ndwire.numpy` has views.
    """

    __slots__ = ()
    # Makes NumPy leave `ndarray + remote` to the reflected operators below.
    __array_priority__ = 1000

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version not in (None, *API_VERSIONS):
            raise invalid(f"api_version must be one of {API_VERSIONS}, not {quote(api_version)}")
        return import_module("ndwire.array_api")

    @property
    def device(self) -> ClientDevice:
        """The array's client, in the form that `device=` takes to make other arrays there."""
        return ClientDevice(self._value.session)

    def to_device(self, device: ClientDevice | str, /, *, stream: None = None) -> "RemoteArray":
        """Returns the array on a worker such as "cuda:0", or on another array's `device`.

        It waits for the move. A move to another client passes through this process.
        """
        if stream is not None:
            raise invalid(f"stream must be None, not {quote(stream)}")
        if device == self.device or not (session := session_on(device)):
            return RemoteArray(placed(self._value, device))
        return RemoteArray(session.put(*to_operand(np.asarray(self), "to_device"), Deadline()))

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a 0-d array has no length")
        if recording.TRACES:
            recording.require_sized(self._value)
        return self.shape[0]

    def __iter__(self) -> Iterator["RemoteArray"]:
        recording.require_sized(self._value, even_for_us=True)
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: object) -> bool:
        return bool(self._op("equal", value).any())

    def __getitem__(self, key: Any, /) -> "RemoteArray":
        part = RemoteArray(value := indexing.get_item(self._value, key, caller()))
        if value.like.shape and (
            value.is_view or value.origin or value.file or value is self._value
        ):
            part._is_slice = True
        if value.origin:
            part._base = getattr(self, "_base", self)
        return part

    def __setitem__(self, key: Any, value: Any, /) -> None:
        self._rebind(indexing.set_item(self._value, key, value, caller()))

    def __repr__(self) -> str:
        return f"<ndwire.RemoteArray {self._value.spec}>"

    def __copy__(self) -> "RemoteArray":
        return self.copy()

    def __deepcopy__(self, memo: object) -> "RemoteArray":
        return self.copy()

    def __reduce__(self) -> Any:
        raise TypeError(
            "a remote array cannot be pickled; pickle its .numpy() instead, or store it with "
            "client.tensors.put and pass its name"
        )

    def wait(self, timeout: float | None = None) -> Self:
        """Waits until the array is computed, and returns it without fetching its elements.

        It raises if the computation failed. `timeout` is as in `numpy`.
        """
        recording.require_elements([self._value]).wait([self._value], Deadline(timeout))
        return self

    def numpy(self, timeout: float | None = None) -> Array:
        """Waits for the elements, and returns them as a new NumPy array.

        After `timeout` seconds it cancels the computation, and raises `DeadlineExceeded`.
        """
        return recording.read([self._value], Deadline(timeout))[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise InvalidArgument("a remote array cannot become a NumPy array without a copy")
        recording.require_constant(self._value)
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self, /) -> tuple[int, int]:
        return _DLPACK_CPU

    def __dlpack__(
        self,
        /,
        *,
        stream: None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Downloads the array, and exports that copy."""
        if copy is False:
            raise BufferError("a remote array cannot be exported without a copy")
        local = np.asarray(self)
        return local.__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device)

    def tolist(self) -> Any:
        """Waits for the elements, and returns them as nested lists of Python numbers."""
        return self.numpy().tolist()

    def item(self) -> Any:
        """Waits for an array of one element, and returns that as a Python number."""
        if self.size != 1:
            raise InvalidArgument(
                f"only one element can be a Python scalar, not {self._value.spec}"
            )
        return self.numpy().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError(f"only a 0-d integer array can be an index, not {self._value.spec}")
        return operator.index(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __divmod__(self, other: Any, /) -> tuple["RemoteArray", "RemoteArray"]:
        return self // other, self % other

    def __rdivmod__(self, other: Any, /) -> tuple["RemoteArray", "RemoteArray"]:
        return other // self, other % self

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    __neg__, __pos__ = _unary("negative"), _unary("positive")
    __abs__, __invert__ = _unary("abs"), _unary("bitwise_invert")
    __eq__, __ne__ = _equality("equal"), _equality("not_equal")
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
