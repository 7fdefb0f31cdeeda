"""The client's end of a session: numbered commands, over a stream that resumes if it breaks."""

import atexit
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from queue import Empty, SimpleQueue

from ndwire._deadline import Deadline
from ndwire._remote.connection import Connection
from ndwire._transfers import Transfers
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
_WINDOW = 64
_MESSAGE_BYTES = 1 << 20
_RECONNECT_SECONDS = 0.1
# A server that refuses connections for this long is reported to those who wait.
_PATIENCE_SECONDS = 5.0


class Stream:
    def __init__(self, transfers: Transfers, deadline: Deadline) -> None:
        self.session_id = transfers.open_session(deadline)
        self.ended: Error | None = None
        """Why the session is over, once it is."""
        self._transfers = transfers
        # No Condition: it is Python code, in which Ctrl-C would leave the lock held or not held.
        self._lock = threading.RLock()
        self._bells: set[SimpleQueue[None]] = set()
        """One for each thread that waits."""
        self._unsent_bytes = 0
        self._numbered = 0
        self._unsent: list[stream_pb2.Command] = []
        self._unacknowledged: deque[stream_pb2.Command] = deque()
        self._fetches: dict[int, stream_pb2.Command] = {}
        self._answers: dict[int, stream_pb2.Fetched] = {}
        self._unfinished_runs = 0
        self._connection = Connection(transfers.transport)
        self._cancel_call: Callable[[], object] = lambda: None
        self._outage: tuple[float, Error] | None = None
        """Since when there has been no stream, and why."""
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._keep_connected, name="ndwire", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def add(self, command: stream_pb2.Command) -> None:
        """Queues a command for the next `send`, which comes at once if much is queued."""
        with self._lock:
            # Python delivers Ctrl-C only around calls, so it cannot come between these.
            command.number = self._numbered = self._numbered + 1
            self._unsent.append(command)
            self._unsent_bytes += command.ByteSize()
            if self._unsent_bytes > _MESSAGE_BYTES:
                self.send()

    def send(self) -> None:
        with self._lock:
            if self._unsent:
                # In this order, Ctrl-C can make a command go twice, which is harmless, but not
                # go missing.
                request = stream_pb2.SessionRequest(commands=self._unsent)
                self._connection.send(request.SerializeToString())
                self._unacknowledged.extend(self._unsent)
                self._unsent, self._unsent_bytes = [], 0

    def fetch(self, ids: Sequence[int], wait_only: bool, deadline: Deadline) -> stream_pb2.Fetched:
        """If the wait is given up, by Ctrl-C or a deadline, the work for it is cancelled."""
        command = stream_pb2.Command(fetch=stream_pb2.FetchCommand(ids=ids, wait_only=wait_only))
        try:
            with self._lock:
                self.add(command)
                self._fetches[command.number] = command
            self._wait(lambda: command.number in self._answers, deadline)
            return self._answers[command.number]
        except (KeyboardInterrupt, Cancelled, DeadlineExceeded) as cause:
            # The silence of a server is no reason to drop the work that it may still finish.
            if not (self._outage and isinstance(cause, DeadlineExceeded)):
                self.add(stream_pb2.Command(cancel=stream_pb2.CancelCommand(ids=ids)))
                self.send()
            raise
        finally:
            with self._lock:
                self._fetches.pop(command.number, None)
                self._answers.pop(command.number, None)

    def throttle(self) -> None:
        if self._backlog() > _WINDOW:
            self._wait(lambda: self._backlog() <= _WINDOW // 2, Deadline())

    def drain(self, deadline: Deadline) -> None:
        """Waits until the server has done everything so far."""
        self._wait(lambda: not self._backlog(), deadline)

    def is_alive(self, deadline: Deadline) -> bool:
        """Whether the session goes on. If its stream is broken, this waits to find out."""
        if self._outage and not self.ended:
            self._wait(lambda: bool(self.ended or not self._outage), deadline)
        return not self.ended

    def abandon(self) -> None:
        """Ends the session without waiting. It takes no lock, so a finalizer may call it."""
        if os.getpid() == self._pid:
            self.ended = self.ended or Cancelled("the client is closed")
            self._cancel_call()

    def close(self) -> None:
        if os.getpid() == self._pid:
            self.abandon()
            # A signal handler may have interrupted code that holds a lock which the thread needs.
            self._thread.join(_PATIENCE_SECONDS)

    def _backlog(self) -> int:
        with self._lock:
            return len(self._unsent) + len(self._unacknowledged) + self._unfinished_runs

    def _wait(self, done: Callable[[], bool], deadline: Deadline) -> None:
        if done():
            return
        self._transfers.transport.count_round_trip()
        began = time.monotonic()
        patience = min(self._transfers.transport.timeout, _PATIENCE_SECONDS)
        bell: SimpleQueue[None] = SimpleQueue()
        is_direct = True
        try:
            self._bells.add(bell)
            self.send()
            with deadline.on_abort(self._notify):
                while not done():
                    deadline.check_abort()
                    ended, outage = self.ended, self._outage
                    if ended and not done():
                        raise within("", ended)
                    if outage and time.monotonic() - max(outage[0], began) > patience:
                        raise within("", outage[1])
                    if not deadline.left:
                        raise deadline.exceeded()
                    if not is_direct:
                        self._connection.recall()
                    elif is_direct := self._connection.read_directly(self._take):
                        continue
                    with suppress(Empty):
                        bell.get(timeout=min(deadline.left, _RECONNECT_SECONDS if outage else 1))
        finally:
            self._bells.discard(bell)

    def _notify(self) -> None:
        for bell in tuple(self._bells):
            bell.put(None)

    def _keep_connected(self) -> None:
        try:
            while not self.ended:
                try:
                    self._converse()
                except Error as cause:
                    if not self.ended:
                        self._broke(cause)
        finally:
            self.ended = self.ended or SessionLost("the session's thread failed")
            self._notify()
            atexit.unregister(self.close)
            self._transfers.close_session(self.session_id)

    def _converse(self) -> None:
        with self._lock:
            # The server skips what it has already seen, except that it answers a fetch again.
            unsure = (*self._unacknowledged, *self._unsent)
            again = {command.number: command for command in unsure} | self._fetches
            connection = self._connection = Connection(self._transfers.transport)
            for number in sorted(again):
                connection.send(
                    stream_pb2.SessionRequest(commands=[again[number]]).SerializeToString()
                )
        with closing(connection.responses(self.session_id, self._started)) as frames:
            for frame in frames:
                if frame is None:
                    self._notify()
                else:
                    self._take(frame)
        raise Unavailable("the server ended the session's stream")

    def _started(self, cancel: Callable[[], object]) -> None:
        self._cancel_call = cancel
        if self.ended:
            cancel()

    def _take(self, frame: bytes) -> None:
        response = stream_pb2.SessionResponse.FromString(frame)
        with self._lock:
            self._outage = None
            self._unfinished_runs = response.unfinished_runs
            while self._unacknowledged and self._unacknowledged[0].number <= response.received:
                self._unacknowledged.popleft()
            # In this order, Ctrl-C cannot leave a fetch neither awaited nor answered.
            if (number := response.fetched.number) in self._fetches:
                self._answers[number] = response.fetched
                del self._fetches[number]
            self._notify()

    def _broke(self, cause: Error) -> None:
        passing = isinstance(cause, Unavailable | DeadlineExceeded) or cause.reason == "SERVER_BUSY"
        with self._lock:
            first = not self._outage
            if passing:
                self._outage = (self._outage[0] if self._outage else time.monotonic(), cause)
            elif not self.ended:
                self.ended = (
                    cause
                    if isinstance(cause, SessionLost | Cancelled | Unauthenticated)
                    else SessionLost(f"the session has ended: {cause}", "SESSION_LOST")
                )
            self._notify()
        if (not first or cause.retry_after) and not self.ended:
            time.sleep(max(_RECONNECT_SECONDS, cause.retry_after or 0))
