"""Converts between programs' objects, our arrays and the values that ops take."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ndwire._arguments import to_operand
from ndwire._arrays import recording
from ndwire._arrays.connection import any_connection
from ndwire._arrays.operands import ValueHolder, apply_op
from ndwire._arrays.recording import current
from ndwire._arrays.session import Session
from ndwire._arrays.values import Value
from ndwire._deadline import Deadline
from ndwire.errors import Unavailable
from ndwire.numpy._array import ndarray
from ndwire.numpy._flat import flatiter
from ndwire.numpy._layout import is_contiguous, memory_order, result_order
from ndwire.numpy._registry import NotNumeric
from ndwire.numpy._scalar import scalar
from ndwire.ops import CATALOGUE
from ndwire.ops.dtypes import Dtype
from ndwire.ops.spec import Shape
from ndwire.wire.tensors import Array, is_supported

_NUMBERS = frozenset({bool, int, float, complex})
# Joining at most this many arrays in one step keeps each graph of a long list small.
_MAX_JOINED = 256


def default_session() -> Session:
    """Returns the session for new arrays: the running call's, or else the ambient client's."""
    try:
        return current.session or any_connection().session(Deadline())
    except Unavailable as cause:
        raise Unavailable(
            f"ndwire.numpy needs a server: run `ndwire serve`, set NDWIRE_ADDRESS to one that is "
            f"running, or put the program inside `with ndwire.local():` ({cause})",
            cause.reason,
        ) from None


def numeric(dtype: Any) -> Dtype:
    """Converts a `dtype` argument. One that the server lacks makes the whole call run locally."""
    found: Dtype = np.dtype(dtype)
    if not (found.isnative and is_supported(found)):
        raise NotNumeric
    return found


def upload(local: Array, session: Session | None = None) -> ndarray:
    """Copies a NumPy array to the server, and keeps the order of its axes in memory."""
    order = memory_order(local.shape, tuple(n // (local.itemsize or 1) for n in local.strides))
    if not is_supported(local.dtype):
        raise NotNumeric
    elements, spec = to_operand(local.transpose(order), "an array")
    if trace := current.trace:
        trace.uploaded_bytes += spec.nbytes
    array = ndarray._of((session or default_session()).put(elements, spec, Deadline()))
    if array._cell.is_small:
        array._cell.mirror = elements.astype(spec.dtype, order="C").reshape(-1)
    strides = dict(zip(order, array._strides, strict=True))
    array._shape, array._strides = local.shape, tuple(map(strides.__getitem__, range(local.ndim)))
    return array


def holds_remote(nested: Any) -> bool:
    """Says whether an object is remote, or is lists and tuples with something remote inside."""
    if not isinstance(nested, list | tuple):
        return isinstance(nested, ValueHolder | flatiter)
    return not _NUMBERS.issuperset(map(type, nested)) and any(map(holds_remote, nested))


def as_array(x: Any, dtype: Any = None) -> ndarray:
    """Converts any array-like to an `ndarray`, as `asarray` does. A local one is uploaded."""
    if type(x) is ndarray and (dtype is None or dtype is x._dtype):
        return x
    dtype = None if dtype is None else numeric(dtype)
    if type(x) is ndarray:
        array = x
    elif type(x) is scalar and x._known is not None:
        return upload(np.asarray(x._known, dtype), x._session)
    elif isinstance(x, ValueHolder):
        array = ndarray._of(recording.strong(x._value, x._value.session))
    elif type(x) is flatiter:
        array = x.copy()
    elif holds_remote(x):
        return _stacked(x, dtype)
    else:
        return upload(np.asarray(x, dtype))
    if dtype is None or dtype == array._dtype:
        return array
    return ndarray._of(cast(array._value, dtype), memory_order(array._shape, array._strides))


def as_operand(x: Any) -> Any:
    """Converts an array-like as `as_array` does, but leaves a scalar, whose number may be known."""
    return x if type(x) is ndarray or type(x) is scalar else as_array(x)


def _stacked(items: Sequence[Any], dtype: Dtype | None) -> ndarray:
    """Joins a list that has remote items along a new first axis."""
    known = [x._known if type(x) is scalar and x._known is not None else x for x in items]
    if not holds_remote(known):
        return upload(np.asarray(known, dtype))
    remote = [x if type(x) is scalar else as_array(x, dtype) for x in known if holds_remote(x)]
    with recording.scope(remote[0]._storage._value.session, current.trace):
        supply = iter(remote)
        parts = [next(supply) if holds_remote(x) else as_array(x, dtype) for x in known]
    if len({part.shape for part in parts}) > 1:
        raise ValueError(
            "setting an array element with a sequence. "
            "The requested array has an inhomogeneous shape after 1 dimensions."
        )
    dtype = dtype or np.result_type(*{part.dtype for part in parts})
    return joined([ndarray._of(cast(part._value, dtype)) for part in parts], 0, "stack")


def joined(parts: Sequence[ndarray], axis: int, name: str = "concat") -> ndarray:
    """Joins any number of arrays by the op `concat` or `stack`, into a new row-major one."""
    starts = range(0, len(parts), _MAX_JOINED)
    groups: list[ndarray] = [op(name, *parts[i : i + _MAX_JOINED], axis=axis) for i in starts]
    return groups[0] if len(groups) == 1 else joined(groups, axis)


def cast(value: Value, dtype: Dtype) -> Value:
    """Converts a value to a dtype. As in NumPy, dropping imaginary parts gives a warning."""
    if value.like.dtype.kind == "c" and dtype.kind not in "cb":
        message = "Casting complex values to real discards the imaginary part"
        warnings.warn(message, np.exceptions.ComplexWarning, stacklevel=4)
        value = recording.apply(value.session, CATALOGUE["real"], [value], {})[0]
    if value.like.dtype == dtype and not value.like.weak:
        return value
    return recording.apply(value.session, CATALOGUE["astype"], [value], {"dtype": dtype})[0]


def op(name: str, /, *inputs: Any, **attrs: object) -> Any:
    """Records an op of the catalogue, and gives a new row-major array for each of its outputs.

    Its inputs are arrays or Python numbers, and promote by the op's rules. One output comes alone,
    and several as a tuple. A 0-d result is an array too: `result` makes it a scalar.
    """
    has_remote = ndarray in map(type, inputs) or any(isinstance(x, ValueHolder) for x in inputs)
    values = apply_op(CATALOGUE[name], inputs, attrs, None if has_remote else default_session())
    arrays = [ndarray._of(recording.strong(value, value.session)) for value in values]
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def apply(name: str, /, *inputs: Any, label: str = "", **attrs: object) -> Value:
    """Records an op with one output, as `op` does, on a value and further values or numbers."""
    found = CATALOGUE[name].taking(len(inputs))
    return recording.apply(inputs[0].session, found, inputs, attrs, label)[0]


def result(array: Any, out: Any = None, casting: Any = "same_kind") -> Any:
    """Finishes a function as NumPy does: it fills and returns `out`, or makes 0-d a scalar."""
    if out is None:
        return scalar._of(array._value) if type(array) is ndarray and not array._shape else array
    if type(out) is not ndarray and not isinstance(out, np.ndarray):
        raise TypeError("output must be an array")
    if out.shape != array.shape:
        raise ValueError(f"out has the shape {out.shape}, but the result has {array.shape}")
    if not np.can_cast(array.dtype, out.dtype, casting):
        raise TypeError(
            f"Cannot cast from {array.dtype!r} to {out.dtype!r} by the rule {casting!r}"
        )
    out[...] = array if type(out) is ndarray else np.asarray(array)
    return out


def order_like(*operands: Any) -> Shape | None:
    """Gives the memory order of an elementwise result of the operands, or None for row-major."""
    for x in operands:
        if type(x) is ndarray and len(x._shape) > 1 and not is_contiguous(x._shape, x._strides):
            return result_order(*[(a._shape, a._strides) for a in operands if type(a) is ndarray])
    return None


def with_order(array: ndarray, order: Shape | None) -> ndarray:
    """Gives a new array of the same elements, whose axes count as lying in that order in memory."""
    return ndarray._of(array._value, order)


def known(x: Any) -> Any:
    """Returns an argument's elements if that needs no round trip, and otherwise None."""
    if type(x) is ndarray:
        return x._peek()
    if type(x) is scalar:
        return x._known
    return None if holds_remote(x) else np.asarray(x)


def holds_anywhere(test: Callable[[Any], Any], x: Any) -> bool:
    """Looks for a bad element. In a traced program, one that is not known here goes unseen."""
    if (local := known(x)) is not None:
        return bool(np.any(test(local)))
    return not is_tracing() and bool(test(x).any())


def is_tracing() -> bool:
    """Says whether a program is being traced, so that computed elements cannot be read."""
    return current.trace is not None
