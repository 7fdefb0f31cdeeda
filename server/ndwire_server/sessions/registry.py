"""Sessions, their leases and their handles."""

import itertools
import secrets
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ndwire.errors import error, quote
from ndwire.wire.tensors import Array
from ndwire_server.workers.interface import Tensor

DEFAULT_LEASE_SECONDS = 60.0
MAX_LEASE_SECONDS = 3600.0


class Session:
    def __init__(self, owner: str, lease_seconds: float) -> None:
        # Random, so that an id from an earlier run of the server matches nothing.
        self.id = secrets.token_hex(16)
        self.owner = owner
        self.lease_seconds = lease_seconds
        self.expires = time.monotonic() + lease_seconds
        self.users = 0
        self.closed = False
        self._tensors: dict[int, Tensor] = {}
        self._ids = itertools.count(1)

    def hold(self, tensor: Tensor) -> int:
        """Keeps a tensor under an id that this session has never used."""
        if self.closed:
            raise error("SESSION_LOST", f"the session {quote(self.id)} was closed meanwhile")
        key = next(self._ids)
        self._tensors[key] = tensor
        return key

    def get(self, key: int) -> Tensor:
        tensor = self._tensors.get(key)
        if tensor is None:
            raise error("NO_SUCH_HANDLE", f"the session holds no tensor {key}; was it freed?")
        return tensor

    def host_arrays(self) -> Iterator[Array]:
        for tensor in list(self._tensors.values()):
            if not tensor.home:
                yield tensor.array

    def free(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._tensors.pop(key, None)

    def close(self) -> None:
        self.closed = True
        self._tensors.clear()


class Sessions:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._open: dict[str, Session] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._open)

    def open(self, owner: str, lease_seconds: float = 0) -> Session:
        if not lease_seconds >= 0:
            raise error("BAD_ARGUMENT", f"lease_seconds must be 0 or more, not {lease_seconds}")
        session = Session(owner, min(lease_seconds or DEFAULT_LEASE_SECONDS, MAX_LEASE_SECONDS))
        with self._lock:
            if len(self._open) >= self.limit:
                raise error("SERVER_BUSY", f"{self.limit} sessions are open; close one, or wait")
            self._open[session.id] = session
        return session

    @contextmanager
    def use(self, owner: str, session_id: str) -> Iterator[Session]:
        """The session, whose lease stands still meanwhile and then starts again."""
        with self._lock:
            session = self._open.get(session_id)
            if session is None or session.owner != owner:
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

    def close(self, owner: str, session_id: str) -> None:
        with self._lock:
            session = self._open.get(session_id)
            if session is not None and session.owner == owner:
                self._open.pop(session_id).close()

    def expire(self) -> None:
        """Closes each session whose lease has ended."""
        now = time.monotonic()
        with self._lock:
            for session in [s for s in self._open.values() if not s.users and s.expires < now]:
                self._open.pop(session.id).close()
