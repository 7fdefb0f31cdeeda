"""A client's connection, and the default connection for ops that have no remote operand."""

import os
import threading
from contextvars import ContextVar
from functools import cache

from ndwire._arrays.session import Session
from ndwire._deadline import Deadline
from ndwire._transport.credentials import credentials
from ndwire._transport.transfers import Transfers
from ndwire._transport.transport import DEFAULT_TIMEOUT, Transport
from ndwire.errors import InvalidArgument
from ndwire.wire.address import DEFAULT_ADDRESS


class Connection:
    """The state that a client shares with its jobs and tensors: a transport and a session."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.transfers = Transfers(self.transport)
        self._session: Session | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return Connection, (self.transport,)

    def session(self, deadline: Deadline) -> Session:
        """Returns the session for new arrays, and opens one if there is none or it was lost."""
        self.transport.check_process()
        session = self._session
        if session and session.stream.is_alive(deadline):
            return session
        with self._lock:
            if self._session is None or self._session.stream.ended:
                self._session = Session(self.transfers, deadline, self.session)
            return self._session

    def flush(self, deadline: Deadline | None = None) -> None:
        """Sends all recorded work, if there is any. With a deadline, it waits for that to end."""
        if self._session and not self._session.stream.ended:
            self._session.flush_all(deadline)

    def close(self) -> None:
        if self._session:
            self._session.stream.close()
        self.transfers.close()


_DEFAULTS: ContextVar[tuple[Connection, ...]] = ContextVar("ndwire.entered", default=())
"""The connections whose `with` blocks this thread or task is in, innermost last."""
_ENTERED: dict[Connection, int] = {}
"""Those of every thread, with the id of the process that entered them."""


def push_default(connection: Connection) -> None:
    _DEFAULTS.set((*_DEFAULTS.get(), connection))
    _ENTERED[connection] = os.getpid()


def pop_default(connection: Connection) -> None:
    _DEFAULTS.set(tuple(each for each in _DEFAULTS.get() if each is not connection))
    _ENTERED.pop(connection, None)


@cache
def _connection_to(address: str, pid: int) -> Connection:
    """Returns a process-wide connection. `pid` is in the key so that a fork gets its own."""
    return Connection(
        Transport(
            address, timeout=DEFAULT_TIMEOUT, shared_memory=True, credentials=credentials(address)
        )
    )


def any_connection() -> Connection:
    """Returns the default connection, or one that another thread entered, or else `connect()`'s.

    A NumPy program's thread pools know nothing of clients, so they use their process's.
    """
    pid = os.getpid()
    entered = [each for each in (*_ENTERED, *_DEFAULTS.get()) if _ENTERED.get(each) == pid]
    address = os.environ.get("NDWIRE_ADDRESS") or DEFAULT_ADDRESS
    return entered[-1] if entered else _connection_to(address, pid)


def default_connection() -> Connection:
    """Returns the connection of the innermost `with` block, or else one to `NDWIRE_ADDRESS`."""
    if entered := _DEFAULTS.get():
        return entered[-1]
    if address := os.environ.get("NDWIRE_ADDRESS"):
        return _connection_to(address, os.getpid())
    raise InvalidArgument(
        "there is no client to run this on: pass a remote array, "
        "use `with ndwire.connect(...)`, or set NDWIRE_ADDRESS"
    )
