"""One RPC, from its arrival to its end: who calls, the place that it takes, and its record."""

import itertools
import logging
import math
import secrets
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import grpc
from google.protobuf.message import DecodeError

from ndwire.errors import Error, error, within
from ndwire.wire.lane import Broken
from ndwire.wire.tensors import Array
from ndwire_server import logs
from ndwire_server.access import Caller
from ndwire_server.meter import METER
from ndwire_server.workers.host_memory import out_of_memory
from ndwire_server.workers.interface import Terms

log = logging.getLogger(__name__)

_RUN = secrets.token_hex(3)
_NUMBERS = itertools.count(1)
_NOBODY = Caller("")
# When every place is taken, one whose client has been silent for this long is given away.
_EVICTION_SECONDS = 2.0
# A client's deadline ends a little before the server's copy of it.
_LATE_SECONDS = 0.25
_SHORTEST_HINT, _LONGEST_HINT = 0.05, 2.0
_HINT_SECONDS = {"SERVER_BUSY": 0.5, "MEMORY_BUSY": 0.25}


class Room:
    """Places for one kind of RPC, so that no kind can take the threads of another."""

    def __init__(self, size: int, what: str) -> None:
        self.size = size
        self.visits: set[Visit] = set()
        self._what = what
        self._usual_seconds = 0.0
        self._lock = threading.Lock()

    def enter(self, visit: "Visit") -> None:
        with self._lock:
            if len(self.visits) >= self.size and not self._drop_stalled(_EVICTION_SECONDS, 1):
                refusal = error("SERVER_BUSY", f"{self.size} {self._what} are open; try again")
                refusal.retry_after = min(max(self._usual_seconds, _SHORTEST_HINT), _LONGEST_HINT)
                raise refusal
            self.visits.add(visit)

    def leave(self, visit: "Visit") -> None:
        with self._lock:
            self.visits.discard(visit)
            self._usual_seconds += (time.monotonic() - visit.began - self._usual_seconds) / 16

    def drop_stalled(self, seconds: float) -> None:
        with self._lock:
            self._drop_stalled(seconds, None)

    def _drop_stalled(self, seconds: float, most: int | None) -> bool:
        since = time.monotonic() - seconds
        stalled = [visit for visit in self.visits if visit.waiting_since < since]
        for visit in sorted(stalled, key=lambda each: each.waiting_since)[:most]:
            self.visits.discard(visit)
            visit.drop()
        return bool(stalled)


class Visit(ABC):
    """What a servicer knows of its RPC, whether that came by gRPC or on a lane."""

    responds_at_once = False
    """Whether it has `respond`."""

    def __init__(self, method: str, room: Room, seconds: float) -> None:
        self.method = method
        self.began = time.monotonic()
        self.deadline = self.began + seconds
        self.request_id = logs.current.request_id = f"{_RUN}-{next(_NUMBERS):x}"
        self.caller = _NOBODY
        self.cancelled = threading.Event()
        """Is set when the RPC is cut short. A handler runs on after that unless it looks."""
        self.waiting_since = math.inf
        """Since when it has waited for its client to send or to read."""
        self.is_last = False
        """The server is stopping, so this may only finish what a session has begun."""
        self._room = room

    @abstractmethod
    def cut(self) -> None:
        """Ends the RPC, without a word to its client."""

    @abstractmethod
    def when_ended(self, callback: Callable[[], None]) -> bool:
        """Has it called when the RPC ends. False if that has happened already."""

    @abstractmethod
    def fill(self, array: Array, messages: Iterator[bytes]) -> None:
        """Reads the rest of the request, which is the elements of this array."""

    def respond(self, response: bytes) -> None:
        """Sends one of a stream's responses, from any thread."""
        raise NotImplementedError

    @property
    def owner(self) -> str:
        return self.caller.name

    def terms(self, patience: float = 0) -> Terms:
        return Terms(self.cancelled, "", False, None, False, self.deadline, self.owner, patience)

    def refuse_if_last(self) -> None:
        if self.is_last:
            raise error("SHUTTING_DOWN", "the server is stopping, and takes no new work")

    def begin_sending(self) -> None:
        self.waiting_since = time.monotonic()

    def end_sending(self, size: int) -> None:
        since, self.waiting_since = self.waiting_since, math.inf
        METER.moved("sent", size, max(time.monotonic() - since, 0))

    def drop(self) -> None:
        # A lane that is merely idle has done no wrong.
        if self.method != "OpenLane":
            fields = {"request_id": self.request_id, "method": self.method, "name": self.owner}
            message = "a client that neither sends nor reads is cut off"
            log.warning(message, extra={"fields": fields})
        self.cut()

    def failure(self, cause: Exception) -> Error:
        """What the client is told. It has no traceback, which would hold the request's tensors."""
        if isinstance(cause, Error):
            failure = within("", cause)
        elif isinstance(cause, DecodeError):
            failure = error("BAD_MESSAGE", f"the request is not a valid {self.method} message")
        elif isinstance(cause, MemoryError):
            failure = out_of_memory()
        elif isinstance(cause, grpc.RpcError | Broken):
            failure = error("CANCELLED", "the request's stream was cut")
        else:
            log.error("%s failed", self.method, exc_info=cause)
            failure = error("INTERNAL", f"{self.method} failed inside the server: see its log")
        traceback.clear_frames(cause.__traceback__)
        failure.request_id = self.request_id
        if failure.retry_after is None:
            failure.retry_after = _HINT_SECONDS.get(failure.reason or "")
        return failure

    def record(self, failure: Error | None, moved: tuple[int, int] = (0, 0)) -> None:
        now = time.monotonic()
        if failure and self.cancelled.is_set():
            is_late = self.deadline - now < _LATE_SECONDS
            status, reason = "DEADLINE_EXCEEDED" if is_late else "CANCELLED", ""
        else:
            status, reason = (failure.code, failure.reason or "") if failure else ("OK", "")
        logs.request(self.method, self.owner, status, reason, now - self.began, moved)
        logs.current.request_id = ""
