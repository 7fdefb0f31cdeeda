"""The byte streams that a lane runs on: their interface, and the two kinds that are sockets."""

import math
import select
import socket
import ssl
import sys
import threading
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import TypeAlias

from ndwire.errors import Error

Bytes: TypeAlias = bytes | memoryview

_READ_AHEAD_BYTES = 1 << 16
_LONGEST_IDLE_SECONDS = 32767
# TLS encrypts and decrypts this much at a time, which stays in a core's cache.
_TLS_BYTES = 1 << 18
_RECORD_BYTES = 1 << 14


class Broken(Exception):
    """The pipe has ended or run out of time, and is of no more use."""


class Pipe(ABC):
    """A reliable two-way stream of bytes. One thread may write while another reads."""

    def __init__(self) -> None:
        self.has_ended = False
        self.failure: Error | None = None
        """Why it ended, if that is known."""
        self._deadline = math.inf

    def set_deadline(self, seconds: float) -> None:
        """Makes any wait raise `Broken` once this many seconds have passed."""
        self._deadline = time.monotonic() + seconds

    def end(self, failure: Error | None = None) -> None:
        """Closes the pipe, and wakes the threads that wait at either end.

        It takes no lock, so a finalizer or a signal handler may call it.
        """
        if not self.has_ended:
            self.failure, self.has_ended = failure, True

    def acknowledge(self) -> None:
        """Tells the writer that it can let go of what has been read."""
        return

    @abstractmethod
    def write(self, data: Bytes) -> None:
        """Writes all of the data, which must stay unchanged until the other end has answered."""

    @abstractmethod
    def write_some(self, data: bytes) -> bytes:
        """Writes as much as needs no wait. What it returns must go to `write_rest` next."""

    def write_rest(self, rest: bytes) -> None:
        """Finishes a `write_some`, and waits if it must."""
        self.write(rest)

    @abstractmethod
    def read(self, wanted: int) -> bytes:
        """Waits for data, and returns at least one byte.

        The caller knows that `wanted` bytes are coming, so it may wait for that many. It may also
        return more.
        """

    @abstractmethod
    def read_into(self, view: memoryview) -> int:
        """Fills at least one byte of the view, and returns how many."""

    @abstractmethod
    def is_readable(self, seconds: float) -> bool:
        """Waits at most that long for something to read."""


class SocketPipe(Pipe):
    """A connected socket, which it closes when no thread refers to the pipe any more."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        self.socket = connection
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)
        connection.setblocking(True)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

    def __del__(self) -> None:
        self.socket.close()

    def keep_alive(self, seconds: float) -> None:
        """Turns on TCP keepalive, so that the pipe breaks after about that long a silence.

        gRPC's own pings would not notice, since they use another connection.
        """
        assert sys.platform == "linux"
        if self.socket.family != socket.AF_UNIX:
            half = int(min(max(seconds / 2, 1), _LONGEST_IDLE_SECONDS))
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
            for option, value in (
                (socket.TCP_KEEPIDLE, half),
                (socket.TCP_KEEPINTVL, 1),
                (socket.TCP_USER_TIMEOUT, 2000 * half),
            ):
                self.socket.setsockopt(socket.IPPROTO_TCP, option, value)

    def set_deadline(self, seconds: float) -> None:
        if seconds == math.inf != self._deadline:
            self.socket.setblocking(True)
        self._deadline = time.monotonic() + seconds

    def end(self, failure: Error | None = None) -> None:
        super().end(failure)
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def write(self, data: Bytes) -> None:
        try:
            if self._deadline != math.inf:
                self._apply_deadline()
            self.socket.sendall(data, socket.MSG_NOSIGNAL)
        except OSError as cause:
            raise self._broken(cause) from None

    def write_some(self, data: bytes) -> bytes:
        try:
            return data[self.socket.send(data, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL) :]
        except OSError as cause:
            if not cause.errno:
                raise
            return data

    def read(self, wanted: int) -> bytes:
        try:
            if self._deadline != math.inf:
                self._apply_deadline()
            # A short frame then takes one system call, and not one for each of its parts.
            if wanted < _READ_AHEAD_BYTES:
                data = self.socket.recv(_READ_AHEAD_BYTES)
            else:
                data = self.socket.recv(wanted, socket.MSG_WAITALL)
        except OSError as cause:
            raise self._broken(cause) from None
        if not data:
            raise Broken
        return data

    def read_into(self, view: memoryview) -> int:
        return self._receive_into(view, socket.MSG_WAITALL)

    def is_readable(self, seconds: float) -> bool:
        return bool(self._poller.poll(1000 * seconds))

    def _receive_into(self, view: memoryview, flags: int) -> int:
        try:
            if self._deadline != math.inf:
                self._apply_deadline()
            count = self.socket.recv_into(view, 0, flags)
        except OSError as cause:
            raise self._broken(cause) from None
        if not count:
            raise Broken
        return count

    def _broken(self, cause: OSError) -> Exception:
        """Converts a socket's error to `Broken`.

        A `TimeoutError` that a signal handler raised during the call is returned as it is.
        """
        return Broken() if cause.errno or time.monotonic() >= self._deadline else cause

    def _apply_deadline(self) -> None:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self.socket.settimeout(left)


class TlsPipe(SocketPipe):
    """A socket with TLS on it.

    Two threads cannot share an `ssl.SSLSocket`, and it makes up to two system calls for each
    16 KiB. So this encrypts in memory, under a lock that is never held during a wait.
    """

    def __init__(self, connection: socket.socket, context: ssl.SSLContext) -> None:
        super().__init__(connection)
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        is_server = context.protocol == ssl.PROTOCOL_TLS_SERVER
        self._tls = context.wrap_bio(self._incoming, self._outgoing, is_server)
        self._buffer = memoryview(bytearray(_TLS_BYTES))
        self._lock = threading.Lock()

    def handshake(self) -> bytes:
        """Does the TLS handshake, and returns the peer's certificate in DER, or b"" for none."""
        while True:
            try:
                self._tls.do_handshake()
                return self._tls.getpeercert(binary_form=True) or b""
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLError:
                raise Broken from None
            finally:
                if self._outgoing.pending:
                    self.write_rest(self._outgoing.read())
            self._refill()

    def write(self, data: Bytes) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _TLS_BYTES):
            super().write(self._encrypt(view[start : start + _TLS_BYTES]))

    def write_some(self, data: bytes) -> bytes:
        return super().write_some(self._encrypt(data))

    def write_rest(self, rest: bytes) -> None:
        super().write(rest)

    def read(self, wanted: int) -> bytes:
        if not self._has_input():
            self._refill()
        while True:
            try:
                with self._lock:
                    if data := self._tls.read(_RECORD_BYTES):
                        return data
                raise Broken
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLError:
                raise Broken from None
            self._refill()

    def read_into(self, view: memoryview) -> int:
        filled, size = 0, len(view)
        while filled < size:
            try:
                with self._lock:
                    while filled < size:
                        count: int = self._tls.read(size - filled, view[filled:])  # type: ignore[assignment]
                        if not count:
                            raise Broken
                        filled += count
            except ssl.SSLWantReadError:
                self._refill()
            except ssl.SSLError:
                raise Broken from None
        return filled

    def is_readable(self, seconds: float) -> bool:
        return self._has_input() or super().is_readable(seconds)

    def _has_input(self) -> bool:
        with self._lock:
            return bool(self._incoming.pending or self._tls.pending())

    def _encrypt(self, data: Bytes) -> bytes:
        try:
            with self._lock:
                self._tls.write(data)
                return self._outgoing.read()
        except ssl.SSLError:
            raise Broken from None

    def _refill(self) -> None:
        """Waits for more encrypted bytes from the socket, and hands them to TLS."""
        count = self._receive_into(self._buffer, 0)
        with self._lock:
            self._incoming.write(self._buffer[:count])
