"""The open sessions, with their tenants and leases."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from ndwire.errors import error, quote
from ndwire_server.base.quotas import Quotas
from ndwire_server.sessions.session import Session

MAX_LEASE_SECONDS = 3600.0


class Sessions:
    """Opens, finds and ends sessions, within the server's limit and each tenant's quota."""

    def __init__(self, limit: int, default_lease_seconds: float, quotas: Quotas) -> None:
        self.limit = limit
        self._default_lease_seconds = default_lease_seconds
        self._quotas = quotas
        self._counts = Counter[str]()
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
            own, free = self._counts[tenant], self.limit - len(self._open)
            if not self._quotas.admits(self._quotas.of(tenant).sessions, own, free):
                whose = f"{own} of this tenant's" if free > 0 else str(self.limit)
                raise error("SERVER_BUSY", f"{whose} sessions are open; close one, or wait")
            self._counts[tenant] += 1
            self._open[session.id] = session
        return session

    @contextmanager
    def use(self, tenant: str, session_id: str) -> Iterator[Session]:
        """Finds a tenant's session, and pauses its lease until the `with` block ends."""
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
                self._remove(session)

    def all(self) -> list[Session]:
        with self._lock:
            return list(self._open.values())

    def end(self, session_id: str) -> str:
        """Closes anybody's session and stops the calls that use it. Says whose it was."""
        with self._lock:
            if not (session := self._open.get(session_id)):
                raise error("SESSION_LOST", f"there is no session {quote(session_id)}")
            self._remove(session)
        for cancelled in session.calls.copy():
            cancelled.set()
        return session.tenant

    def expire(self) -> None:
        """Closes each session whose lease has ended."""
        now = time.monotonic()
        with self._lock:
            for session in [s for s in self._open.values() if not s.users and s.expires < now]:
                self._remove(session)

    def _remove(self, session: Session) -> None:
        del self._open[session.id]
        self._counts[session.tenant] -= 1
        session.close()

    def end_streams(self) -> None:
        """Ends every session's stream, which a server that is stopping would wait for."""
        with self._lock:
            for session in self._open.values():
                session.attach(None)
