"""A client's session: the tapes that its threads record, and when they are sent."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from queue import SimpleQueue

from ndwire._deadline import Deadline
from ndwire._remote.definitions import Definition, Definitions, define
from ndwire._remote.stream import Stream
from ndwire._remote.values import History, Scalar, Source, Tape, Value
from ndwire._transfers import INLINE_BYTES, Transfers
from ndwire.errors import ResourceExhausted, received, within
from ndwire.graph.prune import prune
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec
from ndwire.v1 import stream_pb2
from ndwire.wire import tensors as wire

# A tape is sent when one of its values is read, when it is this long, or when it has stood still
# for this long.
_TAPE_STEPS = 1024
_IDLE_SECONDS = 0.05
# Fetched values up to this size are kept, since consumers of arrays read the same scalar often.
_COPY_BYTES = 1024


class Session:
    """It ends when it is closed, or when nothing refers to it or to its values."""

    def __init__(self, transfers: Transfers, deadline: Deadline) -> None:
        self.transfers = transfers
        self.stream = Stream(transfers, deadline)
        self.histories: list[History] = []
        """One for each gradient under way. They see every thread's steps, so none is missed."""
        self._lock = threading.Lock()
        self._definitions = Definitions(self.stream)
        self._tapes: dict[int, Tape] = {}
        self._last_id = 0
        self._dropped: deque[int] = deque()
        self._chores = _Chores(self)
        weakref.finalize(self, self.stream.abandon).atexit = False

    def drop(self, key: int) -> None:
        """Frees an id soon. It takes no lock, so `__del__` may call it."""
        self._dropped.append(key)
        self._chores.request()

    def require_alive(self) -> None:
        self.transfers.transport.check_process()
        if self.stream.ended:
            raise within("", self.stream.ended)

    def put(self, array: wire.Array, spec: Spec, deadline: Deadline) -> Value:
        self.require_alive()
        value = Value(Spec(spec.dtype, spec.shape), self)
        if spec.nbytes > INLINE_BYTES:
            value.id = self._upload(array, deadline)
            return value
        command = stream_pb2.Command()
        wire.write_bytes(command.put.tensor, array)
        with self._lock:
            self._queue_frees()
            (command.put.id,) = self._new_ids(1)
            self.stream.add(command)
            value.id = command.put.id
        self._chores.request()
        self.stream.throttle()
        return value

    def _upload(self, array: wire.Array, deadline: Deadline) -> int:
        # An unsent tape would keep earlier uploads alive.
        self.flush()
        try:
            return self.transfers.upload(self.stream.session_id, array, deadline).id
        except ResourceExhausted:
            # What was in the way may be about to be freed, or still be read by a run.
            self.flush()
            self.stream.drain(deadline)
            return self.transfers.upload(self.stream.session_id, array, deadline).id

    def record(self, step: Step, inputs: Sequence[Source | None]) -> list[Value]:
        self.require_alive()
        thread = threading.get_ident()
        with self._lock:
            tape = self._tapes.get(thread)
            for source in inputs:
                if isinstance(source, Value) and source.tape and source.tape is not tape:
                    self._send_tape(source.tape)
            if tape is None:
                tape = self._tapes[thread] = Tape()
                self._chores.request()
            values = tape.append(step, inputs, self)
        if len(tape.steps) >= _TAPE_STEPS:
            self.flush()
            self.stream.throttle()
        return values

    def move(self, value: Value, device: str) -> Value:
        """The same elements, held on a device."""
        return self.run(define([], [value.spec], [value.spec]), [value], [value.spec], device)[0]

    def flush(self) -> None:
        """Sends this thread's tape, and whatever else is queued."""
        with self._lock:
            if tape := self._tapes.get(threading.get_ident()):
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
        """Runs a graph that was defined beforehand. It is sent with the next read, or soon."""
        self.require_alive()
        values = [Value(Spec(spec.dtype, spec.shape), self) for spec in outputs]
        with self._lock:
            self._send_tapes_of(sources)
            self._definitions.ensure(definition)
            self._queue_run(definition, sources, values, device)
        self._chores.request()
        self.stream.throttle()
        return values

    def wait(self, values: Sequence[Value], deadline: Deadline) -> None:
        self._fetch(values, True, deadline)

    def read(self, values: Sequence[Value], deadline: Deadline) -> list[wire.Array]:
        """A new array for each value, in one round trip if they are small."""
        self.require_alive()
        missing = [value for value in values if value.copy is None]
        results = iter(self._fetch(missing, False, deadline).results if missing else ())
        wanted = set(missing)
        arrays = []
        for value in values:
            if value in wanted or value.copy is None:
                arrays.append(self.transfers.receive(next(results), deadline))
                if value.spec.nbytes <= _COPY_BYTES:
                    value.copy = arrays[-1].copy()
            else:
                arrays.append(value.copy.copy())
        return arrays

    def _fetch(
        self, values: Sequence[Value], wait_only: bool, deadline: Deadline
    ) -> stream_pb2.Fetched:
        self.require_alive()
        with self._lock:
            self._send_tapes_of(values)
        fetched = self.stream.fetch([value.id for value in values], wait_only, deadline)
        if fetched.HasField("failure"):
            raise received(fetched.failure.reason, fetched.failure.message)
        return fetched

    def tidy(self, lengths: dict[Tape, int]) -> dict[Tape, int]:
        """Sends the frees, and each tape that is still as long as it was. Returns the others."""
        with self._lock:
            for tape in list(self._tapes.values()):
                if lengths.get(tape) == len(tape.steps):
                    self._send_tape(tape)
            self._queue_frees()
            lengths = {tape: len(tape.steps) for tape in self._tapes.values()}
        self.stream.send()
        return lengths

    def _send_tapes_of(self, sources: Sequence[Source]) -> None:
        for source in sources:
            if isinstance(source, Value) and source.tape:
                self._send_tape(source.tape)

    def _send_tape(self, tape: Tape) -> None:
        values = [value for ref in tape.results if (value := ref()) and value.tape]
        if values:
            outputs = [value.spec for value in values]
            steps, needed = prune(tape.steps, outputs, ())
            inputs = [spec for spec in tape.sources if spec in needed]
            definition = self._definitions.find(steps, inputs, outputs)
            self._queue_run(definition, [tape.sources[spec] for spec in inputs], values, "")
        self._tapes = {thread: each for thread, each in self._tapes.items() if each is not tape}
        tape.sources.clear()

    def _queue_run(
        self, definition: Definition, sources: Sequence[Source], values: list[Value], device: str
    ) -> None:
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
        self.stream.add(command)
        for value, key in zip(values, ids, strict=True):
            value.id, value.tape = key, None

    def _queue_frees(self) -> None:
        if ids := [self._dropped.popleft() for _ in range(len(self._dropped))]:
            self.stream.add(stream_pb2.Command(free=stream_pb2.FreeCommand(ids=ids)))

    def _new_ids(self, count: int) -> range:
        self._last_id += count
        return range(self._last_id - count + 1, self._last_id + 1)


class _Chores:
    """A thread that tidies a session shortly after each request, and otherwise sleeps."""

    def __init__(self, session: Session) -> None:
        self._session = weakref.ref(session)
        self._requested = False
        self._alarm: SimpleQueue[bool] = SimpleQueue()
        weakref.finalize(session, self._alarm.put, False).atexit = False
        threading.Thread(target=self._serve, name="ndwire-chores", daemon=True).start()

    def request(self) -> None:
        if not self._requested:
            self._requested = True
            self._alarm.put(True)

    def _serve(self) -> None:
        lengths: dict[Tape, int] = {}
        while self._alarm.get():
            time.sleep(_IDLE_SECONDS)
            self._requested = False
            session = self._session()
            if session is None or session.stream.ended:
                return
            if lengths := session.tidy(lengths):
                self.request()
            del session
