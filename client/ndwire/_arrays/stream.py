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

# A thread that is this many commands ahead of the server pauses, so that no queue grows.
_MAX_BACKLOG = 64
_MESSAGE_BYTES = 1 << 20
_DISCONNECTED_POLL_SECONDS = 0.1
_RECONNECTING: RetryBudget = dict.fromkeys(
    (Transient.UNREACHABLE, Transient.SILENT, Transient.BUSY), math.inf
)
# A server that refuses connections for this long is reported to those who wait.
_RECONNECT_WAIT_SECONDS = 5.0


class CommandStream:
    def __init__(self, transfers: Transfers, deadline: Deadline) -> None:
        self.session_id = transfers.open_session(deadline)
        self.ended: Error | None = None
        """Why the session is over, once it is."""
        self._transfers, self._transport = transfers, transfers.transport
        # No Condition: it is Python code, in which Ctrl-C would leave the lock held or not held.
        self._lock = threading.RLock()
        self._waiters: set[SimpleQueue[None]] = set()
        """One for each thread that waits."""
        self._unsent_bytes = 0
        self._last_number = 0
        self._unsent: list[stream_pb2.Command] = []
        self._unacknowledged: deque[stream_pb2.Command] = deque()
        self._fetches: dict[int, stream_pb2.Command] = {}
        self._fetched: dict[int, stream_pb2.Fetched] = {}
        self._unfinished_runs = 0
        self._duplex: Duplex | None = None
        self._backoff = Backoff(_RECONNECTING)
        self._disconnection: tuple[float, Error] | None = None
        """Since when there has been no stream, and why."""
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._keep_connected, name="ndwire", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def add(self, command: stream_pb2.Command) -> None:
        """Queues a command for the next `send`, which comes at once if much is queued."""
        with self._lock:
            # Python delivers Ctrl-C only around calls, so it cannot come between these.
            command.number = self._last_number = self._last_number + 1
            self._unsent.append(command)
            self._unsent_bytes += command.ByteSize()
            if self._unsent_bytes > _MESSAGE_BYTES:
                self.send()

    def send(self) -> None:
        with self._lock:
            if self._unsent:
                # In this order, Ctrl-C can make a command go twice, which is harmless, but not
                # go missing.
                self._transmit(self._unsent)
                self._unacknowledged.extend(self._unsent)
                self._unsent, self._unsent_bytes = [], 0

    def fetch(self, ids: Sequence[int], wait_only: bool, deadline: Deadline) -> stream_pb2.Fetched:
        """If the wait is given up, by Ctrl-C or a deadline, the work for it is cancelled."""
        command = stream_pb2.Command(fetch=stream_pb2.FetchCommand(ids=ids, wait_only=wait_only))
        try:
            with self._lock:
                self.add(command)
                self._fetches[command.number] = command
            self._wait(lambda: command.number in self._fetched, deadline)
            return self._fetched[command.number]
        except (KeyboardInterrupt, Cancelled, DeadlineExceeded) as cause:
            # The silence of a server is no reason to drop the work that it may still finish.
            if not (self._disconnection and isinstance(cause, DeadlineExceeded)):
                self.add(stream_pb2.Command(cancel=stream_pb2.CancelCommand(ids=ids)))
                self.send()
            raise
        finally:
            with self._lock:
                self._fetches.pop(command.number, None)
                self._fetched.pop(command.number, None)

    def throttle(self) -> None:
        if self._backlog() > _MAX_BACKLOG:
            self._wait(lambda: self._backlog() <= _MAX_BACKLOG // 2, Deadline())

    def drain(self, deadline: Deadline) -> None:
        """Waits until the server has done everything so far."""
        self._wait(lambda: not self._backlog(), deadline)

    def is_alive(self, deadline: Deadline) -> bool:
        """Whether the session goes on. If its stream is broken, this waits to find out."""
        if self._disconnection and not self.ended:
            self._wait(lambda: bool(self.ended or not self._disconnection), deadline)
        return not self.ended

    def close_nowait(self) -> None:
        """Ends the session without waiting. It takes no lock, so a finalizer may call it."""
        if os.getpid() == self._pid:
            self.ended = self.ended or Cancelled("the client is closed")
            if duplex := self._duplex:
                duplex.cancel()

    def close(self) -> None:
        if os.getpid() == self._pid:
            self.close_nowait()
            # A signal handler may have interrupted code that holds a lock which the thread needs.
            self._thread.join(_RECONNECT_WAIT_SECONDS)

    def _transmit(self, commands: Sequence[stream_pb2.Command]) -> None:
        """Sends them if there is a stream. Otherwise they go when there is one."""
        if self._duplex:
            request = stream_pb2.SessionRequest(commands=commands).SerializeToString()
            self._transport.traffic.count(sent=len(request))
            self._duplex.send(request)

    def _backlog(self) -> int:
        with self._lock:
            return len(self._unsent) + len(self._unacknowledged) + self._unfinished_runs

    def _wait(self, done: Callable[[], bool], deadline: Deadline) -> None:
        if done():
            return
        self._transport.traffic.count(round_trips=1)
        began = time.monotonic()
        wait_seconds = min(self._transport.timeout, _RECONNECT_WAIT_SECONDS)
        waiter: SimpleQueue[None] = SimpleQueue()
        is_direct = True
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
                        and time.monotonic() - max(disconnection[0], began) > wait_seconds
                    ):
                        raise within("", disconnection[1])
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

    def _notify(self) -> None:
        for waiter in tuple(self._waiters):
            waiter.put(None)

    def _keep_connected(self) -> None:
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
        response = stream_pb2.SessionResponse.FromString(frame)
        self._transport.traffic.count(received=len(frame))
        with self._lock:
            self._disconnection = None
            self._unfinished_runs = response.unfinished_runs
            while self._unacknowledged and self._unacknowledged[0].number <= response.received:
                self._unacknowledged.popleft()
            # In this order, Ctrl-C cannot leave a fetch neither awaited nor answered.
            if (number := response.fetched.number) in self._fetches:
                self._fetched[number] = response.fetched
                del self._fetches[number]
            self._notify()

    def _on_disconnect(self, cause: Error) -> None:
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
                self._disconnection = (
                    self._disconnection[0] if self._disconnection else time.monotonic(),
                    cause,
                )
            self._notify()
        if pause and not self.ended:
            time.sleep(pause)
