"""The open sessions, with their owners and leases."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ndwire.errors import error, quote
from ndwire_server.sessions.session import Session

MAX_LEASE_SECONDS = 3600.0


class Sessions:
    def __init__(self, limit: int, default_lease_seconds: float) -> None:
        self.limit = limit
        self._default_lease_seconds = default_lease_seconds
        self._open: dict[str, Session] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._open)

    def open(self, tenant: str, lease_seconds: float = 0) -> Session:
        if not lease_seconds >= 0:
            raise error("BAD_ARGUMENT", f"lease_seconds must be 0 or more, not {lease_seconds}")
        granted = min(lease_seconds or self._default_lease_seconds, MAX_LEASE_SECONDS)
        session = Session(tenant, granted)
        with self._lock:
            if len(self._open) >= self.limit:
                raise error("SERVER_BUSY", f"{self.limit} sessions are open; close one, or wait")
            self._open[session.id] = session
        return session

    @contextmanager
    def use(self, tenant: str, session_id: str) -> Iterator[Session]:
        """The session, whose lease stands still meanwhile and then starts again."""
        with self._lock:
            session = self._open.get(session_id)
            if session is None or session.tenant != tenant:
                raise error(
                    "SESSION_LOST",
                    f"there is no session {quote(session_id)}: it was closed, its lease ended, "
                    "or the server was restarted",
                )
            session.users += 1
        try:
            yield session
        finally:
            with self._lock:
                session.users -= 1
                session.expires = time.monotonic() + session.lease_seconds

    def close(self, tenant: str, session_id: str) -> None:
        with self._lock:
            session = self._open.get(session_id)
            if session is not None and session.tenant == tenant:
                self._open.pop(session_id).close()

    def all(self) -> list[Session]:
        with self._lock:
            return list(self._open.values())

    def end(self, session_id: str) -> str:
        """Closes anybody's session and stops the calls that use it. Says whose it was."""
        with self._lock:
            if not (session := self._open.pop(session_id, None)):
                raise error("SESSION_LOST", f"there is no session {quote(session_id)}")
            session.close()
        for cancelled in session.calls.copy():
            cancelled.set()
        return session.tenant

    def expire(self) -> None:
        """Closes each session whose lease has ended."""
        now = time.monotonic()
        with self._lock:
            for session in [s for s in self._open.values() if not s.users and s.expires < now]:
                self._open.pop(session.id).close()

    def end_streams(self) -> None:
        """A stream never ends by itself, so a server that is stopping would wait for it."""
        with self._lock:
            for session in self._open.values():
                session.attach(None)
