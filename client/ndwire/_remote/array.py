"""The remote array, and ops on it."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from ndwire._arguments import split_arguments, to_operand
from ndwire._deadline import Deadline
from ndwire._outputs import named_outputs
from ndwire._remote import recording
from ndwire._remote.link import ambient
from ndwire._remote.session import Session
from ndwire._remote.values import Scalar, Source, Value, caller
from ndwire.errors import Error, InvalidArgument, error, within
from ndwire.ops import find_op
from ndwire.ops.dtypes import FLOAT64, Dtype, is_inexact, kind, working_dtype
from ndwire.ops.record import Op, Reads
from ndwire.ops.spec import Shape, invalid
from ndwire.wire.tensors import Array

_SCALAR_DTYPES = {each: np.dtype(each) for each in (bool, int, float, complex)}


def session_for(arguments: Sequence[object]) -> Session:
    """That of the first remote array, or else that of the ambient client."""
    for argument in arguments:
        if isinstance(argument, RemoteArray):
            return argument._value.session
    return ambient().session(Deadline())


def to_source(session: Session, argument: Any, name: str) -> Source:
    """A remote array's value, a weak scalar, or a local array put on the server."""
    if isinstance(argument, RemoteArray):
        return argument._value
    dtype = _SCALAR_DTYPES.get(type(argument))
    if dtype is not None and (dtype.kind != "i" or abs(argument) < 2**63):
        return Scalar(argument, dtype)
    array, spec = to_operand(argument, name)
    return Scalar(array.item(), spec.dtype) if spec.weak else session.put(array, spec, Deadline())


def _apply(op: Op, arguments: Sequence[Any], attrs: Mapping[str, object]) -> list[Value]:
    session = session_for(arguments)
    inputs: list[Source | None] = []
    for port, argument in zip(op.inputs, arguments, strict=False):
        try:
            if argument is None:
                inputs.append(None)
            elif port.reads is Reads.ELEMENTS or isinstance(argument, RemoteArray):
                inputs.append(to_source(session, argument, port.name))
            else:
                # It only gives a shape, so it need not travel.
                array, spec = to_operand(argument, port.name)
                inputs.append(stand_in := Value(spec, session))
                stand_in.copy = array
        except Error as cause:
            raise within(op.name, cause) from None
    return recording.apply(session, op, inputs, attrs)


def op(name: str, /, *inputs: Any, **named: Any) -> Any:
    """Any op of the catalogue, on remote arrays. It does not wait.

    Arguments are as for `Client.call`, and local arrays among them are put on the server. The
    result is a remote array, or a named tuple of them.
    """
    record = find_op(name)
    given, attrs = split_arguments(record, inputs, named)
    values = _apply(record, [given.get(port) for port in record.input_names], attrs)
    arrays = tuple(RemoteArray(recording.strong(value, values[0].session)) for value in values)
    return arrays[0] if len(arrays) == 1 else named_outputs(record.output_names, arrays)


def _operator(name: str, reflected: bool = False) -> Callable[["RemoteArray", Any], "RemoteArray"]:
    record = find_op(name)

    def method(self: "RemoteArray", other: Any) -> "RemoteArray":
        return RemoteArray(_apply(record, (other, self) if reflected else (self, other), {})[0])

    return method


def _in_place(name: str) -> Callable[["RemoteArray", Any], "RemoteArray"]:
    compute = _operator(name)

    def method(self: "RemoteArray", other: Any) -> "RemoteArray":
        result = compute(self, other)
        if not self._value.spec.weak:
            if recording.current.trace not in (None, self._value.tape):
                raise invalid(
                    f"{caller()}: a program can change in place only its arguments and its own "
                    "results; pass this array in, or write `x = x + y`"
                )
            # NumPy's "same kind" rule.
            narrows = "buifc".index(kind(result.dtype)) > "buifc".index(kind(self.dtype))
            if result.shape != self.shape or narrows:
                raise invalid(
                    f"{name}: a result of {result._value.spec} cannot replace {self._value.spec}"
                )
            self._value = result.astype(self.dtype)._value
            return self
        # A traced Python float is as immutable as a plain one.
        return result

    return method


class RemoteArray:
    """An array on a server, from `Client.put` or from ops on other remote arrays.

    Its shape and dtype are always known. Only reading its elements waits. Values are immutable:
    `x += 1` rebinds this one object, and nothing made from it earlier changes.
    """

    __slots__ = ("__weakref__", "_value")
    # Makes NumPy leave `ndarray + remote` to the reflected operators below.
    __array_priority__ = 1000

    def __init__(self, value: Value) -> None:
        self._value = value

    @property
    def shape(self) -> Shape:
        return self._value.spec.shape

    @property
    def dtype(self) -> Dtype:
        return self._value.spec.dtype

    @property
    def ndim(self) -> int:
        return self._value.spec.ndim

    @property
    def size(self) -> int:
        return self._value.spec.size

    @property
    def nbytes(self) -> int:
        return self._value.spec.nbytes

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a 0-d array has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<ndwire.RemoteArray {self._value.spec}>"

    def __copy__(self) -> "RemoteArray":
        return RemoteArray(self._value)

    def __deepcopy__(self, memo: object) -> "RemoteArray":
        return RemoteArray(self._value)

    def __reduce__(self) -> Any:
        raise TypeError("a remote array cannot be pickled; pickle its .numpy() instead")

    def wait(self, timeout: float | None = None) -> Self:
        """Waits until it is computed, without fetching it. Raises if that failed."""
        recording.require_elements([self._value]).wait([self._value], Deadline(timeout))
        return self

    def numpy(self, timeout: float | None = None) -> Array:
        """Waits, and returns the elements as a new NumPy array."""
        return recording.read([self._value], Deadline(timeout))[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise InvalidArgument("a remote array cannot become a NumPy array without a copy")
        if any(self._value.spec in each.varying for each in tuple(self._value.session.histories)):
            raise error(
                "NO_GRADIENT",
                f"{caller()}: NumPy would cut this array off from its gradient; use ops on remote "
                "arrays, or .numpy() if it is meant as a constant",
            )
        return np.asarray(self.numpy(), dtype)

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def item(self) -> Any:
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

    def __eq__(self, other: object) -> bool:
        # Python's default would answer by identity, which reads as a comparison of elements.
        raise TypeError("remote arrays cannot be compared; compare their .numpy() instead")

    __add__, __radd__, __iadd__ = _operator("add"), _operator("add", True), _in_place("add")
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __isub__ = _in_place("subtract")
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __imul__ = _in_place("multiply")
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __itruediv__ = _in_place("divide")
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __imatmul__ = _in_place("matmul")

    def _unary(self, name: str, **attrs: object) -> "RemoteArray":
        return RemoteArray(_apply(find_op(name), (self,), attrs)[0])

    def __neg__(self) -> "RemoteArray":
        return self._unary("negative")

    @property
    def real(self) -> "RemoteArray":
        return self._unary("real")

    def conj(self) -> "RemoteArray":
        return self._unary("conj")

    def astype(self, dtype: Any) -> "RemoteArray":
        if self.dtype == dtype and not self._value.spec.weak:
            return RemoteArray(self._value)
        return self._unary("astype", dtype=dtype)

    def reshape(self, *shape: int | Sequence[int]) -> "RemoteArray":
        """As in NumPy, so a 0 is a plain zero, unlike in the op."""
        sizes = find_op("reshape").coerce({"shape": shape[0] if len(shape) == 1 else shape})
        if self.size and 0 in sizes.get("shape", ()):
            raise invalid(f"reshape: x of shape {list(self.shape)} cannot take an empty shape")
        return self._unary("reshape", **sizes)

    def transpose(self, *axes: int | Sequence[int]) -> "RemoteArray":
        order = (axes[0] if len(axes) == 1 else axes) if axes else range(self.ndim)[::-1]
        return self._unary("permute_dims", axes=order)

    @property
    def T(self) -> "RemoteArray":
        return self.transpose()

    @property
    def mT(self) -> "RemoteArray":
        if self.ndim < 2:
            raise invalid(f"mT needs at least 2 axes, but the shape is {list(self.shape)}")
        return self.transpose((*range(self.ndim - 2), -1, -2))

    def sum(
        self, axis: int | Sequence[int] | None = None, dtype: Any = None, *, keepdims: bool = False
    ) -> "RemoteArray":
        return self._unary("sum", axis=axis, dtype=dtype, keepdims=keepdims)

    def mean(
        self, axis: int | Sequence[int] | None = None, *, keepdims: bool = False
    ) -> "RemoteArray":
        dtype = self.dtype if is_inexact(self.dtype) else FLOAT64
        total = self.sum(axis, working_dtype(dtype), keepdims=keepdims)
        return (total / (self.size // max(total.size, 1))).astype(dtype)
