"""A client's session: the tapes that its threads record, and when they are sent."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from operator import call as dereference
from threading import get_ident
from typing import TYPE_CHECKING

from ndwire._arrays.definitions import Definition, DefinitionCache, define
from ndwire._arrays.flusher import Flusher
from ndwire._arrays.labels import caller
from ndwire._arrays.stream import CommandStream
from ndwire._arrays.tape import CLOSED, Tape
from ndwire._arrays.values import (
    LOCAL_COPY_BYTES,
    GradientTape,
    Input,
    Scalar,
    Source,
    Value,
    Window,
)
from ndwire._deadline import Deadline
from ndwire._request_context import current_headers
from ndwire._transport.retry import WHILE_MEMORY_IS_BUSY, retry
from ndwire._transport.transfers import INLINE_BYTES, Transfers
from ndwire.errors import InvalidArgument, ResourceExhausted, received, within
from ndwire.graph.builder import Call
from ndwire.ops.spec import Spec
from ndwire.v1 import stream_pb2, tensor_pb2
from ndwire.v1.profile_pb2 import ProfileTag
from ndwire.wire import tensors as wire
from ndwire.wire.headers import Headers

if TYPE_CHECKING:
    from ndwire._arrays.recording import Trace

# Its length changes in the child of a fork, which is quicker to test than the process id.
_FORKS: list[None] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=partial(_FORKS.append, None))

# `get_running_loop` would raise, which takes longer than recording an op.
_running_loop = asyncio._get_running_loop


class _ValueRef(weakref.ref[Value]):
    """A weak reference to a value, which remembers the id to free when the value dies."""

    key = 0


def _tape_key() -> int:
    """Identifies the current asyncio task, or else the current thread.

    Each has its own tape, so that cancelling one's work does not cancel another's.
    """
    loop = _running_loop()
    return id(asyncio.current_task(loop)) if loop else get_ident()


class Session:
    """The client's side of a server session, which holds remote arrays.

    Ops are recorded on a tape for each thread. A tape becomes one graph, and is queued on the
    command stream when a result is needed. The session ends when its client is closed, or when
    nothing refers to it or to its values.
    """

    def __init__(
        self,
        transfers: Transfers,
        deadline: Deadline,
        client_session: Callable[[Deadline], "Session"],
    ) -> None:
        self.transfers = transfers
        self.client_session = weakref.WeakMethod(client_session)
        """Returns the client's current session, which is a newer one if this was lost."""
        self.stream = CommandStream(transfers, deadline)
        self.gradient_tapes: list[GradientTape] = []
        """One for each gradient that is being taken. They see the ops of every thread."""
        self.round_trips = 0
        """How often the program has waited for values."""
        self._lock = threading.Lock()
        self._definitions = DefinitionCache(self.stream)
        self._tapes: dict[int, Tape] = {}
        self._lengths: dict[Tape, int] = {}
        """Each tape's load at the last background flush, to tell which are still growing."""
        self._last_id = 0
        self._forks = len(_FORKS)
        self._refs: dict[int, tuple[_ValueRef, object]] = {}
        self._dropped: list[_ValueRef] = []
        self._flusher = Flusher(self, self._flush_idle)
        weakref.finalize(self, self.stream.close_nowait).atexit = False

    def _track(
        self, values: Sequence[Value], ids: Sequence[int], command: stream_pb2.Command | None
    ) -> None:
        """Gives values their ids, and queues the command that makes them.

        Each id is freed on the server soon after its value is collected here.
        """
        # Watch first and queue second. Ctrl-C between the two then frees an id that was never used,
        # which is harmless, and cannot leak a tensor.
        for value, key in zip(values, ids, strict=True):
            # Both callbacks are C functions. In a Python one, Ctrl-C would be swallowed.
            value_ref = _ValueRef(value, self._dropped.append)
            value_ref.key = key
            self._refs[key] = value_ref, weakref.ref(value, self._flusher.requests.put)
        if command is not None:
            self.stream.add(command)
        for value, key in zip(values, ids, strict=True):
            value.id, value.tape = key, None

    def require_alive(self) -> None:
        """Raises if the session has ended, or was inherited through a fork."""
        self.transfers.transport.check_process()
        if self.stream.ended:
            raise within("", self.stream.ended)

    def put(self, array: wire.Array, spec: Spec, deadline: Deadline) -> Value:
        """Copies a local array to the server.

        A small one is only queued, and a large one uploaded.
        """
        self.require_alive()
        value = Value(Spec(spec.dtype, spec.shape), self)
        if spec.nbytes > INLINE_BYTES:
            self._track([value], [self._upload(array, deadline)], None)
            return value
        command = stream_pb2.Command()
        wire.write_bytes(command.put.tensor, array)
        return self._queue_put(value, command)

    def put_file(self, file: tensor_pb2.FileTensor) -> Value:
        """Makes a value for a tensor in a mount's file, which the server reads when it must."""
        self.require_alive()
        value = Value(wire.decode_spec(file.spec), self)
        value.file = file
        return self._queue_put(value, stream_pb2.Command(put=stream_pb2.PutCommand(file=file)))

    def _queue_put(self, value: Value, command: stream_pb2.Command) -> Value:
        if headers := current_headers():
            command.headers.CopyFrom(headers.message())
        with self._lock:
            self._queue_frees()
            (command.put.id,) = self._new_ids(1)
            self._track([value], [command.put.id], command)
        self._flusher.request()
        self.stream.throttle()
        return value

    def adopt(self, spec: Spec, key: int) -> Value:
        """Makes a value for a tensor that the server already holds under the id `key`."""
        value = Value(spec, self)
        self._track([value], [key], None)
        return value

    def _upload(self, array: wire.Array, deadline: Deadline) -> int:
        """Uploads a large array, and returns its id. If memory is short, it waits for room."""
        # An unsent tape would keep earlier uploads alive.
        self.flush()
        upload = partial(self.transfers.upload, self.stream.session_id, array, deadline)
        try:
            return upload().id
        except ResourceExhausted:
            # Our own tensors may fill the memory: those whose frees are queued, or that a run
            # reads.
            self.flush()
            self.stream.drain(deadline)
            return retry(upload, WHILE_MEMORY_IS_BUSY, deadline).id

    def record(self, call: Call, inputs: Sequence[Input | Window], label: str) -> list[Value]:
        """Appends a step to this thread's tape, and returns its outputs.

        A tape is sent when one of its values is read, when it is full, or when it stops growing.
        """
        # `require_alive` calls `os.getpid`, which takes as long as the rest of this method.
        if self.stream.ended or self._forks != len(_FORKS):
            self.require_alive()
        owner = _tape_key() if _running_loop() else get_ident()
        while True:
            tape = self._tapes.get(owner)
            if not tape or tape.load >= tape.limit or (tape.lines and label not in tape.lines):
                tape = self._tape_for(owner, label)
            if values := tape.append(call, inputs, label, self):
                return values

    def _tape_for(self, owner: int, label: str) -> Tape:
        """Gives the tape for a thread's next step. If its last should end here, that is sent."""
        with self._lock:
            if not (tape := self._tapes.get(owner)):
                return self._begin(owner, Tape())
            if not (successor := tape.successor(label)):
                return tape
            self._send_tape(tape)
            self._queue_frees()
        self.stream.send()
        self.stream.throttle()
        with self._lock:
            return self._begin(owner, successor)

    def check_usable(self, value: Value, trace: "Trace | None") -> None:
        """Raises if the value belongs to another session, or to a trace other than that one."""
        value.mark_used()
        if value.session is not self:
            value.session.require_alive()
            self.require_alive()
            raise InvalidArgument(
                "these arrays belong to different clients; make them in one `with` block, "
                "or with `device=x.device`"
            )
        tape = value.tape
        if not tape or isinstance(tape, Tape) or (trace and tape in (trace, *trace.enclosing)):
            return
        if tape.is_mapped:
            raise InvalidArgument(
                f"{caller()}: this array stands for one item under vmap, and has no value outside "
                "the mapped function; return it from there"
            )
        if tape.is_body:
            raise InvalidArgument(
                f"{caller()}: this array was made while a loop or a branch was traced, and has no "
                "value outside it; return it from there, or pass it in"
            )
        raise InvalidArgument(
            f"{caller()}: this array was made while a program was traced, and has no value outside "
            "it, nor in an inner program that closes over it; return it, or pass it in"
        )

    def hand_over(self, value: Value) -> None:
        """Readies a value to be another tape's input, by queueing its own."""
        self.check_usable(value, None)
        if value.tape:
            with self._lock:
                self._send_tapes_of([value])

    def _begin(self, owner: int, tape: Tape) -> Tape:
        tape.headers = current_headers()
        tape = self._tapes.setdefault(owner, tape)
        self._flusher.request()
        return tape

    def move(self, value: Value, device: str) -> Value:
        """Returns a copy of the value on that device, by running an empty graph there."""
        return self.run(define([], [value.spec], [value.spec]), [value], [value.spec], device)[0]

    def flush(self) -> None:
        """Sends this thread's tape, and whatever else is queued."""
        with self._lock:
            if tape := self._tapes.get(_tape_key()):
                self._send_tape(tape)
            self._queue_frees()
        self.stream.send()

    def flush_all(self, deadline: Deadline | None = None) -> None:
        """Sends every thread's tape. With a deadline, it waits until the server has done it all."""
        # Other threads' runs wait for the lock, so that they cannot keep the server busy for ever.
        with self._lock:
            for tape in list(self._tapes.values()):
                self._send_tape(tape)
            self._queue_frees()
            self.stream.send()
            if deadline:
                self.stream.drain(deadline)

    def run(
        self,
        definition: Definition,
        sources: Sequence[Source],
        outputs: Sequence[Spec],
        device: str = "",
        is_own: bool = True,
    ) -> list[Value]:
        """Queues a run of a graph that is already defined, such as a program's.

        Returns its outputs at once. The command goes with the next read, or the next background
        flush. `is_own` says that the graph's labels are lines of this program.
        """
        self.require_alive()
        # Waiting sends the previous run, so the frees of its inputs are queued first.
        with self._lock:
            self._queue_frees()
        self.stream.throttle()
        values = [
            Value(Spec(spec.dtype, spec.shape) if spec.weak else spec.twin(), self)
            for spec in outputs
        ]
        for value, is_view in zip(values, definition.views, strict=True):
            value.is_view = is_view
        inputs = [source for source in sources if type(source) is Value]
        numbers = [source.number for source in sources if type(source) is Scalar]
        probe = self.transfers.transport.probe
        tag = probe.tag(omit_labels=not is_own) if probe else None
        with self._lock:
            self._send_tapes_of(inputs)
            self._definitions.ensure(definition, tag)
            self._queue_run(definition, inputs, numbers, values, device, current_headers(), tag)
            self.stream.hold_last()
        self._flusher.request()
        return values

    def wait(self, values: Sequence[Value], deadline: Deadline) -> None:
        """Waits until the values are computed, and raises the failure of any."""
        self._fetch(values, True, deadline)

    def read(self, values: Sequence[Value], deadline: Deadline) -> list[wire.Array]:
        """Returns a new NumPy array for each value. Small ones share one round trip."""
        self.require_alive()
        copies = [value.local_copy for value in values]
        missing = [value for value, copy in zip(values, copies, strict=True) if copy is None]
        results = iter(self._fetch(missing, False, deadline).results if missing else ())
        arrays = []
        for value, copy in zip(values, copies, strict=True):
            array = self.transfers.receive(next(results), deadline) if copy is None else copy.copy()
            if copy is None and value.spec.nbytes <= LOCAL_COPY_BYTES:
                value.local_copy = array.copy()
            arrays.append(array)
        return arrays

    def _fetch(
        self, values: Sequence[Value], wait_only: bool, deadline: Deadline
    ) -> stream_pb2.Fetched:
        self.require_alive()
        with self._lock:
            self._send_tapes_of(values)
            self._queue_frees()
        self.round_trips += 1
        fetched = self.stream.fetch([value.id for value in values], wait_only, deadline)
        if fetched.HasField("failure"):
            failure = received(fetched.failure.reason, fetched.failure.message)
            failure.request_id = fetched.failure.request_id
            raise within("", failure)
        return fetched

    def _flush_idle(self) -> bool:
        """Sends pending frees, and each tape that has not grown since the last call.

        The flusher's thread calls it. Returns whether anything is left for a later call.
        """
        if self.stream.ended:
            return False
        with self._lock:
            for owner, tape in list(self._tapes.items()):
                if self._lengths.get(tape) == tape.load:
                    self._send_tape(tape)
                    if rest := tape.rest_of_turn():
                        self._tapes[owner], rest.headers = rest, tape.headers
            self._queue_frees()
            self._lengths = {tape: tape.load for tape in self._tapes.values()}
            return self.stream.send_unheld() or bool(self._lengths)

    def _send_tapes_of(self, sources: Sequence[Source]) -> None:
        for source in sources:
            if type(source.tape) is Tape:
                self._send_tape(source.tape)

    def _send_tape(self, tape: Tape) -> None:
        """Queues a tape as one graph, whose outputs are the results that are still referred to."""
        tape.load = CLOSED
        values = [value for value in filter(None, map(dereference, tape.results)) if value.tape]
        if values:
            probe = self.transfers.transport.probe
            definition, inputs, numbers = self._definitions.find(tape, values, probe)
            tag = probe.batch_tag if probe else None
            headers = now.over(tape.headers) if (now := current_headers()) else tape.headers
            self._queue_run(definition, inputs, numbers, values, "", headers, tag)
        self._tapes = {owner: each for owner, each in self._tapes.items() if each is not tape}
        tape.imports.clear()

    def _queue_run(
        self,
        definition: Definition,
        inputs: Sequence[Value],
        numbers: Sequence[wire.Number],
        values: list[Value],
        device: str,
        headers: Headers | None,
        tag: ProfileTag | None,
    ) -> None:
        """Queues the command that runs a defined graph, to compute `values`."""
        self._queue_frees()
        command = stream_pb2.Command()
        if tag is not None:
            command.profile.CopyFrom(tag)
        if headers:
            command.headers.CopyFrom(headers.message())
        run = command.run
        run.hash, run.device = definition.hash, device
        run.input_ids.extend([value.id for value in inputs])
        if definition.packing and self.stream.feature_level:
            run.packed_scalars = definition.packing.pack(*numbers)
        else:
            for number in numbers:
                wire.write_scalar(run.scalars.add(), number)
        ids = self._new_ids(len(values))
        run.output_ids.extend(ids)
        self._track(values, ids, command)

    def _queue_frees(self) -> None:
        """Queues one command that frees all the values collected since the last one."""
        if ids := [value_ref.key for value_ref in self._dropped[:]]:
            self.stream.add(stream_pb2.Command(free=stream_pb2.FreeCommand(ids=ids)))
            for key in ids:
                self._refs.pop(key, None)
            del self._dropped[: len(ids)]

    def _new_ids(self, count: int) -> range:
        self._last_id += count
        return range(self._last_id - count + 1, self._last_id + 1)
