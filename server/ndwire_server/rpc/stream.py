"""One `Session` stream: a thread that reads its commands, and the replies that they earn."""

import threading
from collections import deque
from collections.abc import Iterable
from typing import cast

from ndwire.errors import Error, error, within
from ndwire.v1 import run_pb2, stream_pb2, tensor_pb2
from ndwire.wire.tensors import write_bytes
from ndwire_server.base import logs
from ndwire_server.base.requests import record_failure
from ndwire_server.base.tensor import Tensor
from ndwire_server.rpc.commands import Commands
from ndwire_server.rpc.context import RpcContext
from ndwire_server.rpc.operands import Resources
from ndwire_server.rpc.results import pack_results
from ndwire_server.sessions.dataflow import Dataflow
from ndwire_server.sessions.session import Session, Slot
from ndwire_server.storage.lazy import LazyTensor

# Each keeps its tensors alive until its answer has been sent.
_MAX_FETCHES = 4096


class SessionStream:
    """Serves one `Session` RPC: applies its commands, and reports progress and fetches."""

    def __init__(
        self,
        session: Session,
        dataflow: Dataflow,
        resources: Resources,
        rpc: RpcContext,
    ) -> None:
        self._rpc = rpc
        self._writing = threading.Lock()
        self._session = session
        self._dataflow = dataflow
        self._resources, self._scheduler = resources, resources.scheduler
        self._ready: deque[tuple[stream_pb2.Command, list[Slot]]] = deque()
        self._wakeup = threading.Event()
        self._reader: threading.Thread | None = None
        self._reading = self._is_served = True
        self._asked = self._answered = 0
        self._failure: list[Exception] = []
        """Emptied if nobody will raise it, as its traceback would keep this and its socket."""

    def wake(self) -> None:
        # The reader reports once, at the end of each message.
        if threading.current_thread() is not self._reader:
            self._wakeup.set()

    def detach(self) -> None:
        with self._session.lock:
            if self._session.stream is self:
                self._session.attach(None)

    def serve(self, requests: Iterable[stream_pb2.SessionRequest]) -> None:
        """Becomes the session's stream, and replies until the requests end or it is replaced."""
        session = self._session
        with session.lock:
            session.attach(self)
        self._reader = threading.Thread(target=self._read, args=[requests], daemon=True)
        self._reader.start()
        try:
            while True:
                self._wakeup.wait()
                self._wakeup.clear()
                reading = self._reading
                session.require_open()
                if session.stream is not self:
                    raise error(
                        "STREAM_ENDED",
                        "this stream was replaced, or the server is stopping",
                    )
                self._write()
                if self._failure:
                    raise self._failure.pop()
                if not reading and self._answered == self._asked:
                    return
        finally:
            self.detach()
            self._failure.clear()
            with self._writing:
                self._is_served = False
                self._ready.clear()

    def _read(self, requests: Iterable[stream_pb2.SessionRequest]) -> None:
        logs.current.request_id = self._rpc.request_id
        context = self._rpc.run_context()
        commands = Commands(self._session, self._dataflow, self._resources, context, self._answer)
        try:
            for request in requests:
                self._apply(commands, request)
                if self._rpc.responds_at_once:
                    self._write()
                else:
                    self._wakeup.set()
        except Exception as cause:
            self._failure.append(cause)
            if self._session.stream is not self:
                self._failure.clear()
        finally:
            self._reading = False
            self._wakeup.set()

    def _apply(self, commands: Commands, request: stream_pb2.SessionRequest) -> None:
        self._session.reader = self._reader
        try:
            for command in request.commands:
                self._asked += command.HasField("fetch")
                if self._asked - self._answered > _MAX_FETCHES:
                    raise error("SERVER_BUSY", f"{_MAX_FETCHES} fetches are unanswered")
                commands.apply(command)
        finally:
            commands.start_run()
            self._session.reader = None

    def _answer(self, command: stream_pb2.Command, slots: list[Slot]) -> None:
        if self._session.stream is self:
            self._ready.append((command, slots))

    def _write(self) -> None:
        with self._writing:
            if self._is_served:
                self._rpc.respond(self._response())
            while self._ready:
                self._rpc.respond(self._response())

    def _response(self) -> bytes:
        with self._session.lock:
            response = stream_pb2.SessionResponse(
                received=self._session.received, unfinished_runs=len(self._session.runs)
            )
        if self._ready:
            command, slots = self._ready.popleft()
            self._answered += 1
            response.fetched.number = command.number
            if failure := self._fill(response.fetched, command.fetch, slots):
                response.fetched.failure.reason = failure.reason or ""
                response.fetched.failure.message = str(failure)[:2000]
                response.fetched.failure.request_id = self._rpc.request_id
        return response.SerializeToString()

    def _fill(
        self, fetched: stream_pb2.Fetched, fetch: stream_pb2.FetchCommand, slots: list[Slot]
    ) -> Error | None:
        """Puts the slots' tensors in a fetch's reply, or returns the first failure."""
        for slot in slots:
            if isinstance(slot.value, Error):
                return slot.value
        if fetch.wait_only:
            return None
        tensors = [slot.value for slot in slots if isinstance(slot.value, Tensor)]
        try:
            for tensor in tensors:
                self._scheduler.memory.require_sendable(tensor.array.nbytes, "sending the tensor")
        except Error as refusal:
            logs.current.request_id = self._rpc.request_id
            record_failure("Session.fetch", self._session.tenant, refusal)
            return within("", refusal)

        def handle(index: int, value: object) -> tensor_pb2.Handle:
            return tensor_pb2.Handle(session_id=self._session.id, id=fetch.ids[index])

        values = [cast(Tensor | LazyTensor, slot.value) for slot in slots]
        for result in pack_results(values, run_pb2.RESULT_FORM_UNSPECIFIED, 0, handle):
            if isinstance(result, tensor_pb2.Result):
                fetched.results.append(result)
            else:
                write_bytes(fetched.results.add().tensor, result)
        return None
