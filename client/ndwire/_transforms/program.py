"""Functions that are traced once, and then run by the hash of their graph."""

from collections import Counter
from collections.abc import Callable, Hashable
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple, ParamSpec, TypeAlias

import numpy as np

from ndwire._arrays import recording
from ndwire._arrays.array import RemoteArray
from ndwire._arrays.operands import session_for, to_source
from ndwire._arrays.recording import current
from ndwire._arrays.session import Session
from ndwire._arrays.values import Source
from ndwire._cache import SizedCache
from ndwire._transforms.bindings import Bindings
from ndwire._transforms.signatures import Call, Fixed, is_run_time, name_leaves, value_key
from ndwire._transforms.snapshots import Snapshot
from ndwire._transforms.tracing import Output, Traced, replay, trace
from ndwire._transforms.transforms import Transformed, refuse_cycles
from ndwire._transforms.trees import unflatten, unwrap
from ndwire.errors import Error, InvalidArgument, within
from ndwire.ops.spec import invalid

Arguments = ParamSpec("Arguments")

_Key: TypeAlias = tuple[Any, ...]
"""A session, and then a signature."""

_CACHE_BYTES = 64 << 20
# Each call returns these anew, since its caller may change them.
_COPIED = frozenset({np.ndarray, set, bytearray})


class _Entry(NamedTuple):
    """A trace, and what must be as it was for the trace to hold."""

    traced: Traced
    bindings: Bindings
    snapshots: list[Snapshot]
    """Of the objects among the arguments."""
    results: list[tuple[Any, Snapshot]]
    """The objects that it returns."""

    def holds_for(self, call: Call) -> bool:
        if call.snapshots and not all(map(Snapshot.matches, self.snapshots, call.snapshots)):
            return False
        if self.results and not all(old.matches(Snapshot(x)) for x, old in self.results):
            return False
        return self.bindings.are_current()


def program(f: Callable[Arguments, Any]) -> Callable[Arguments, Any]:
    """Traces f once for each signature of its arguments. Later calls send only ids.

    Arrays and Python floats, also inside containers, are run-time inputs, as are the arrays in a
    dataclass. Anything else is part of the signature, with all that it holds, so f is traced again
    when that changes, or when a variable that it reads is rebound. The arrays and objects that f
    closes over are fixed when it is traced.
    """
    return _Program(f)


class _Program(Transformed):
    __slots__ = ("_fixed", "_has_state", "_traces")

    def __init__(self, f: Callable[..., Any]) -> None:
        super().__init__(program, f)
        self._traces: SizedCache[_Key, _Entry] = SizedCache(_CACHE_BYTES)
        self._fixed: SizedCache[Hashable, int] = SizedCache(1 << 20)
        """By the layout of their arguments, the calls that need more than `Fixed.NOTHING`."""
        while isinstance(f, Transformed):
            f = f.f
        # A bound method, a partial or a callable object brings arguments of its own.
        self._has_state = not isinstance(f, FunctionType | BuiltinFunctionType)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            call = Call((args, kwargs), 0)
        except RecursionError:
            refuse_cycles(self.f, args, kwargs)
            call = Call((args, kwargs), Fixed.RECORDS)
        if self._fixed.size and (fixed := self._fixed.get(call.layout)):
            call = Call(call.arguments, fixed)
        return self._run(call)

    def _run(self, call: Call, layout: Hashable = None) -> Any:
        """`layout` is that of the first attempt, if this is a later one."""
        if self._has_state:
            call.watch(self.f)
        held = [array for each in call.snapshots for array in each.arrays] if call.objects else []
        if held and current.trace:
            # They may be the enclosing program's, which a graph of this one's cannot capture.
            return self.f(*call.arguments[0], **call.arguments[1])
        session = session_for(call.inputs + held)
        try:
            sources: list[Source] = []
            parts = [session, *call.key]
            for argument in call.inputs:
                if type(argument) is RemoteArray:
                    source: Source = argument._value
                    recording.check_usable(argument._value, session)
                else:
                    source = self._send(call, len(sources), session)
                sources.append(source)
                parts += type(source.spec), source.spec.form
            entry = self._traces.get(key := tuple(parts))
            is_known = entry and entry.holds_for(call)
            traced = entry.traced if entry and is_known else self._trace(call, key, sources)
        except Exception as cause:
            is_transient = isinstance(cause, Error) and not isinstance(cause, InvalidArgument)
            if is_transient or call.has_changed() or not (retry := call.with_more_fixed()):
                raise
        else:
            if layout:
                self._fixed.put(layout, call.fixed, 256 * (1 + len(call.leaves)))
            return self._execute(traced, call, session, sources, held)
        return self._run(retry, layout or Call(call.arguments, 0).layout)

    def _send(self, call: Call, index: int, session: Session) -> Source:
        """The source for a local input."""
        try:
            return to_source(session, call.inputs[index], "")
        except InvalidArgument as cause:
            raise within(self._name(call, index), cause) from None

    def _trace(self, call: Call, key: _Key, sources: list[Source]) -> Traced:
        """Traces f, and keeps the trace if running it again would do all that f does."""
        session = key[0]
        self._traces.discard(key)
        self._forget_unusable()
        reached = [each for snapshot in call.snapshots for each in snapshot.objects]
        bindings = Bindings([self.f, *call.objects, *reached])
        traced = trace(
            self.f, session, call.structure, call.leaves, sources, call.select, call.objects
        )
        # What is being differentiated is new in each call, so fixing it would give zeros.
        captured = [source.spec for source in traced.captured]
        is_constant = all(each.dependent.isdisjoint(captured) for each in tuple(session.histories))
        if is_constant and not traced.stored and not call.has_changed():
            bindings.forget_rebound()
            leaves = [unwrap(leaf) for leaf in traced.leaves if leaf is not Output]
            shared = [x for x in leaves if not value_key(x) and type(x) not in _COPIED]
            entry = _Entry(traced, bindings, call.snapshots, [(x, Snapshot(x)) for x in shared])
            local_bytes = sum(x.nbytes for x in leaves if type(x) is np.ndarray)
            self._traces.put(key, entry, traced.size + local_bytes)
        return traced

    def _forget_unusable(self) -> None:
        """Drops the traces of sessions that have ended, and of objects that are gone."""
        for key, entry in self._traces.items():
            if key[0].stream.ended or any(each.is_orphan for each in entry.snapshots):
                self._traces.discard(key)

    def _execute(
        self,
        traced: Traced,
        call: Call,
        session: Session,
        sources: list[Source],
        held: list[RemoteArray],
    ) -> Any:
        failure = traced.failure
        if traced.updated or traced.stored:
            failure = failure or self._lost_update(traced, call, held)
            if failure and not traced.stored:
                raise failure
        sources += traced.captured
        if current.trace or session.histories:
            values = iter(replay(traced, session, sources))
        else:
            values = iter(session.run(traced.definition, sources, traced.outputs))
        results = [RemoteArray(next(values)) if x is Output else _fresh(x) for x in traced.leaves]
        for index in traced.updated:
            value = next(values)
            if not failure:
                call.inputs[index]._value = value
        for array in traced.stored:
            array._value = next(values)
        if failure:
            raise failure
        return unflatten(traced.structure, iter(results))

    def _lost_update(self, traced: Traced, call: Call, held: list[RemoteArray]) -> Error | None:
        """The error for a change in place that would not be seen wherever it should."""
        uses = Counter(map(id, call.inputs + held))
        changed, stored = set(traced.updated), set(map(id, traced.stored))
        for index, argument in enumerate(call.inputs):
            if index in changed or id(argument) in stored:
                if uses[id(argument)] > 1:
                    return invalid(
                        "a program cannot change in place an array that is passed twice, as in "
                        + self._name(call, index)
                    )
                if not isinstance(argument, RemoteArray):
                    return invalid(
                        "a program cannot change a local array in place, as in "
                        f"{self._name(call, index)}; put it first"
                    )
        return None

    def _name(self, call: Call, index: int) -> str:
        """That of the argument which holds an input."""
        names = zip(name_leaves(self.f, call.structure), call.leaves, strict=True)
        return [name for name, leaf in names if is_run_time(leaf)][index]


def _fresh(leaf: Any) -> Any:
    value = unwrap(leaf)
    return value.copy() if type(value) in _COPIED else value
