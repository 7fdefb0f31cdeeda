"""Where an op on remote values goes: to the session's tape or a program's, and to gradients."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from operator import getitem
from typing import Any

import numpy as np

from ndwire._arrays.session import Session
from ndwire._arrays.values import Scalar, Source, Tape, Value, caller
from ndwire._deadline import Deadline
from ndwire.errors import InvalidArgument
from ndwire.graph.builder import Builder, check_step, no_sizes
from ndwire.ops import CATALOGUE, find_op
from ndwire.ops.record import Op, Primitive, Reads, Step
from ndwire.ops.spec import Shape, Spec
from ndwire.ops.term import Operand, Term
from ndwire.wire.tensors import Array


class Trace(Tape):
    """The tape of a program. It is never sent, so its values have no elements."""

    def __init__(self) -> None:
        super().__init__()
        self.writable: set[int] = set()
        """The ids of the arrays in its arguments' objects, which it may change in place."""
        self.uploaded_bytes = 0
        self.argument_names: Callable[[Sequence[Step], Spec], list[str]] = lambda steps, spec: []
        """Names the arguments that a value is computed from."""


class _ThreadState(threading.local):
    trace: Trace | None = None
    session: Session | None = None
    """That of the function that is being traced or differentiated."""


current = _ThreadState()


@contextmanager
def scope(session: Session, trace: Trace | None) -> Iterator[None]:
    outer = current.session, current.trace
    current.session, current.trace = session, trace
    try:
        yield
    finally:
        current.session, current.trace = outer


class Recorder(Builder):
    """Records the ops that are applied to its terms. It keeps their values alive."""

    def __init__(self, session: Session, sources: dict[Spec, Source] | None = None) -> None:
        self.session = session
        self.label = caller()
        self._sources = {} if sources is None else sources

    def term(self, source: Source) -> Term:
        if isinstance(source, Value):
            check_usable(source, self.session)
        self._sources[source.spec] = source
        return Term(self, source.spec)

    def value(self, term: Term) -> Value:
        source = self._sources[term.value]
        if current.trace and isinstance(source, Value) and source.tape is not current.trace:
            # What a program makes is its own to change, even if it equals what it closes over.
            return self.value(term.op("reshape", shape=term.shape))
        return strong(source, self.session)

    def expand(
        self, op: Op, inputs: Sequence[Source | None], attrs: Mapping[str, object]
    ) -> list[Value]:
        specs = [self.term(source).value if source else None for source in inputs]
        return [self.value(Term(self, spec)) for spec in self.add(op, specs, attrs)]

    def _append(
        self, op: Primitive, inputs: Sequence[Spec | None], given: Mapping[str, object]
    ) -> Sequence[Spec]:
        sources = [self._sources[spec] if spec else None for spec in inputs]
        values = apply(self.session, op, sources, given, self.label)
        self._sources.update((value.spec, value) for value in values)
        return [value.spec for value in values]

    def _constant(self, number: complex) -> Spec:
        return self.term(Scalar(number, np.asarray(number).dtype)).value

    def read(self, x: Term) -> Shape:
        return tuple(read([self.value(x)], Deadline())[0].tolist())


class _OwningTerm(Term):
    __slots__ = ("source",)

    def __init__(self, recorder: Recorder, source: Value) -> None:
        Term.__init__(self, recorder, source.spec)
        self.source = source


class GradientRecorder(Recorder):
    """Keeps a result alive only for as long as its term.

    A backward pass may fill many tapes, and every value that is alive when one is sent stays whole
    on the server.
    """

    def outputs(self, op: str, /, *inputs: "Operand | None", **attrs: Any) -> tuple[Term, ...]:
        return tuple([_OwningTerm(self, value) for value in self._record(op, inputs, attrs)])

    def __call__(self, op: str, /, *inputs: "Operand | None", **attrs: Any) -> Term:
        return _OwningTerm(self, self._record(op, inputs, attrs)[0])

    def _record(
        self, op: str, inputs: Sequence["Operand | None"], attrs: Mapping[str, object]
    ) -> list[Value]:
        sources = [None if x is None else self._source(x) for x in inputs]
        return apply(self.session, CATALOGUE[op].taking(len(inputs)), sources, attrs, self.label)

    def keep(self, x: Term) -> Spec:
        return self.term(self._source(x)).value

    def value(self, term: Term) -> Value:
        self.keep(term)
        return super().value(term)

    def _source(self, x: Operand) -> Source:
        if isinstance(x, _OwningTerm):
            return x.source
        return self._sources[x.value] if isinstance(x, Term) else Scalar(x, np.asarray(x).dtype)


def apply(
    session: Session,
    op: Op,
    inputs: Sequence[Source | None],
    attrs: Mapping[str, object],
    label: str = "",
) -> list[Value]:
    """Checks an op here and now, and records it to be run later."""
    if not isinstance(op, Primitive):
        recorder = Recorder(session)
        recorder.label = label or recorder.label
        return recorder.expand(op, inputs, attrs)
    specs: list[Spec | None] = []
    for source in inputs:
        specs.append(source.spec if source else None)
        if type(source) is Value and (source.session is not session or type(source.tape) is Trace):
            check_usable(source, session)
    if op.has_shape_inputs and any(specs[1:]):
        step = check_step(op, specs, attrs, partial(_read_sizes, inputs), label or caller())
        step, inputs = _with_shape_attributes(step, inputs)
    else:
        step = check_step(op, specs, attrs, no_sizes, label or caller(2))
    trace = current.trace
    values = trace.append(step, inputs, session) if trace else session.record(step, inputs)
    if session.gradient_tapes:
        for gradient_tape in tuple(session.gradient_tapes):
            gradient_tape.record(step, inputs, values)
    return values


def _read_sizes(inputs: Sequence[Source | None], spec: Spec) -> Shape:
    value = next(each for each in inputs if isinstance(each, Value) and each.spec is spec)
    return tuple(read([value], Deadline())[0].tolist())


def strong(source: Source, session: Session) -> Value:
    """A weakly typed scalar as a 0-d array."""
    if isinstance(source, Value) and not source.spec.weak:
        return source
    return apply(session, find_op("astype"), [source], {"dtype": source.spec.dtype})[0]


def _with_shape_attributes(
    step: Step, inputs: Sequence[Source | None]
) -> tuple[Step, list[Source | None]]:
    """The same step, with its known shape in place of any input that only gave it."""
    attrs, kept = dict(step.attrs), list(inputs)
    for index, (port, source) in enumerate(zip(step.op.inputs, inputs, strict=False)):
        if source and port.reads is not Reads.ELEMENTS:
            attrs[port.stands_for], kept[index] = step.out.shape, None
    specs = [source.spec if source else None for source in kept]
    specs += [None] * (len(step.inputs) - len(specs))
    return step._replace(inputs=tuple(specs), attrs=attrs), kept


def check_usable(value: Value, session: Session) -> None:
    if value.session is not session:
        value.session.require_alive()
        session.require_alive()
        raise InvalidArgument(
            "these arrays belong to different clients; make them in one `with` block, "
            "or with `device=x.device`"
        )
    if isinstance(value.tape, Trace) and value.tape is not current.trace:
        raise InvalidArgument(
            f"{caller()}: this array was made while a program was traced, and has no value outside "
            "it, nor in an inner program that closes over it; return it, or pass it in"
        )


def require_elements(values: Sequence[Value]) -> Session:
    """The session of values that are about to be read or waited for."""
    for value in values:
        check_usable(value, values[0].session)
        if isinstance(value.tape, Trace):
            names = dict.fromkeys(value.tape.argument_names(value.tape.steps, value.spec))
            cause = f" with {' and '.join(names)}" if names else ""
            raise InvalidArgument(
                f"{caller()}: a value cannot be read while a program is traced, since it differs "
                f"from run to run{cause}; return it from the program instead"
            )
    return values[0].session


def export(values: Sequence[Value]) -> Session:
    """The session of values whose elements are about to go where no gradient can follow."""
    session = require_elements(values)
    for gradient_tape in tuple(session.gradient_tapes):
        gradient_tape.read.update(
            (v.spec, caller()) for v in values if v.spec in gradient_tape.dependent
        )
    return session


def read(values: Sequence[Value], deadline: Deadline) -> list[Array]:
    origins = [value.origin or (value, ()) for value in values]
    wholes = export(values).read([whole for whole, _ in origins], deadline)
    return [
        np.array(reduce(getitem, keys, array)) if keys else array
        for array, (_, keys) in zip(wholes, origins, strict=True)
    ]
