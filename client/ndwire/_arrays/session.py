"""A client's session: the tapes that its threads record, and when they are sent."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial

from ndwire._arrays.definitions import Definition, DefinitionCache, define
from ndwire._arrays.flusher import Flusher
from ndwire._arrays.stream import CommandStream
from ndwire._arrays.values import LOCAL_COPY_BYTES, GradientTape, Scalar, Source, Tape, Value
from ndwire._deadline import Deadline
from ndwire._transport.retry import WHILE_MEMORY_IS_BUSY, retry
from ndwire._transport.transfers import INLINE_BYTES, Transfers
from ndwire.errors import ResourceExhausted, received, within
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec
from ndwire.v1 import stream_pb2
from ndwire.wire import tensors as wire

# A tape is sent when one of its values is read, when it is this long, or when it stops growing.
_TAPE_STEPS = 1024

# Its length changes in the child of a fork, which is quicker to test than the process id.
_FORKS: list[None] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=partial(_FORKS.append, None))


class _ValueRef(weakref.ref[Value]):
    """A weak reference to a value, which remembers the id to free when the value dies."""

    key = 0


def _tape_key() -> int:
    """Identifies the current asyncio task, or else the current thread.

    Each has its own tape, so that cancelling one's work does not cancel another's.
    """
    # `get_running_loop` would raise, which takes longer than recording an op.
    loop = asyncio._get_running_loop()
    return id(asyncio.current_task(loop)) if loop else threading.get_ident()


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
        """Each tape's length at the last background flush, to tell which are still growing."""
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

    def record(self, step: Step, inputs: Sequence[Source | None]) -> list[Value]:
        """Appends a checked step to this thread's tape, and returns its outputs.

        An input that is still on another thread's tape has that tape queued first.
        """
        # `require_alive` calls `os.getpid`, which takes as long as the rest of this method.
        if self.stream.ended or self._forks != len(_FORKS):
            self.require_alive()
        owner = _tape_key()
        with self._lock:
            tape = self._tapes.get(owner)
            if tape is None:
                tape = self._tapes[owner] = Tape()
                self._flusher.request()
            for source in inputs:
                if source and source.tape is not tape and source.tape:
                    self._send_tape(source.tape)
            values = tape.append(step, inputs, self)
        if len(tape.steps) >= _TAPE_STEPS:
            self.flush()
            self.stream.throttle()
        return values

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

    def run(
        self,
        definition: Definition,
        sources: Sequence[Source],
        outputs: Sequence[Spec],
        device: str = "",
    ) -> list[Value]:
        """Queues a run of a graph that is already defined, such as a program's.

        Returns its outputs at once. The command goes with the next read, or the next background
        flush.
        """
        self.require_alive()
        values = [
            Value(Spec(spec.dtype, spec.shape) if spec.weak else spec.twin(), self)
            for spec in outputs
        ]
        with self._lock:
            self._send_tapes_of(sources)
            self._definitions.ensure(definition)
            self._queue_run(definition, sources, values, device)
        self._flusher.request()
        self.stream.throttle()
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

        The flusher's thread calls it. Returns whether any tape is left for a later call.
        """
        if self.stream.ended:
            return False
        with self._lock:
            for tape in list(self._tapes.values()):
                if self._lengths.get(tape) == len(tape.steps):
                    self._send_tape(tape)
            self._queue_frees()
            self._lengths = {tape: len(tape.steps) for tape in self._tapes.values()}
        self.stream.send()
        return bool(self._lengths)

    def _send_tapes_of(self, sources: Sequence[Source]) -> None:
        for source in sources:
            if source.tape:
                self._send_tape(source.tape)

    def _send_tape(self, tape: Tape) -> None:
        """Queues a tape as one graph, whose outputs are the results that are still referred to."""
        values = [value for ref in tape.results if (value := ref()) and value.tape]
        if values:
            outputs = [value.spec for value in values]
            definition, used = self._definitions.find(tape.steps, list(tape.sources), outputs)
            sources = list(tape.sources.values())
            self._queue_run(definition, [sources[index] for index in used], values, "")
        self._tapes = {owner: each for owner, each in self._tapes.items() if each is not tape}
        tape.sources.clear()

    def _queue_run(
        self, definition: Definition, sources: Sequence[Source], values: list[Value], device: str
    ) -> None:
        """Queues the command that runs a defined graph on the sources, to compute `values`."""
        self._queue_frees()
        command = stream_pb2.Command()
        run = command.run
        run.hash, run.device = definition.hash, device
        for source in sources:
            if isinstance(source, Scalar):
                wire.write_scalar(run.scalars.add(), source.number)
            else:
                run.input_ids.append(source.id)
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
