"""Functions that are traced once, and then run by the hash of their graph."""

from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import nullcontext, suppress
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple, ParamSpec, TypeAlias

import numpy as np

from ndwire._arrays import recording
from ndwire._arrays.array import RemoteArray
from ndwire._arrays.operands import ValueHolder, session_for, to_source
from ndwire._arrays.recording import current
from ndwire._arrays.session import Session
from ndwire._arrays.values import Source
from ndwire._cache import SizedCache
from ndwire._transforms.bindings import Bindings
from ndwire._transforms.signatures import FlatArguments, Static, is_run_time, name_leaves, value_key
from ndwire._transforms.snapshots import Snapshot
from ndwire._transforms.tracing import Output, Traced, replay, trace
from ndwire._transforms.transforms import Transformed, refuse_cycles
from ndwire._transforms.trees import unflatten, unwrap
from ndwire.errors import Error, InvalidArgument, within
from ndwire.ops.spec import invalid

Arguments = ParamSpec("Arguments")

_Key: TypeAlias = tuple[Any, ...]
"""The key of a trace: the session, followed by the parts of the signature."""

_CACHE_BYTES = 64 << 20
# A plain int, since every call uses it and an enum's member is slower to look up and to test.
_NOTHING_STATIC = Static.NOTHING.value
# Results of these types are copied for each call, since the caller may change them.
_COPIED = frozenset({np.ndarray, set, bytearray})


class _CachedTrace(NamedTuple):
    """A trace, with the state of the Python objects that it depends on."""

    traced: Traced
    bindings: Bindings
    snapshots: list[Snapshot]
    """One for each object among the arguments."""
    results: list[tuple[Any, Snapshot]]
    """The objects that f returned, each with its state at that time."""

    def is_valid_for(self, flat: FlatArguments) -> bool:
        """Returns whether the objects and variables are unchanged, so the trace can be reused."""
        if flat.snapshots and not all(map(Snapshot.matches, self.snapshots, flat.snapshots)):
            return False
        if self.results and not all(old.matches(Snapshot(x)) for x, old in self.results):
            return False
        versions = self.traced.versions
        if versions and any(cell.version != version for cell, version in versions.items()):
            return False
        return self.bindings.are_current()


def program(f: Callable[Arguments, Any]) -> Callable[Arguments, Any]:
    """Turns a function of remote arrays into one that runs as a single graph on the server.

    The first call traces f: it runs f on placeholders, and records the ops. Later calls skip the
    Python, and send only the graph's hash and the ids of its inputs.

    Arrays and Python floats are run-time inputs, also inside containers, as are the arrays in a
    dataclass. Their values may change from call to call. Their shapes and dtypes, and all other
    arguments, form the signature, and f is traced once for each signature.

    Example:
        @ndwire.program
        def decay(x, rate):
            return x - rate * x


        x = client.put(np.ones(2))
        for rate in (0.5, 0.25):  # traced once
            x = decay(x, rate)
        assert x.tolist() == [0.375, 0.375]

    While it is traced, f cannot read an array's elements, so it cannot branch on them. The arrays
    and objects that f closes over are fixed at that time. It is traced again if an object among its
    arguments changes, if a variable that it reads is rebound, or if an array of `ndwire.numpy` that
    it closes over is written to.
    """
    return _Program(f)


class _Program(Transformed):
    """The function that `program` returns: f, and a cache of its traces."""

    __slots__ = ("_has_state", "_static", "_traces")

    def __init__(self, f: Callable[..., Any]) -> None:
        super().__init__(program, f)
        self._traces: SizedCache[_Key, _CachedTrace] = SizedCache(_CACHE_BYTES)
        self._static: SizedCache[Hashable, int] = SizedCache(1 << 20)
        """The `Static` level that worked, by `type_key`, for calls that needed one."""
        while isinstance(f, Transformed):
            f = f.f
        # A bound method, a partial or a callable object brings arguments of its own.
        self._has_state = not isinstance(f, FunctionType | BuiltinFunctionType)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            flat = FlatArguments((args, kwargs), _NOTHING_STATIC)
        except RecursionError:
            refuse_cycles(self.f, args, kwargs)
            flat = FlatArguments((args, kwargs), Static.RECORDS)
        if self._static.size and (static := self._static.get(flat.type_key)):
            flat = FlatArguments(flat.arguments, static)
        if sizes := recording.ragged():
            # Its own trace cannot hold a size that elements decide, but the enclosing one can.
            held = (x._storage._value.spec for x in flat.inputs if isinstance(x, ValueHolder))
            if sizes.values.isdisjoint(held):
                with suppress(InvalidArgument, IndexError):
                    return self._run(flat)
            return self.f(*args, **kwargs)
        return self._run(flat)

    def _run(self, flat: FlatArguments, type_key: Hashable = None) -> Any:
        """Finds or makes the trace for the arguments, and runs it.

        If tracing fails, it tries again with more of the arguments static. `type_key` is then that
        of the first attempt, under which the level that works is remembered.
        """
        if self._has_state:
            flat.watch(self.f)
        nested = [array for each in flat.snapshots for array in each.arrays] if flat.objects else []
        if nested and current.trace:
            # The objects' arrays may be an outer program's placeholders, which this program's graph
            # cannot capture. So f is traced inline, as part of the outer one.
            return self.f(*flat.arguments[0], **flat.arguments[1])
        session = session_for(flat.inputs + nested)
        try:
            sources: list[Source] = []
            parts = [session, *flat.key]
            for argument in flat.inputs:
                if isinstance(argument, ValueHolder):
                    source: Source = (value := argument._value)
                    recording.check_usable(value, session)
                    parts.append(type(argument))
                else:
                    source = self._send(flat, len(sources), session)
                    parts.append(RemoteArray)
                sources.append(source)
                parts += type(source.spec), source.spec.form
            entry = self._traces.get(key := tuple(parts))
            is_known = entry and entry.is_valid_for(flat)
            traced = entry.traced if entry and is_known else self._trace(flat, key, sources)
        except Exception as cause:
            is_transient = isinstance(cause, Error) and not isinstance(cause, InvalidArgument)
            if is_transient or flat.has_changed() or not (retry := flat.with_more_static()):
                raise
        else:
            if type_key:
                self._static.put(type_key, flat.static, 256 * (1 + len(flat.leaves)))
            if traced.updated and not traced.stored and _writes_shared_memory(traced, flat, nested):
                return self.f(*flat.arguments[0], **flat.arguments[1])
            return self._execute(traced, flat, session, sources, nested)
        return self._run(retry, type_key or FlatArguments(flat.arguments, _NOTHING_STATIC).type_key)

    def _send(self, flat: FlatArguments, index: int, session: Session) -> Source:
        """Converts a local input to a source, and names its argument in any error."""
        try:
            return to_source(session, flat.inputs[index], "")
        except InvalidArgument as cause:
            raise within(self._name(flat, index), cause) from None

    def _trace(self, flat: FlatArguments, key: _Key, sources: list[Source]) -> Traced:
        """Traces f. The trace is cached unless f has effects that its graph would not repeat."""
        session = key[0]
        self._traces.discard(key)
        self._forget_unusable()
        reached = [each for snapshot in flat.snapshots for each in snapshot.objects]
        bindings = Bindings([self.f, *flat.objects, *reached])
        probe = session.transfers.transport.probe
        with probe.span("compile", "trace") if probe else nullcontext():
            traced = trace(
                self.f,
                session,
                structure=flat.structure,
                leaves=flat.leaves,
                sources=sources,
                record_filter=flat.record_filter,
                objects=flat.objects,
            )
        # A captured value that is being differentiated is new in each call. A cached trace would
        # keep the old one, and give a gradient of zero.
        captured = [source.spec for source in traced.captured]
        is_constant = all(
            each.dependent.isdisjoint(captured) for each in tuple(session.gradient_tapes)
        )
        # So is one that stands for an item under `vmap`.
        is_constant &= not any(isinstance(x.tape, recording.Trace) for x in traced.captured)
        if is_constant and not traced.stored and not flat.has_changed():
            bindings.forget_rebound()
            leaves = [unwrap(leaf) for leaf in traced.leaves if leaf is not Output]
            shared = [x for x in leaves if not value_key(x) and type(x) not in _COPIED]
            entry = _CachedTrace(
                traced=traced,
                bindings=bindings,
                snapshots=flat.snapshots,
                results=[(x, Snapshot(x)) for x in shared],
            )
            local_bytes = sum(x.nbytes for x in leaves if type(x) is np.ndarray)
            self._traces.put(key, entry, traced.size + local_bytes)
        return traced

    def _forget_unusable(self) -> None:
        """Drops the traces of sessions that have ended, and of objects that are gone."""
        for key, entry in self._traces.items():
            if key[0].stream.ended or any(each.is_collected for each in entry.snapshots):
                self._traces.discard(key)

    def _execute(
        self,
        traced: Traced,
        flat: FlatArguments,
        session: Session,
        sources: list[Source],
        nested: list[ValueHolder],
    ) -> Any:
        """Runs a trace on the sources, applies its in-place changes, and builds f's result."""
        failure = traced.failure
        if traced.updated or traced.stored:
            failure = failure or self._lost_update(traced, flat, nested)
            if failure and not traced.stored:
                raise failure
        sources += traced.captured
        if current.trace or session.gradient_tapes:
            values = iter(replay(traced, session, sources))
        else:
            values = iter(session.run(traced.definition, sources, traced.outputs))
        kinds = iter(traced.kinds)
        results = [
            next(kinds)._of(next(values)) if x is Output else _copy_if_mutable(x)
            for x in traced.leaves
        ]
        for index in traced.updated:
            value = next(values)
            if not failure:
                flat.inputs[index]._value = value
        for array in traced.stored:
            array._value = next(values)
        if failure:
            raise failure
        return unflatten(traced.structure, iter(results))

    def _lost_update(
        self, traced: Traced, flat: FlatArguments, nested: list[ValueHolder]
    ) -> Error | None:
        """Returns an error if the caller would miss one of f's in-place changes, or else None."""
        uses = _uses(flat, nested)
        changed, stored = set(traced.updated), set(map(id, traced.stored))
        for index, argument in enumerate(flat.inputs):
            if index in changed or _memory_id(argument) in stored:
                if uses[_memory_id(argument)] > 1:
                    return invalid(
                        "a program cannot change in place an array that is passed twice, as in "
                        + self._name(flat, index)
                    )
                if not isinstance(argument, ValueHolder):
                    return invalid(
                        "a program cannot change a local array in place, as in "
                        f"{self._name(flat, index)}; put it first"
                    )
        return None

    def _name(self, flat: FlatArguments, index: int) -> str:
        """Returns the name of the argument that holds the input at `index`."""
        names = zip(name_leaves(self.f, flat.structure), flat.leaves, strict=True)
        return [name for name, leaf in names if is_run_time(leaf)][index]


def _memory_id(argument: Any) -> int:
    return id(argument._storage if isinstance(argument, ValueHolder) else argument)


def _uses(flat: FlatArguments, nested: list[ValueHolder]) -> Counter[int]:
    return Counter(map(_memory_id, flat.inputs + nested))


def _writes_shared_memory(traced: Traced, flat: FlatArguments, nested: list[ValueHolder]) -> bool:
    """Says whether f writes to a view, and has another of the same array.

    The trace took them for separate arrays, so f then has to run as it is.
    """
    uses = _uses(flat, nested) + Counter(map(id, traced.versions))
    written = (flat.inputs[index] for index in traced.updated)
    return any(_memory_id(x) != id(x) and uses[_memory_id(x)] > 1 for x in written)


def _copy_if_mutable(leaf: Any) -> Any:
    value = unwrap(leaf)
    return value.copy() if type(value) in _COPIED else value
