"""Records ops on remote values.

An op goes on the session's tape, or on a program's `Trace` while that is being traced. It is also
shown to each gradient that is being taken.
"""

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
from ndwire.errors import InvalidArgument, error
from ndwire.graph.builder import Builder, check_step, no_sizes
from ndwire.ops import CATALOGUE, find_op
from ndwire.ops.record import Op, Primitive, Reads, Step
from ndwire.ops.spec import Shape, Spec
from ndwire.ops.term import Operand, Term
from ndwire.wire.tensors import Array

CLOSED_OVER = (
    "a loop's or a branch's function cannot write to an array that it closes over; make the array "
    "part of the carry or the operands, and return it"
)


class Trace(Tape):
    """The tape that a program is traced on. It never runs, so its values cannot be read."""

    def __init__(self) -> None:
        super().__init__()
        self.writable: set[int] = set()
        """The ids of arrays inside the program's object arguments, which it may change in place."""
        self.is_body = False
        """Whether it is of a function that a loop or a branch holds."""
        self.enclosing: tuple[Trace, ...] = ()
        """For a body, the traces that it is inside, whose values it may read."""
        self.uploaded_bytes = 0
        self.versions: dict[Any, int] = {}
        """The `version` of each cell of `ndwire.numpy` that it read from outside."""
        self.argument_names: Callable[[Sequence[Step], Spec], list[str]] = lambda steps, spec: []
        """Returns the names of the arguments that a value depends on, for error messages."""


class _ThreadState(threading.local):
    """The trace and the session of the `program` or `grad` that this thread is inside."""

    trace: Trace | None = None
    session: Session | None = None
    """The session for ops that have no remote operand."""


current = _ThreadState()


@contextmanager
def scope(session: Session, trace: Trace | None) -> Iterator[None]:
    """Sets this thread's session and trace for the length of a `with` block."""
    outer = current.session, current.trace
    current.session, current.trace = session, trace
    try:
        yield
    finally:
        current.session, current.trace = outer


class Recorder(Builder):
    """Lets code that is written for `Term`s, such as an op's expansion, record remote ops.

    It keeps every value that it has seen alive for as long as it lives itself.
    """

    def __init__(self, session: Session, sources: dict[Spec, Source] | None = None) -> None:
        self.session = session
        self.label = caller()
        self._sources = {} if sources is None else sources

    def term(self, source: Source) -> Term:
        """Wraps a source as a term."""
        if isinstance(source, Value):
            check_usable(source, self.session)
        self._sources[source.spec] = source
        return Term(self, source.spec)

    def value(self, term: Term) -> Value:
        """Returns the remote value that a term stands for."""
        source = self._sources[term.value]
        if current.trace and isinstance(source, Value) and source.tape is not current.trace:
            # A program may change its results in place, but not an array that it closes over. So it
            # gets a value of its own, even from an op that changes nothing.
            return self.value(term.op("reshape", shape=term.shape))
        return strong(source, self.session)

    def expand(
        self, op: Op, inputs: Sequence[Source | None], attrs: Mapping[str, object]
    ) -> list[Value]:
        """Records a composite op as the primitives that it is made of."""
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
    """A term that keeps its own value alive."""

    __slots__ = ("source",)

    def __init__(self, recorder: Recorder, source: Value) -> None:
        Term.__init__(self, recorder, source.spec)
        self.source = source


class GradientRecorder(Recorder):
    """A recorder for backward passes, which keeps each result alive only as long as its term.

    A backward pass may fill many tapes. Each value that is alive when a tape is sent is kept on the
    server, so holding them all would take far more memory.
    """

    def outputs(self, op: str, /, *inputs: "Operand | None", **attrs: Any) -> tuple[Term, ...]:
        return tuple([_OwningTerm(self, value) for value in self._record(op, inputs, attrs)])

    def __call__(self, op: str, /, *inputs: "Operand | None", **attrs: Any) -> Term:
        return _OwningTerm(self, self._record(op, inputs, attrs)[0])

    def _record(
        self, op: str, inputs: Sequence["Operand | None"], attrs: Mapping[str, object]
    ) -> list[Value]:
        sources = [None if x is None else self._source(x) for x in inputs]
        return apply(
            self.session, CATALOGUE[op].taking(len(inputs), attrs), sources, attrs, self.label
        )

    def keep(self, x: Term) -> Spec:
        """Keeps a term's value alive for as long as the recorder, and returns its spec."""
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
    """Checks an op's shapes and dtypes, records it to run later, and returns its outputs.

    `label` is the line of code that errors name. By default it is the caller's.
    """
    if not isinstance(op, Primitive):
        recorder = Recorder(session)
        recorder.label = label or recorder.label
        return recorder.expand(op, inputs, attrs)
    specs: list[Spec | None] = []
    for source in inputs:
        specs.append(source.spec if source else None)
        if type(source) is Value and (
            source.session is not session or type(source.tape) is Trace or source.write
        ):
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
    """Fetches the elements of the input that gives an op its shape."""
    value = next(each for each in inputs if isinstance(each, Value) and each.spec is spec)
    return tuple(read([value], Deadline())[0].tolist())


def strong(source: Source, session: Session) -> Value:
    """Converts a weakly typed scalar to a 0-d array. Any other value is returned as it is."""
    if isinstance(source, Value) and not source.spec.weak:
        return source
    return apply(session, find_op("astype"), [source], {"dtype": source.spec.dtype})[0]


def _with_shape_attributes(
    step: Step, inputs: Sequence[Source | None]
) -> tuple[Step, list[Source | None]]:
    """Replaces each input that only gave the step its shape with an attribute of that shape."""
    attrs, kept = dict(step.attrs), list(inputs)
    for index, (port, source) in enumerate(zip(step.op.inputs, inputs, strict=False)):
        if source and port.reads is not Reads.ELEMENTS:
            attrs[port.stands_for], kept[index] = step.out.shape, None
    specs = [source.spec if source else None for source in kept]
    specs += [None] * (len(step.inputs) - len(specs))
    return step._replace(inputs=tuple(specs), attrs=attrs), kept


def check_usable(value: Value, session: Session) -> None:
    """Raises if the value belongs to another session, or to a trace other than the current one."""
    if write := value.write:
        write.is_read, value.write = True, None
    if value.session is not session:
        value.session.require_alive()
        session.require_alive()
        raise InvalidArgument(
            "these arrays belong to different clients; make them in one `with` block, "
            "or with `device=x.device`"
        )
    tape, trace = value.tape, current.trace
    if isinstance(tape, Trace) and tape is not trace and not (trace and tape in trace.enclosing):
        if tape.is_body:
            raise InvalidArgument(
                f"{caller()}: this array was made while a loop or a branch was traced, and has no "
                "value outside it; return it from there, or pass it in"
            )
        raise InvalidArgument(
            f"{caller()}: this array was made while a program was traced, and has no value outside "
            "it, nor in an inner program that closes over it; return it, or pass it in"
        )


def require_elements(values: Sequence[Value]) -> Session:
    """Checks that values can be read or waited for, and returns their session.

    A value that is being traced cannot.
    """
    for value in values:
        check_usable(value, values[0].session)
        if isinstance(value.tape, Trace):
            if value.tape.is_body:
                raise InvalidArgument(
                    f"{caller()}: a value cannot be read while a loop or a branch is traced; use "
                    "`where` or `ndwire.cond` for `if`, and index only remote arrays by it"
                )
            names = dict.fromkeys(value.tape.argument_names(value.tape.steps, value.spec))
            cause = f" with {' and '.join(names)}" if names else ""
            raise InvalidArgument(
                f"{caller()}: a value cannot be read while a program is traced, since it differs "
                f"from run to run{cause}; return it from the program instead"
            )
    return values[0].session


def require_constant(value: Value) -> None:
    """Raises if handing the value to NumPy would silently cut a gradient short."""
    if any(value.spec in each.varying for each in tuple(value.session.gradient_tapes)):
        raise error(
            "NO_GRADIENT",
            f"{caller()}: NumPy would cut this array off from its gradient; use ops on remote "
            "arrays, or .numpy() if it is meant as a constant",
        )


def export(values: Sequence[Value]) -> Session:
    """Notes that values are about to leave the recording, and returns their session.

    A gradient cannot follow them to the client or into a job. Each gradient tape remembers the
    line, so that a missing gradient can be explained.
    """
    session = require_elements(values)
    for gradient_tape in tuple(session.gradient_tapes):
        gradient_tape.read.update(
            (v.spec, caller()) for v in values if v.spec in gradient_tape.dependent
        )
    return session


def read(values: Sequence[Value], deadline: Deadline) -> list[Array]:
    """Waits for the values, and returns each as a new NumPy array."""
    origins = [value.origin or (value, ()) for value in values]
    wholes = export(values).read([whole for whole, _ in origins], deadline)
    return [
        np.array(reduce(getitem, keys, array)) if keys else array
        for array, (_, keys) in zip(wholes, origins, strict=True)
    ]
