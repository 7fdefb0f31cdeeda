"""Records ops on remote values.

An op goes on the session's tape, or on a program's `Trace` while that is being traced. It is also
shown to each gradient that is being taken.
"""

import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from operator import getitem
from typing import Any

import numpy as np

from ndwire._arrays.expansions import Expansion, expansion
from ndwire._arrays.labels import caller, users_frame
from ndwire._arrays.ragged import Ragged
from ndwire._arrays.session import Session
from ndwire._arrays.values import (
    NUMBER_FORMS,
    Input,
    Scalar,
    Source,
    Value,
    Window,
    form_of,
    is_strided_view,
)
from ndwire._deadline import Deadline
from ndwire.errors import InvalidArgument, error
from ndwire.graph.builder import Builder, Call, check_call, label_within, no_sizes
from ndwire.ops import CATALOGUE, find_op
from ndwire.ops.record import Composite, Op, Primitive, Reads, Step
from ndwire.ops.spec import Shape, Spec
from ndwire.ops.term import Operand, Term
from ndwire.wire.tensors import Array

CLOSED_OVER = (
    "a loop's or a branch's function cannot write to an array that it closes over; make the array "
    "part of the carry or the operands, and return it"
)


class Trace:
    """The steps of a program that is being traced. They never run, so its values cannot be read."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.sources: dict[Spec, Source] = {}
        """The inputs that come from outside this trace."""
        self.scalars: dict[object, Scalar] = {}
        """One for each number, so that one that is used many times is one input."""
        self.writable: set[int] = set()
        """The ids of arrays inside the program's object arguments, which it may change in place."""
        self.is_body = False
        """Whether it is of a function that a loop or a branch holds."""
        self.is_mapped = False
        """Whether it is of the function that `vmap` is given."""
        self.enclosing: tuple[Trace, ...] = ()
        """The traces that it is inside, and whose values it may read."""
        self.ragged: Ragged | None = None
        """Set if elements may decide shapes, since the server will check it as it runs."""
        self.uploaded_bytes = 0
        self.versions: dict[Any, int] = {}
        """The `version` of each cell of `ndwire.numpy` that it read from outside."""
        self.argument_names: Callable[[Sequence[Step], Spec], list[str]] = lambda steps, spec: []
        """Returns the names of the arguments that a value depends on, for error messages."""

    def append(self, step: Step, inputs: Sequence[Source | None], session: Session) -> list[Value]:
        """Adds a step, and returns a value for each of its outputs."""
        for source in inputs:
            if source and source.tape is not self:
                self.sources[source.spec] = source
        self.steps.append(self.ragged.generalised(step) if self.ragged else step)
        values = [Value(spec, session, self) for spec in step.outputs]
        if step.op.is_view:
            values[0].is_view = is_strided_view(step.op, inputs[0])
        return values


class _ThreadState(threading.local):
    """The trace and the session of the `program` or `grad` that this thread is inside."""

    trace: Trace | None = None
    session: Session | None = None
    """The session for ops that have no remote operand."""


current = _ThreadState()
TRACES: list[Trace] = []
"""Those of every thread. While it is empty, `current.trace`, which is slower to read, is None."""


def ragged() -> Ragged | None:
    """This thread's guess at sizes that elements decide, if its trace allows those."""
    return trace.ragged if TRACES and (trace := current.trace) else None


def is_unsized(value: Value) -> bool:
    """Says whether a value that is being traced has a size that elements decide."""
    sizes = value.tape.ragged if isinstance(value.tape, Trace) else None
    return bool(sizes and sizes.unknown_axes(value.spec))


def require_sized(value: Value, even_for_us: bool = False) -> None:
    """Raises if the user's code has called this one's caller, to ask for a size that is a guess."""
    if is_unsized(value) and (even_for_us or users_frame(asker := sys._getframe(2)) is asker):
        raise InvalidArgument(
            f"{caller()}: this array's size depends on elements, so Python cannot know it while "
            "the function is traced; count with `mask.sum()`, or return the array and measure it"
        )


def require_sized_axis(value: Value, axis: int) -> None:
    """Raises if the size of that axis is a guess."""
    sizes = value.tape.ragged if isinstance(value.tape, Trace) else None
    if sizes and axis in sizes.unknown_axes(value.spec):
        require_sized(value, even_for_us=True)


class scope:
    """Sets this thread's session and trace for the length of a `with` block."""

    __slots__ = ("_outer", "_session", "_trace")

    def __init__(self, session: Session, trace: Trace | None) -> None:
        self._session, self._trace = session, trace

    def __enter__(self) -> None:
        self._outer = current.session, current.trace
        if self._trace:
            TRACES.append(self._trace)
        current.session, current.trace = self._session, self._trace

    def __exit__(self, *failure: object) -> None:
        current.session, current.trace = self._outer
        if self._trace:
            TRACES.remove(self._trace)


class Recorder(Builder):
    """Lets code that is written for `Term`s, such as an op's expansion, record remote ops.

    It keeps every value that it has seen alive for as long as it lives itself.
    """

    def __init__(
        self, session: Session, sources: dict[Spec, Source] | None = None, label: str = ""
    ) -> None:
        self.session = session
        self.label = label or caller()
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

    def add(
        self, op: Op, inputs: Sequence[Spec | None], given: Mapping[str, object]
    ) -> Sequence[Spec]:
        if isinstance(op, Composite) and ragged():
            sources = [self._sources[spec] if spec else None for spec in inputs]
            if values := _record_whole(self.session, op, sources, given, self.label):
                return [self.term(value).value for value in values]
        return super().add(op, inputs, given)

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
    inputs: Sequence[Input],
    attrs: Mapping[str, object],
    label: str = "",
) -> list[Value]:
    """Checks an op's shapes and dtypes, records it to run later, and returns its outputs.

    `label` is the line of code that errors name. By default it is the caller's.
    """
    label = label or caller(2)
    if not isinstance(op, Primitive):
        if not ragged() and (known := expansion(op, list(map(form_of, inputs)), attrs)):
            return _replay(session, known, inputs, label_within(label, op))
        recorder = Recorder(session, label=label)
        return recorder.expand(op, list(map(as_source, inputs)), attrs)
    if op.has_shape_inputs and any(x is not None for x in inputs[1:]):
        sources = list(map(as_source, inputs))
        may_wait = ragged() and all(port.reads is not Reads.SIZES for port in op.inputs)
        if may_wait and (values := _record_whole(session, op, sources, attrs, label)):
            return values
        inputs, attrs = _with_shape_attributes(session, op, sources, attrs)
    return record(session, prepare(op, inputs, attrs), inputs, label)


def _record_whole(
    session: Session,
    op: Op,
    inputs: Sequence[Source | None],
    attrs: Mapping[str, object],
    label: str,
) -> list[Value]:
    """Leaves an op for the server to expand, if elements decide its shapes. Otherwise gives []."""
    trace = current.trace
    if not (trace and trace.ragged) or session.gradient_tapes:
        return []
    for x in inputs:
        if type(x) is Value:
            check_usable(x, session)
    step = trace.ragged.whole_step(op, [x.spec if x else None for x in inputs], attrs, label)
    return trace.append(step, inputs, session) if step else []


def prepare(op: Primitive, inputs: Sequence[Input], attrs: Mapping[str, object]) -> Call:
    """Checks an op's shapes and dtypes. The call serves for any inputs of the same forms."""
    return check_call(op, list(map(form_of, inputs)), attrs, no_sizes)


def _replay(session: Session, known: Expansion, inputs: Sequence[Input], label: str) -> list[Value]:
    for x in inputs:
        if type(x) is Value:
            check_usable(x, session)
    operands: list[Any] = [*inputs, *known.numbers]
    for call, places in known.steps:
        operands += record(session, call, [operands[i] if i >= 0 else None for i in places], label)
    return [operands[place] for place in known.outputs]


def record(
    session: Session, call: Call, inputs: Sequence[Input | Window], label: str
) -> list[Value]:
    """Records a call that has been prepared for such inputs, and returns its outputs."""
    if not (TRACES or session.gradient_tapes):
        return session.record(call, inputs, label)
    trace = current.trace
    sources = [as_source(resolved(x, label)) for x in inputs]
    step = call.step([x.spec if x else None for x in sources], label)
    if trace:
        for x in sources:
            if type(x) is Value:
                check_usable(x, session)
        values = trace.append(step, sources, session)
    else:
        values = session.record(call, sources, label)
        for value, spec in zip(values, step.outputs, strict=True):
            value._spec = spec
    for gradient_tape in tuple(session.gradient_tapes):
        gradient_tape.record(step, sources, values)
    return values


def resolved(x: Any, label: str) -> Any:
    """Records the reading of a `Window`, and returns its value. Any other operand stays."""
    return record(x[1].session, x[0], x[1:], label)[0] if type(x) is tuple else x


def as_source(x: Input) -> Source | None:
    """Gives a plain number a spec. In a trace, a repeated number has only one."""
    if x is None or isinstance(x, Value | Scalar):
        return x
    dtype = NUMBER_FORMS[type(x)].dtype
    if not (trace := current.trace):
        return Scalar(x, dtype)
    key = repr(x) if x == x else id(x)
    return trace.scalars.get(key) or trace.scalars.setdefault(key, Scalar(x, dtype))


def _read_sizes(inputs: Sequence[Source | None], spec: Spec) -> Shape:
    """Fetches the elements of the input that gives an op its shape."""
    value = next(each for each in inputs if isinstance(each, Value) and each.spec is spec)
    return tuple(read([value], Deadline())[0].tolist())


def strong(source: Source, session: Session) -> Value:
    """Converts a weakly typed scalar to a 0-d array. Any other value is returned as it is."""
    if isinstance(source, Value) and not source.like.weak:
        return source
    return apply(session, find_op("astype"), [source], {"dtype": source.spec.dtype})[0]


def _with_shape_attributes(
    session: Session, op: Primitive, inputs: list[Source | None], given: Mapping[str, object]
) -> tuple[list[Source | None], Mapping[str, object]]:
    """Replaces each input that only gives an op its shape with an attribute of that shape."""
    for x in inputs:
        if type(x) is Value:
            check_usable(x, session)
    call = check_call(
        op, [x.spec if x else None for x in inputs], given, partial(_read_sizes, inputs)
    )
    attrs = dict(call.attrs)
    for index, (port, source) in enumerate(zip(op.inputs, inputs, strict=False)):
        if source and port.reads is not Reads.ELEMENTS:
            attrs[port.stands_for], inputs[index] = call.outputs[0].shape, None
    return inputs, attrs


def check_usable(value: Value, session: Session) -> None:
    """Raises if the value belongs to another session, or to a trace other than the current one."""
    session.check_usable(value, current.trace)


def require_elements(values: Sequence[Value]) -> Session:
    """Checks that values can be read or waited for, and returns their session.

    A value that is being traced cannot.
    """
    for value in values:
        check_usable(value, values[0].session)
        if isinstance(value.tape, Trace):
            if value.tape.is_mapped:
                raise InvalidArgument(
                    f"{caller()}: a value cannot be read under vmap, nor decide a shape, since "
                    "one graph serves all items; use `where` or `ndwire.cond` for `if`"
                )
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
    origins = [value.whole() for value in values]
    wholes = export(values).read([whole for whole, _ in origins], deadline)
    return [
        np.array(reduce(getitem, keys, array)) if keys else array
        for array, (_, keys) in zip(wholes, origins, strict=True)
    ]
