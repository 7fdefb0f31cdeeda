"""Converts a caller's arrays and numbers to sources, and records ops on them."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from ndwire._arguments import to_operand
from ndwire._arrays import recording
from ndwire._arrays.connection import default_connection
from ndwire._arrays.session import Session
from ndwire._arrays.values import NUMBER_FORMS, Input, Scalar, Source, Value
from ndwire._deadline import Deadline
from ndwire.errors import Error, within
from ndwire.ops.dtypes import FLOAT32, FLOAT64, INT64, Dtype, is_inexact
from ndwire.ops.record import Op, Reads
from ndwire.ops.spec import Shape

_ELEMENTS = Reads.ELEMENTS
_HOLDING: dict[type, tuple[Dtype, ...]] = {float: (FLOAT64, FLOAT32), int: (FLOAT64, INT64)}


class ValueHolder:
    """A mutable reference to an immutable `Value`: the base of both array types."""

    __slots__ = ("__weakref__", "_value")

    def __init__(self, value: Value) -> None:
        self._value = value

    if TYPE_CHECKING:

        @property
        def shape(self) -> Shape: ...
        @property
        def dtype(self) -> Dtype: ...
        @property
        def ndim(self) -> int: ...
        @property
        def size(self) -> int: ...
        @property
        def device(self) -> Any: ...

    @classmethod
    def _of(cls, value: Value) -> Self:
        """Makes an array of this type that holds the value."""
        return cls(value)

    @classmethod
    def _result(cls, value: Value) -> "ValueHolder":
        """Makes what a function of this type's library gives, which may be a scalar."""
        return cls(value)

    def _alias(self) -> Self:
        """Returns an array that follows writes to this one, whatever shape this one is given."""
        return self

    @property
    def _storage(self) -> "ValueHolder":
        """The holder whose value is replaced when this array is written to. Views share one."""
        return self

    @property
    def _window(self) -> Hashable:
        """Which part of its storage this array is."""
        return None


def session_for(arguments: Sequence[object]) -> Session:
    """Chooses the session that an op on these arguments runs in.

    It is that of the first remote array, or else of the enclosing `program` or `grad`, or else of
    the default connection.
    """
    for argument in arguments:
        if isinstance(argument, ValueHolder):
            return argument._storage._value.session
    return recording.current.session or default_connection().session(Deadline())


def is_plain_number(argument: Any) -> bool:
    """Says whether it is a Python number that an op can be given as it is."""
    kind = type(argument)
    return kind in NUMBER_FORMS and (kind is not int or -(2**63) < argument < 2**63)


def is_held_by(argument: Any, dtype: Dtype) -> bool:
    """Says whether it is a plain number that can be assigned to that dtype without a check."""
    return dtype in _HOLDING.get(type(argument), ()) and is_plain_number(argument)


def plain_source(argument: Any) -> Source | None:
    """Converts a remote array or a Python number to a source. Returns None for anything else."""
    if isinstance(argument, ValueHolder):
        return argument._value
    if not is_plain_number(argument):
        return None
    return Scalar(argument, NUMBER_FORMS[type(argument)].dtype)


def to_source(session: Session, argument: Any, name: str) -> Source:
    """Converts any operand to a source. A local array is put on the server."""
    if source := plain_source(argument):
        return source
    array, spec = to_operand(argument, name)
    if spec.weak:
        return Scalar(array.item(), spec.dtype)
    if trace := recording.current.trace:
        trace.uploaded_bytes += spec.nbytes
    return session.put(array, spec, Deadline())


def apply_op(
    op: Op, arguments: Sequence[Any], attrs: Mapping[str, object], session: Session | None = None
) -> list[Value]:
    """Records an op on a caller's arguments, and returns its outputs.

    The arguments are the op's first inputs, in order, with None for one that is left out.
    """
    session = session or session_for(arguments)
    op = op.taking(len(arguments))
    inputs: list[Input] = []
    for port, argument in zip(op.inputs, arguments, strict=False):
        try:
            if isinstance(argument, ValueHolder):
                inputs.append(argument._value)
            elif argument is None or (is_plain_number(argument) and port.reads is _ELEMENTS):
                inputs.append(argument)
            elif port.reads is _ELEMENTS:
                inputs.append(
                    to_source(session, _huge_int_as_float(argument, arguments), port.name)
                )
            else:
                # The op takes only a shape from this input, so it is not sent.
                array, spec = to_operand(argument, port.name)
                inputs.append(placeholder := Value(spec, session))
                placeholder.local_copy = array
        except Error as cause:
            raise within(op.name, cause) from None
    return recording.apply(session, op, inputs, attrs)


def _huge_int_as_float(argument: Any, others: Sequence[Any]) -> Any:
    """Converts an int that fits no integer dtype to a float, if another operand is inexact."""
    if type(argument) is int and 64 <= argument.bit_length() < 1024:
        specs = [other._value.like for other in others if isinstance(other, ValueHolder)]
        if any(is_inexact(spec.dtype) for spec in specs):
            return float(argument)
    return argument
