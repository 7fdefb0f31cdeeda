"""The client's end of a session: numbered commands, over a stream that resumes if it breaks."""

import atexit
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from ndwire._deadline import Deadline
from ndwire._transport.carrier import Duplex
from ndwire._transport.retry import Backoff, RetryBudget, Transient
from ndwire._transport.transfers import Transfers
from ndwire.errors import (
    Cancelled,
    DeadlineExceeded,
    Error,
    SessionLost,
    Unauthenticated,
    Unavailable,
    within,
)
from ndwire.v1 import stream_pb2

# A thread waits when this many commands are unfinished, so that no queue grows without bound.
_MAX_BACKLOG = 64
_MESSAGE_BYTES = 1 << 20
_DISCONNECTED_POLL_SECONDS = 0.1
_RECONNECTING: RetryBudget = dict.fromkeys(
    (Transient.UNREACHABLE, Transient.SILENT, Transient.BUSY), math.inf
)
# A waiting thread raises after this long without a stream. Reconnecting goes on meanwhile.
_RECONNECT_WAIT_SECONDS = 5.0
_CLOSE_SECONDS = 5.0


class _Disconnection(NamedTuple):
    """When the stream broke, and the latest error in reconnecting."""

    since: float
    cause: Error


class CommandStream:
    """Opens a session on the server, and carries its commands and responses.

    Commands are numbered, and kept until the server acknowledges them. A background thread holds
    the `Session` RPC open. If that breaks, the thread opens another and resends what may have been
    lost.
    """

    def __init__(self, transfers: Transfers, deadline: Deadline) -> None:
        opened = transfers.open_session(deadline)
        self.session_id, self.feature_level = opened.session_id, opened.feature_level
        self.ended: Error | None = None
        """The error that ended the session, or None while it is alive."""
        self._transfers, self._transport = transfers, transfers.transport
        # Not a `threading.Condition`: that is Python code, so Ctrl-C inside it could leave its lock
        # in either state.
        self._lock = threading.RLock()
        self._waiters: set[SimpleQueue[None]] = set()
        """A queue for each waiting thread. `_notify` wakes them by putting to each."""
        self._unsent_bytes = 0
        self._last_number = self._held_number = 0
        self._unsent: list[stream_pb2.Command] = []
        self._unacknowledged: deque[stream_pb2.Command] = deque()
        self._fetches: dict[int, stream_pb2.Command] = {}
        self._fetched: dict[int, stream_pb2.Fetched] = {}
        self._unfinished_runs = 0
        self._duplex: Duplex | None = None
        self._backoff = Backoff(_RECONNECTING)
        self._disconnection: _Disconnection | None = None
        """None while the stream works."""
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._keep_connected, name="ndwire", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def add(self, command: stream_pb2.Command) -> None:
        """Numbers a command, and queues it for `send`. A large queue is sent at once."""
        with self._lock:
            # Python delivers Ctrl-C only around calls, so it cannot come between these.
            command.number = self._last_number = self._last_number + 1
            self._unsent.append(command)
            self._unsent_bytes += command.ByteSize()
            if probe := self._transport.probe:
                is_put = command.HasField("put")
                name, labels = ("put", None) if is_put else ("commands", ())
                probe.count(name, labels, count=int(is_put), sent=command.ByteSize())
            if self._unsent_bytes > _MESSAGE_BYTES:
                self.send()

    def send(self) -> None:
        """Sends the queued commands, without waiting for the server."""
        with self._lock:
            if self._unsent:
                # Transmit before clearing the queue. Ctrl-C may then repeat a command, which the
                # server ignores, but cannot lose one.
                self._transmit(self._unsent)
                self._unacknowledged.extend(self._unsent)
                self._unsent, self._unsent_bytes = [], 0

    def hold_last(self) -> None:
        """Has the next `send_unheld` keep back the latest command, and any after it.

        A run can take over only the inputs whose frees reach the server with it, and a program's
        caller drops those after the run is queued.
        """
        self._held_number = self._last_number

    def send_unheld(self) -> bool:
        """Sends the queued commands that `hold_last` does not keep. Returns whether any is left."""
        with self._lock:
            held, self._held_number = self._held_number or math.inf, 0
            if ready := [command for command in self._unsent if command.number < held]:
                self._transmit(ready)
                self._unacknowledged.extend(ready)
                del self._unsent[: len(ready)]
                self._unsent_bytes = sum(command.ByteSize() for command in self._unsent)
            return bool(self._unsent)

    def fetch(self, ids: Sequence[int], wait_only: bool, deadline: Deadline) -> stream_pb2.Fetched:
        """Waits for tensors to be computed, and returns the server's answer.

        With `wait_only`, the answer has no elements. If Ctrl-C or the deadline ends the wait, the
        work on those tensors is cancelled.
        """
        command = stream_pb2.Command(fetch=stream_pb2.FetchCommand(ids=ids, wait_only=wait_only))
        try:
            with self._lock:
                self.add(command)
                self._fetches[command.number] = command
            what = "wait" if wait_only else "read"
            self._wait(lambda: command.number in self._fetched, deadline, what)
            if probe := self._transport.probe:
                probe.count(what, received=self._fetched[command.number].ByteSize())
            return self._fetched[command.number]
        except (KeyboardInterrupt, Cancelled, DeadlineExceeded) as cause:
            # A timeout while disconnected cancels nothing, since the server may yet finish the
            # work.
            if not (self._disconnection and isinstance(cause, DeadlineExceeded)):
                self.add(stream_pb2.Command(cancel=stream_pb2.CancelCommand(ids=ids)))
                self.send()
            raise
        finally:
            with self._lock:
                self._fetches.pop(command.number, None)
                self._fetched.pop(command.number, None)

    def throttle(self) -> None:
        """Waits for the server to catch up, if too many commands are unfinished."""
        if self._backlog() > _MAX_BACKLOG:
            self._wait(lambda: self._backlog() <= _MAX_BACKLOG // 2, Deadline(), "backlog")

    def drain(self, deadline: Deadline) -> None:
        """Waits until the server has done everything so far."""
        self._wait(lambda: not self._backlog(), deadline, "backlog")

    def is_alive(self, deadline: Deadline) -> bool:
        """Returns whether the session is alive. While disconnected, it waits to find out."""
        if self._disconnection and not self.ended:
            self._wait(lambda: bool(self.ended or not self._disconnection), deadline, "reconnect")
        return not self.ended

    def close_nowait(self) -> None:
        """Ends the session without waiting. It takes no lock, so a finalizer may call it."""
        if os.getpid() == self._pid:
            self.ended = self.ended or Cancelled("the client is closed")
            if duplex := self._duplex:
                duplex.cancel()

    def close(self) -> None:
        """Ends the session, and waits for the background thread to close it on the server."""
        if os.getpid() == self._pid:
            self.close_nowait()
            # The wait is bounded, since a signal handler may be calling this while the code that it
            # interrupted holds a lock that the thread needs.
            self._thread.join(_CLOSE_SECONDS)

    def _transmit(self, commands: Sequence[stream_pb2.Command]) -> None:
        """Writes commands to the stream. While disconnected, `_run_stream` sends them later."""
        if self._duplex:
            request = stream_pb2.SessionRequest(commands=commands).SerializeToString()
            self._transport.traffic.count(sent=len(request))
            self._duplex.send(request)

    def _backlog(self) -> int:
        with self._lock:
            return len(self._unsent) + len(self._unacknowledged) + self._unfinished_runs

    def _wait(self, done: Callable[[], bool], deadline: Deadline, what: str) -> None:
        """Sends what is queued, and blocks until `done()` is true. A profile calls that `what`.

        The thread first reads responses itself, which saves a hand-off from the background thread.
        If none comes soon, it sleeps until that thread wakes it.
        """
        if done():
            return
        self._transport.traffic.count(round_trips=1)
        began = time.monotonic()
        wait_seconds = min(self._transport.timeout, _RECONNECT_WAIT_SECONDS)
        waiter: SimpleQueue[None] = SimpleQueue()
        is_direct, probe = True, self._transport.probe
        span = probe.span("wait", what) if probe else None
        try:
            self._waiters.add(waiter)
            self.send()
            with deadline.on_abort(self._notify):
                while not done():
                    deadline.check_abort()
                    ended, disconnection = self.ended, self._disconnection
                    if ended and not done():
                        raise within("", ended)
                    if (
                        disconnection
                        and time.monotonic() - max(disconnection.since, began) > wait_seconds
                    ):
                        raise within("", disconnection.cause)
                    if not deadline.remaining:
                        raise deadline.exceeded()
                    if not (duplex := self._duplex):
                        is_direct = False
                    elif not is_direct:
                        duplex.resume_reading()
                    elif is_direct := duplex.read_directly(self._on_response):
                        continue
                    with suppress(Empty):
                        waiter.get(
                            timeout=min(
                                deadline.remaining,
                                _DISCONNECTED_POLL_SECONDS if disconnection else 1,
                            )
                        )
        finally:
            self._waiters.discard(waiter)
            if span:
                span.round_trips = 1
                span.end()

    def _notify(self) -> None:
        for waiter in tuple(self._waiters):
            waiter.put(None)

    def _keep_connected(self) -> None:
        """The background thread: runs one stream after another until the session ends."""
        try:
            while not self.ended:
                try:
                    self._run_stream()
                except Error as cause:
                    if not self.ended:
                        self._on_disconnect(cause)
        finally:
            self.ended = self.ended or SessionLost("the session's thread failed")
            self._notify()
            atexit.unregister(self.close)
            self._transfers.close_session(self.session_id)

    def _run_stream(self) -> None:
        """Opens a `Session` RPC, resends unconfirmed commands, and reads until it fails."""
        hello = stream_pb2.SessionRequest(session_id=self.session_id)
        duplex = self._transport.open_session_stream(hello.SerializeToString())
        try:
            with self._lock:
                self._duplex = duplex
                # The server skips what it has already seen, except that it answers a fetch again.
                unconfirmed = (*self._unacknowledged, *self._unsent)
                to_resend = {command.number: command for command in unconfirmed} | self._fetches
                for number in sorted(to_resend):
                    self._transmit([to_resend[number]])
            if self.ended:
                return
            with closing(duplex.responses()) as frames:
                for frame in frames:
                    if frame is None:
                        self._notify()
                    else:
                        self._on_response(frame)
        finally:
            duplex.cancel()
        raise Unavailable("the server ended the session's stream")

    def _on_response(self, frame: bytes) -> None:
        """Drops the commands that a response acknowledges, stores its answer, and wakes waiters."""
        response = stream_pb2.SessionResponse.FromString(frame)
        self._transport.traffic.count(received=len(frame))
        with self._lock:
            self._disconnection = None
            self._unfinished_runs = response.unfinished_runs
            while self._unacknowledged and self._unacknowledged[0].number <= response.received:
                self._unacknowledged.popleft()
            # Store the answer before forgetting the fetch, so that Ctrl-C cannot lose both.
            if (number := response.fetched.number) in self._fetches:
                self._fetched[number] = response.fetched
                del self._fetches[number]
            self._notify()

    def _on_disconnect(self, cause: Error) -> None:
        """Pauses before a reconnection, or ends the session if the error is permanent."""
        if not self._disconnection:
            self._backoff = Backoff(_RECONNECTING)
        pause = self._backoff.pause_after(cause)
        if pause is None and not isinstance(cause, SessionLost | Cancelled | Unauthenticated):
            cause = SessionLost(f"the session has ended: {cause}", "SESSION_LOST")
        elif pause is None:
            cause = self._transport.explain(cause)
        with self._lock:
            if pause is None:
                self.ended = self.ended or cause
            else:
                since = self._disconnection.since if self._disconnection else time.monotonic()
                self._disconnection = _Disconnection(since, cause)
            self._notify()
        if pause and not self.ended:
            time.sleep(pause)
