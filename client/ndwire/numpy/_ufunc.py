"""`ufunc`: NumPy's rules for dtypes, `out` and `where`, around one computation on the server."""

import operator
from bisect import bisect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ndwire._arrays import recording
from ndwire._arrays.labels import caller
from ndwire._arrays.operands import ValueHolder
from ndwire._arrays.recording import current, record, resolved
from ndwire._arrays.session import Session
from ndwire._arrays.values import Input, Value
from ndwire._cache import SizedCache
from ndwire.graph.builder import Call
from ndwire.numpy._array import ndarray, owning
from ndwire.numpy._cell import WRITING, number_source
from ndwire.numpy._convert import as_array, cast, holds_remote, order_like
from ndwire.numpy._dispatch import (
    RECOVERABLE,
    call,
    call_foreign,
    counterpart,
    fallback,
    has_foreign,
    is_foreign,
    recover,
    to_local,
)
from ndwire.numpy._errstate import REQUESTS, report
from ndwire.numpy._masks import WATCHING, deferred_result, update_deferred
from ndwire.numpy._operators import PLAIN
from ndwire.numpy._registry import SERVER, NotNumeric
from ndwire.numpy._scalar import scalar
from ndwire.numpy._ufunc_arguments import (
    deliver,
    is_beyond,
    is_remote,
    kinds_of,
    result_axes,
    session_of,
    to_operand,
    weak_operand,
)
from ndwire.ops import CATALOGUE
from ndwire.ops.dtypes import BOOL, Dtype, promote
from ndwire.ops.record import Op, Primitive
from ndwire.ops.spec import Shape, invalid
from ndwire.wire.tensors import is_supported

Computation = str | Callable[..., Any]
"""An op's name, or a function that takes an `ndarray` of the loop's dtype for each operand."""

_COMPARISONS = np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal
_MATRIX_OPERATORS: dict[np.ufunc, Callable[[Any, Any], Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
}
# Integers between two neighbours here fit the same dtypes.
_INTEGER_LIMITS = sorted(
    [0, *(n for bits in (8, 16, 32) for n in (-1 << bits - 1, 1 << bits - 1, 1 << bits))]
)
# For a ufunc and operands that needed no converting: the call that it came to, and its result's
# strides. A repeat then skips NumPy's rules.
_SHORTCUTS: SizedCache[Hashable, tuple[Call, Shape]] = SizedCache(1 << 14)

PLAIN.update((ndarray, scalar))


class _Loop(NamedTuple):
    """How a ufunc runs for operands of certain dtypes."""

    inputs: tuple[Dtype, ...]
    outputs: tuple[Dtype, ...]
    compute: Op | Callable[..., Any]


class ufunc:
    """The counterpart of one of NumPy's ufuncs.

    NumPy chooses the loop, which is the dtypes that the operands are converted to and that the
    results have. `compute` then does the work. `by_kind` may give another computation for loops
    whose first operand is of some kinds, as in `b="logical_or"`.
    """

    def __init__(self, reference: np.ufunc, compute: Computation, **by_kind: Computation) -> None:
        self._reference, self._compute, self._by_kind = reference, compute, by_kind
        self._loops: dict[tuple[Any, ...], _Loop] = {}
        self.nin, self.nout = reference.nin, reference.nout
        self._is_binary = reference.nin == 2 and not reference.signature
        self.__name__, self.__doc__ = reference.__name__, reference.__doc__
        SERVER[reference] = self

    def __getattr__(self, name: str) -> Any:
        """Gives NumPy's attributes, and the methods that `@implements(np.ufunc.name)` registers."""
        found = getattr(self._reference, name)
        if name not in ("reduce", "accumulate", "reduceat", "at"):
            return found
        if not (method := SERVER.get(getattr(np.ufunc, name))):
            return fallback(found)

        def bound(*args: Any, **kwargs: Any) -> Any:
            is_local = name == "at" and args and isinstance(args[0], np.ndarray)
            if is_local or has_foreign((*args, *kwargs.values())):
                return call_foreign(found, args, kwargs)
            return call(found, lambda *a, **k: method.__wrapped__(self, *a, **k), args, kwargs)

        return bound

    def __repr__(self) -> str:
        return repr(self._reference)

    def __reduce__(self) -> tuple[Any, ...]:
        return counterpart, (self._reference,)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ufunc

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and len(args) == self.nin and PLAIN.issuperset(map(type, args)):
            return self.plain(args, caller())
        may_defer = WATCHING and not kwargs and len(args) == self.nin
        if may_defer and (deferred := deferred_result(self, args, caller())) is not None:
            return deferred
        out = kwargs.get("out")
        given = (*args, out) if len(kwargs) == 1 else args if not kwargs else ()
        if len(given) == self.nin + 1 and self.nout == 1 and PLAIN.issuperset(map(type, given)):
            *operands, into = given
            is_ready = type(into) is type(operands[0]) is ndarray and into._writeable
            if is_ready and self._fills(into, operands, caller()):
                return into
        if has_foreign((*args, *(out if type(out) is tuple else [out]))):
            return call_foreign(self._reference, args, kwargs)
        return call(self._reference, self._call, args, kwargs)

    def operate(self, first: Any, second: Any, other: Any) -> Any:
        """Applies an operator to `other`, which is not plain, and may handle it instead."""
        kind = type(other)
        if kind is not np.ndarray and not issubclass(kind, ValueHolder):
            # These take only NumPy's own arrays as arrays, and their `*` is not elementwise.
            is_matrix = isinstance(other, np.matrix) or kind.__module__.startswith("scipy.sparse.")
            if is_matrix and (apply := _MATRIX_OPERATORS.get(self._reference)):
                return apply(*to_local((first, second)))
            defers = is_foreign(other) or getattr(other, "__array_priority__", 0) > 0
            is_sequence = kind in (list, tuple, str) and scalar in (type(first), type(second))
            if (defers and other is second) or (is_sequence and self._reference is np.multiply):
                return NotImplemented
        return self(first, second)

    def operate_in_place(self, array: ndarray, other: Any, label: str) -> Any:
        """Applies an operator such as `+=`."""
        if type(other) in PLAIN and array._writeable:
            if WATCHING and update_deferred(self, array, other, label):
                return array
            if self._fills(array, (array, other), label):
                return array
        return self(array, np.asarray(other) if is_foreign(other) else other, out=array)

    def _fills(self, out: Any, operands: Sequence[Any], label: str) -> bool:
        """Writes a plain call's result to `out`, if it needs no converting. Says if it did."""
        with WRITING:
            new, shape, dtype = self.plain(operands, label), out._shape, out._dtype
            if type(new) is not ndarray or new._shape != shape or new._dtype != dtype:
                return False
            out._cell.write(out._offset, shape, out._strides, dtype, new._cell._value, label)
        return True

    def outer(self, first: Any, second: Any, /, **kwargs: Any) -> Any:
        if type(first) is type(second) is ndarray and self._is_binary and not kwargs:
            return self.plain((_outermost(first, second), second), caller())

        def apply(a: Any, b: Any, **options: Any) -> Any:
            if not self._is_binary:
                raise invalid("outer needs a binary ufunc")
            a, b = as_array(a), as_array(b)
            return self(_outermost(a, b), b, **options)

        return call(self._reference.outer, apply, (first, second), kwargs)

    def _call(
        self,
        *args: Any,
        out: Any = None,
        where: Any = True,
        casting: Any = "same_kind",
        order: Any = "K",
        dtype: Any = None,
        subok: bool = True,
        signature: Any = None,
    ) -> Any:
        """Runs a call that has any of NumPy's arguments."""
        if not self.nin <= len(args) <= self.nargs or (out is not None and args[self.nin :]):
            raise invalid("the number of arguments is wrong")
        operands = [to_operand(x) for x in args[: self.nin]]
        wants_array = out is ...
        given = args[self.nin :] or (out if type(out) is tuple else () if wants_array else (out,))
        outs = (*given, *[None] * (self.nout - len(given)))
        if not all(o is None or type(o) is ndarray or isinstance(o, np.ndarray) for o in outs):
            raise invalid("out must be an array")
        if dtype is not None:
            signature = (None,) * self.nin + (np.dtype(dtype),) * self.nout
        is_plain = signature is None and casting == "same_kind" and all(o is None for o in outs)
        if is_plain and where is True and not wants_array and order in ("K", "k", None):
            return self.plain(operands, caller())
        loop = self._loop(
            kinds_of(operands), [getattr(o, "dtype", None) for o in outs], signature, casting
        )
        if not holds_remote(operands):
            operands[0] = as_array(operands[0], loop.inputs[0])
        with WRITING:
            sources = [x._value if is_remote(x) else x for x in operands]
            results = [
                deliver(value, o, where, result_axes(order, value, operands), self.signature)
                for value, o in zip(
                    self._record(loop, operands, sources, caller()), outs, strict=True
                )
            ]
        results = [
            x[()] if o is None and not wants_array and not x.ndim else x
            for x, o in zip(results, outs, strict=True)
        ]
        return results[0] if self.nout == 1 else tuple(results)

    def plain(self, operands: Sequence[Any], label: str) -> Any:
        """Runs a call that has only operands, each an array, a scalar or a number."""
        if WATCHING and (deferred := deferred_result(self, operands, label)) is not None:
            return deferred
        key: tuple[Any, ...] = (self,)
        sources: list[Any] = []
        value: Any = None
        for x in operands:
            kind = type(x)
            if kind is ndarray:
                value = x._cell.operand(x._offset, x._shape, x._strides, x._dtype, label)
                sources.append(value)
                if type(value) is tuple:
                    key += value[0], x._strides
                    value = value[1]
                else:
                    key += value.like, x._strides
            elif kind is float or (kind is int and -(2**63) < x < 2**63):
                sources.append(x)
                key += kind, kind is int and bisect(_INTEGER_LIMITS, x)
            elif kind is np.float64 or (kind is scalar and type(x._known) is np.float64):
                sources.append(float(x))
                key += np.float64, None
            elif kind is np.complex128 or (kind is scalar and type(x._known) is np.complex128):
                sources.append(complex(x))
                key += np.complex128, None
            elif is_remote(x):
                sources.append(value := x._value)
                key += value.like, kind
            else:
                sources.append(x)
                key += kind is complex, None
        if (known := _SHORTCUTS.get(key)) and not REQUESTS:
            call, strides = known
            value = record(value.session, call, sources, label)[0]
            return owning(value, strides) if strides else scalar._of(value)
        try:
            return self._apply(operands, [resolved(x, label) for x in sources], key, label)
        except RECOVERABLE as cause:
            return recover(self._reference, operands, {}, cause)

    def _apply(self, operands: Sequence[Any], sources: list[Any], key: Hashable, label: str) -> Any:
        """Runs such a call by NumPy's rules, and keeps a shortcut under the key if there is one."""
        kinds = kinds_of(operands)
        if (loop := self._loops.get(kinds)) is None:
            loop = self._loops[kinds] = self._loop(kinds, [None] * self.nout, None, "same_kind")
        if Value not in map(type, sources):
            return self._apply_here(operands)
        pairs = zip(operands, sources, strict=True)
        inputs = [source if type(source) is Value else x for x, source in pairs]
        results = [
            ndarray._of(value, None if value.like.ndim < 2 else self._order_of(operands))
            if value.like.shape
            else scalar._of(value)
            for value in self._record(loop, operands, inputs, label)
        ]
        if self.nout > 1:
            return tuple(results)
        if found := _as_one_call(loop, sources, inputs):
            _SHORTCUTS.put(key, (found, getattr(results[0], "_strides", ())), 1)
        return results[0]

    def _order_of(self, operands: Sequence[Any]) -> Any:
        return None if self._reference.signature else order_like(*operands)

    def _apply_here(self, operands: Sequence[Any]) -> Any:
        """Applies NumPy's ufunc to numbers that are all known. Our scalars give our scalars."""
        found = self._reference(*[x._known if type(x) is scalar else x for x in operands])
        for x in operands:
            if type(x) is scalar and self.nout == 1:
                return scalar._of_number(found, x._session)
        return found

    def _loop(self, kinds: tuple[Any, ...], outs: list[Any], signature: Any, casting: Any) -> _Loop:
        options = {} if signature is None else {"signature": signature}
        dtypes = self._reference.resolve_dtypes((*kinds, *outs), casting=casting, **options)
        if all(kind is int for kind in kinds) and self._reference in _COMPARISONS:
            dtypes = np.dtype(int), np.dtype(int), BOOL
        if not all(map(is_supported, dtypes)):
            raise NotNumeric
        chosen = (each for letters, each in self._by_kind.items() if dtypes[0].kind in letters)
        compute = next(chosen, self._compute)
        found = CATALOGUE[compute] if isinstance(compute, str) else compute
        return _Loop(dtypes[: self.nin], dtypes[self.nin :], found)

    def _record(
        self, loop: _Loop, operands: Sequence[Any], sources: list[Any], label: str
    ) -> list[Value]:
        """Records the computation, and returns its results in the loop's dtypes.

        `sources` are the operands, with a value for each remote one. They are converted in place.
        """
        holder: Any = None
        is_exact = False
        for x, dtype in zip(sources, loop.inputs, strict=True):
            if type(x) is Value:
                holder = x
                is_exact = is_exact or (x.like.dtype == dtype and not x.like.weak)
        session = holder.session if holder else session_of(operands)
        for index, dtype in enumerate(loop.inputs):
            x = sources[index]
            if type(x) is not Value:
                if is_beyond(x, dtype):
                    return [self._beyond_range(sources, index, dtype, session)]
                sources[index] = weak_operand(x, dtype)
                if not is_exact or loop.inputs[0] != loop.inputs[-1]:
                    sources[index] = _cast(sources[index], dtype, session)
            elif x.like.dtype != dtype and not (is_exact and _widens(x, dtype, loop)):
                sources[index] = cast(x, dtype)
        if isinstance(loop.compute, Op):
            values = recording.apply(session, loop.compute, sources, {}, label)
        else:
            values = _compose(loop, sources, session)
        if REQUESTS:
            report(self._reference, operands, values)
        return [cast(value, dtype) for value, dtype in zip(values, loop.outputs, strict=True)]

    def _beyond_range(
        self, sources: list[Any], index: int, dtype: Dtype, session: Session
    ) -> Value:
        """Compares integers with a Python integer that their dtype cannot hold."""
        if self._reference not in _COMPARISONS:
            raise OverflowError(f"Python integer {sources[index]} out of bounds for {dtype}")
        answer = self._reference(
            *[x if i == index else dtype.type(0) for i, x in enumerate(sources)]
        )
        other = sources[1 - index]
        shape = other.like.shape if type(other) is Value else ()
        full = CATALOGUE["full"]
        return recording.apply(session, full, [number_source(answer)], {"shape": shape})[0]


def _outermost(a: ndarray, b: ndarray) -> ndarray:
    """Gives `a` a last axis of size 1 for each of b's."""
    return a._view(a._shape + (1,) * len(b._shape), a._strides + (0,) * len(b._shape))


def _widens(value: Value, dtype: Dtype, loop: _Loop) -> bool:
    """Says whether the op itself converts an operand to the loop's dtype, so no cast is needed."""
    same = isinstance(loop.compute, Op) and loop.inputs[0] == loop.inputs[-1]
    return same and promote((value.like.dtype, value.like.weak), (dtype, False)) == dtype


def _as_one_call(loop: _Loop, given: Sequence[Any], converted: Sequence[Any]) -> Call | None:
    """Gives the call that does all of a loop's work, if no operand or result was converted."""
    for x, y, dtype in zip(given, converted, loop.inputs, strict=True):
        is_same = type(y) is type(x) if type(x) in (float, complex) else x is y
        if not is_same or is_beyond(x, dtype):
            return None
    if not isinstance(loop.compute, Primitive):
        return None
    found = recording.prepare(loop.compute, given, {})
    return (
        found if found.outputs[0].dtype == loop.outputs[0] and not found.outputs[0].weak else None
    )


def _cast(source: Input, dtype: Dtype, session: Session) -> Value:
    return recording.apply(session, CATALOGUE["astype"], [source], {"dtype": dtype})[0]


def _compose(loop: _Loop, sources: list[Any], session: Session) -> list[Value]:
    """Runs a computation that is written on arrays."""
    arrays = [
        ndarray._of(_cast(x, dtype, session) if type(x) is not Value or x.like.weak else x)
        for x, dtype in zip(sources, loop.inputs, strict=True)
    ]
    with recording.scope(session, current.trace):
        found = loop.compute(*arrays)  # type: ignore[operator]
        return [as_array(x)._value for x in (found if type(found) is tuple else [found])]
