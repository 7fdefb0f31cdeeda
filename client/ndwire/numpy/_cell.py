"""The memory that an array shares with its views: a cell that holds its current value.

Values on the server are immutable. So a write through any view records an op that makes the next
value, and the cell takes that. Every view then reads from it.
"""

import math
import threading
from functools import lru_cache
from typing import Any, TypeAlias, cast

import numpy as np

from ndwire._arrays import file_rows, recording
from ndwire._arrays.labels import caller
from ndwire._arrays.operands import ValueHolder, plain_source
from ndwire._arrays.recording import TRACES, Recorder, current, record, resolved
from ndwire._arrays.session import Session
from ndwire._arrays.values import LOCAL_COPY_BYTES, Input, Scalar, Source, Value, Window, form_of
from ndwire._arrays.windows import read_window, window_call, write_window
from ndwire._deadline import Deadline
from ndwire.errors import error
from ndwire.graph.builder import Call, Graph, check_call, no_sizes
from ndwire.numpy._layout import dense_strides, is_contiguous, memory_order
from ndwire.ops import CATALOGUE, find_primitive
from ndwire.ops.dtypes import Dtype
from ndwire.ops.families.strided import may_overlap, window_indices
from ndwire.ops.spec import Shape, Spec
from ndwire.ops.term import Term
from ndwire.wire.tensors import Array

Offset: TypeAlias = Any
"""An int, or a traced scalar."""

# A round trip takes as long as moving this much, so each one earns a mirror of that size.
_BYTES_PER_ROUND_TRIP = 32 << 10
_MAX_MIRROR_BYTES = 16 << 20

_BITCAST, _COPY = find_primitive("bitcast"), find_primitive("copy")
WRITING = threading.RLock()
"""Held from reading a cell to replacing its value, since threads may fill parts of one array."""


class Cell(ValueHolder):
    """Holds a value, and the strides at which that value's axes lie in memory.

    A cell may also have a mirror, which is a copy of its memory in this process. That spares a loop
    over single elements its round trips.
    """

    __slots__ = ("_round_trips", "_stalls", "bounds", "mirror", "strides", "trace", "version")

    def __init__(self, value: Value, strides: Shape) -> None:
        self._value, self.strides = value, strides
        self.trace = current.trace if TRACES else None
        """The program that was being traced when it was made."""
        self.version = 0
        """How many writes it has had."""
        self.mirror: Array | None = None
        self.bounds: tuple[int, int] | None = None
        """Numbers that no element is below or above, once it has been used as an index."""
        self._stalls = self._round_trips = 0

    def read(
        self, offset: Offset, shape: Shape, strides: Shape, dtype: Dtype, label: str = ""
    ) -> Value:
        """Records the reading of a view."""
        found = self.operand(offset, shape, strides, dtype, label)
        if type(found) is tuple:
            return record(found[1].session, found[0], found[1:], label or caller(2))[0]
        return found  # type: ignore[return-value]

    def operand(
        self, offset: Offset, shape: Shape, strides: Shape, dtype: Dtype, label: str
    ) -> Value | Window:
        """Gives a view as an op's operand. The usual kind is read only when that is recorded."""
        value = self._value
        spec = value.like
        if TRACES:
            self._watch()
        if (
            shape == spec.shape
            and strides == self.strides
            and (dtype is spec.dtype or dtype == spec.dtype)
        ):
            return value
        if value.file and dtype == spec.dtype and is_contiguous(spec.shape, self.strides):
            rows, start = file_rows.for_window(value, offset, shape, strides)
            if rows is not value:
                return Cell(rows, self.strides).operand(start, shape, strides, dtype, label)
        call = _usual_call(spec, self.strides, shape, strides, dtype)
        if call and type(offset) is int and not value.is_view:
            return call, value, offset
        label = label or caller(2)
        if 0 in strides and (compact := _unbroadcast(shape, strides)) != shape:
            recorder = Recorder(value.session)
            part = recorder.term(self.read(offset, compact, strides, dtype))
            return recorder.value(part.expand(shape))
        if dtype == spec.dtype and _is_whole(spec, shape, strides, dtype):
            for call in _rearrangement(spec, self.strides, shape, strides):
                (value,) = record(value.session, call, (value,), label)
            return value
        return read_window(self._memory(dtype, True), _offset_input(offset), shape, strides, label)

    def write(
        self,
        offset: Offset,
        shape: Shape,
        strides: Shape,
        dtype: Dtype,
        new: Input | Window,
        label: str = "",
    ) -> None:
        """Records a write to a view. `new` must broadcast to its shape."""
        trace = current.trace if TRACES else None
        if trace and trace is not self.trace and id(self) not in trace.writable:
            if trace.is_body:
                raise error("BAD_GRAPH", f"{caller()}: {recording.CLOSED_OVER}")
            raise error(
                "BAD_GRAPH",
                f"{caller()}: a traced function can change in place only its arguments and its "
                "own arrays; pass this array in, or write `x = x + y`",
            )
        with WRITING:
            value, label = self._value, label or caller(2)
            form = new[0].only_output if isinstance(new, tuple) else form_of(new)
            call = _usual_call(value.like, self.strides, shape, strides, dtype, form)
            if call and type(offset) is int and not value.is_view:
                self._value = record(value.session, call, (value, new, offset), label)[0]
            elif _is_whole(value.like, shape, strides, dtype):
                if isinstance(new, tuple):
                    new = detached(resolved(new, label), new[1], label)
                if type(new) is not Value or new.like.form != (dtype, shape, False):
                    new = _filling(value.session, new, dtype, shape)
                recording.check_usable(new, value.session)
                if trace and recording.is_unsized(value):
                    if shape != value.like.shape:
                        recording.require_sized(value, even_for_us=True)
                    # Equal guesses do not make equal sizes.
                    (new,) = recording.apply(
                        value.session, CATALOGUE["expand_as"], [new, value], {}, label
                    )
                self._value, self.strides = new, strides
            else:
                new = resolved(new, label)
                memory, first = self._memory(dtype, False), _offset_input(offset)
                if may_overlap(shape, strides):
                    updated = _scatter(memory, new, first, shape, strides)
                else:
                    updated = write_window(memory, first, shape, strides, new, label)
                self._value, self.strides = updated, dense_strides(updated.like.shape)
            self.version += 1
            self.mirror = self.bounds = None
            self._stalls = 0

    def write_number(self, offset: Offset, shape: Shape, strides: Shape, number: Any) -> None:
        """Records filling a view with a NumPy scalar, which keeps the mirror current."""
        with WRITING:
            mirror, known = self.mirror, self.peek(offset, shape, strides, number.dtype)
            self.write(offset, shape, strides, number.dtype, number_source(number))
            if known is not None:
                known[...], self.mirror = number, mirror

    def peek(self, offset: Offset, shape: Shape, strides: Shape, dtype: Dtype) -> Array | None:
        """Returns a view of the mirror, or None if there is no mirror."""
        if (mirror := self.mirror) is None or type(offset) is not int:
            return None
        if current.trace:
            self._watch()
        if 0 in shape:
            return np.empty(shape, dtype)
        steps = [stride * dtype.itemsize for stride in strides]
        return np.ndarray(shape, dtype, mirror, offset * dtype.itemsize, steps)

    def note_read(self) -> None:
        """Counts a read by the program, and fetches a mirror once round trips have cost as much."""
        session = self._value.session
        if self._round_trips == session.round_trips or self.mirror is not None:
            return
        self._round_trips = session.round_trips
        self._stalls += 1
        earned = min(_BYTES_PER_ROUND_TRIP * (self._stalls - 2), _MAX_MIRROR_BYTES)
        if self._value.like.nbytes <= earned:
            self.fetch_mirror(Deadline())

    def fetch_mirror(self, deadline: Deadline) -> None:
        """Fetches a mirror, unless a program or a gradient has to see every use of the elements."""
        version, strides, value = self.version, self.strides, self._value
        if not current.trace and not value.session.gradient_tapes:
            elements = recording.read([value], deadline)[0]
            with WRITING:
                if version == self.version:
                    order = memory_order(elements.shape, strides)
                    self.mirror = elements.transpose(order).flatten()

    @property
    def is_small(self) -> bool:
        """Whether fetching all of it takes no longer than fetching a part."""
        return self._value.like.nbytes <= LOCAL_COPY_BYTES

    def _watch(self) -> None:
        if (trace := current.trace) and trace is not self.trace:
            trace.versions.setdefault(self, self.version)

    def _memory(self, dtype: Dtype, is_kept: bool) -> Value:
        """Returns a value whose row-major elements are the memory, as that dtype.

        With `is_kept`, the server lays that out once, and not again for each later view.
        """
        value = self._value
        if value.is_view or not is_contiguous(value.like.shape, self.strides):
            with WRITING:
                recorder = Recorder(value.session)
                value = recorder.value(_in_memory_order(recorder.term(self._value), self.strides))
                if is_kept and value.is_view:
                    value = recording.apply(value.session, _COPY, [value], {})[0]
                    if current.trace in (None, self.trace):
                        self._value, self.strides = value, dense_strides(value.like.shape)
        if dtype != value.like.dtype:
            value = recording.apply(value.session, _BITCAST, [value], {"dtype": dtype})[0]
        return value


@lru_cache(4096)
def _is_whole(memory: Spec, shape: Shape, strides: Shape, dtype: Dtype) -> bool:
    """Says whether a view has each byte of the memory once, in whatever order of axes."""
    if math.prod(shape) * dtype.itemsize != memory.nbytes:
        return False
    return is_contiguous(shape, strides, memory_order(shape, strides))


@lru_cache(1 << 14)
def _usual_call(
    memory: Spec,
    memory_strides: Shape,
    shape: Shape,
    strides: Shape,
    dtype: Dtype,
    new: Spec | None = None,
) -> Call | None:
    """Gives the one call that reads or writes the usual kind of view, and None for any other.

    That kind has distinct elements of row-major memory, but not all of them.
    """
    if dtype != memory.dtype or not is_contiguous(memory.shape, memory_strides):
        return None
    if _is_whole(memory, shape, strides, dtype) or may_overlap(shape, strides):
        return None
    return window_call(memory, shape, strides, new)


def _in_memory_order(x: Term, strides: Shape) -> Term:
    return x.permute(memory_order(x.shape, strides))


@lru_cache(4096)
def _rearrangement(memory: Spec, memory_strides: Shape, shape: Shape, strides: Shape) -> list[Call]:
    """Gives the calls that turn a cell's value into a view of all of its memory."""
    graph, order = Graph(no_sizes), memory_order(shape, strides)
    whole = _in_memory_order(Term(graph, memory.twin()), memory_strides)
    whole.reshape([shape[axis] for axis in order]).permute(list(map(order.index, sorted(order))))
    return [check_call(step.op, step.inputs[:1], step.attrs, no_sizes) for step in graph.steps]


def detached(part: Value, whole: Value, label: str = "") -> Value:
    """Copies a view of a value, if keeping it would keep much more alive."""
    if part.like.nbytes * 2 > whole.like.nbytes:
        return part
    return recording.apply(part.session, _COPY, [part], {}, label)[0]


def added(first: Offset, second: Offset) -> Offset:
    """Adds two offsets, without recording an op to add 0 to a traced one."""
    return first if type(second) is int and not second else first + second


def number_source(number: Any) -> Scalar:
    """Makes the weak operand that has exactly this number's value."""
    item = number.item()
    source = plain_source(item)
    return source if type(source) is Scalar else Scalar(item, number.dtype)


def _offset_input(offset: Offset) -> Value | int:
    return offset if type(offset) is int else offset._value


def _term(recorder: Recorder, x: Input) -> Term:
    return recorder.term(cast(Source, recording.as_source(x)))


def _filling(session: Session, new: Input, dtype: Dtype, shape: Shape) -> Value:
    """Converts and broadcasts what is written over the whole of a cell."""
    recorder = Recorder(session)
    return recorder.value(_term(recorder, new).astype(dtype).expand(shape))


@lru_cache(4096)
def _unbroadcast(shape: Shape, strides: Shape) -> Shape:
    return tuple(size if step else min(size, 1) for size, step in zip(shape, strides, strict=True))


def _scatter(memory: Value, new: Input, offset: Input, shape: Shape, strides: Shape) -> Value:
    """Writes to a view that may have an element twice. The last of its values wins."""
    recorder = Recorder(memory.session)
    x = recorder.term(memory)
    indices = window_indices(x, _term(recorder, offset), shape, strides)
    return recorder.value(x.flatten().op("index_put", indices, _term(recorder, new)))
