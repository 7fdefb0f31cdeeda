"""One RPC, from its arrival to its end: who calls, the place that it takes, and its record."""

import itertools
import logging
import math
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

import grpc

from ndwire.errors import Error, Unauthenticated, error
from ndwire_server import logs
from ndwire_server.access import ANONYMOUS, Access, Caller, Tokens
from ndwire_server.meter import METER
from ndwire_server.workers.interface import Terms

log = logging.getLogger(__name__)

_RUN = secrets.token_hex(3)
_NUMBERS = itertools.count(1)
# When every place is taken, one whose client has been silent for this long is given away.
_EVICTION_SECONDS = 2.0
# A client's deadline ends a little before the server's copy of it.
_LATE_SECONDS = 0.25
_SHORTEST_HINT, _LONGEST_HINT = 0.05, 2.0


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


class Visit:
    """What a servicer gets in place of gRPC's context."""

    def __init__(self, method: str, context: grpc.ServicerContext, room: Room) -> None:
        self.method = method
        self.context = context
        self.began = time.monotonic()
        self.request_id = logs.current.request_id = f"{_RUN}-{next(_NUMBERS):x}"
        self.caller = Caller("")
        self.cancelled = threading.Event()
        """Is set when the RPC ends. A handler runs on after that unless it looks."""
        self.waiting_since = math.inf
        """Since when it has waited for its client to send or to read."""
        self.is_last = False
        """The server is stopping, so this may only finish what a session has begun."""
        self._room = room
        self._authorization = ""
        self._is_replying = False

    @property
    def owner(self) -> str:
        return self.caller.name

    def admit(self, access: Access | None) -> None:
        """Without `access`, anybody may call. It comes before any message is read."""
        for key, value in self.context.invocation_metadata():
            if key == "authorization":
                self._authorization = str(value)
            elif key == "ndwire-retry":
                METER.retried("client")
        if access and access.tokens:
            self.caller = access.tokens.identify(self._authorization)
        elif access:
            self.caller = ANONYMOUS if access.is_open else self._certified()
        self._room.enter(self)
        if not self.context.add_callback(self._ended):
            self.cancelled.set()

    def check_again(self, tokens: Tokens) -> None:
        """Cuts it off if its token has since been revoked, or given another name or role."""
        with suppress(Unauthenticated):
            if not self.owner or tokens.identify(self._authorization) == self.caller:
                return
        self.context.cancel()

    def _certified(self) -> Caller:
        facts = self.context.auth_context()
        names = [
            *facts.get("x509_common_name", ()),
            *facts.get("x509_subject_alternative_name", ()),
        ]
        if not names:
            raise error("BAD_TOKEN", "the client's certificate has no name")
        return Caller(names[0].decode(errors="backslashreplace"))

    def terms(self, patience: float = 0) -> Terms:
        # With no deadline, gRPC reports billions of years.
        left = self.context.time_remaining()
        deadline = time.monotonic() + left if left < 1e9 else math.inf
        return Terms(self.cancelled, deadline=deadline, owner=self.owner, patience=patience)

    def refuse_if_last(self) -> None:
        if self.is_last:
            raise error("SHUTTING_DOWN", "the server is stopping, and takes no new work")

    def read(self, messages: Iterator[bytes], may_idle: bool = False) -> Iterator[bytes]:
        """With `may_idle`, the client may take any time over each message but the first."""
        is_watched = True
        while True:
            since = time.monotonic()
            if is_watched:
                self.waiting_since = since
            if (message := next(messages, None)) is not None:
                METER.moved("received", len(message), is_watched * (time.monotonic() - since))
            if is_watched:
                self.waiting_since, is_watched = math.inf, not may_idle
            if message is None:
                return
            yield message

    def begin_sending(self) -> None:
        self.waiting_since = time.monotonic()

    def end_sending(self, size: int) -> None:
        since, self.waiting_since = self.waiting_since, math.inf
        METER.moved("sent", size, max(time.monotonic() - since, 0))

    def drop(self) -> None:
        fields = {"request_id": self.request_id, "method": self.method, "name": self.owner}
        log.warning("a client that neither sends nor reads is cut off", extra={"fields": fields})
        self.context.cancel()

    def finish(self, failure: Error | None, is_replying: bool = False) -> None:
        """A reply that `is_replying` keeps its place until the client has read it."""
        if is_replying:
            self._is_replying = True
            self.begin_sending()
        if not is_replying or self.cancelled.is_set():
            self._room.leave(self)
        if failure and self.cancelled.is_set():
            is_late = self.context.time_remaining() < _LATE_SECONDS
            status, reason = "DEADLINE_EXCEEDED" if is_late else "CANCELLED", ""
        else:
            status, reason = (failure.code, failure.reason or "") if failure else ("OK", "")
        logs.request(self.method, self.owner, status, reason, time.monotonic() - self.began)
        logs.current.request_id = ""

    def _ended(self) -> None:
        self.cancelled.set()
        if self._is_replying:
            self._room.leave(self)
