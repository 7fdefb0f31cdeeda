"""A socket that carries RPCs in place of gRPC. `lane.proto` gives its format.

A message through gRPC passes about five threads on its way, and bulk bytes are copied four times.
On a lane, the threads that have the work do the sending and the receiving themselves.
"""

import math
import select
import socket
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TypeAlias

from ndwire.errors import error
from ndwire.v1 import lane_pb2
from ndwire.wire.chunks import CHUNK_BYTES, flat_bytes, pieces
from ndwire.wire.segment import SLOT_BYTES, SLOTS, Segment
from ndwire.wire.tensors import Array

MESSAGE, FAILURE = lane_pb2.FRAME_KIND_MESSAGE, lane_pb2.FRAME_KIND_FAILURE
METHODS = {
    "Call": lane_pb2.FRAME_KIND_CALL,
    "OpenSession": lane_pb2.FRAME_KIND_OPEN_SESSION,
    "CloseSession": lane_pb2.FRAME_KIND_CLOSE_SESSION,
    "Upload": lane_pb2.FRAME_KIND_UPLOAD,
    "Download": lane_pb2.FRAME_KIND_DOWNLOAD,
    "Session": lane_pb2.FRAME_KIND_SESSION,
}
MAX_FIRST_BYTES = 2 << 20
"""An RPC's first message is read before it is admitted, so it is kept short."""

_HEADER = struct.Struct("<HHId")
_LENGTH = struct.Struct("<I")
_AHEAD_BYTES = 1 << 16
_LONGEST_IDLE_SECONDS = 32767

Frame: TypeAlias = tuple[int, bytes, bool, float]
"""Its kind, its message, whether it is a repeat, and the seconds to its deadline."""


class Broken(Exception):
    """The lane has ended or run out of time, and is of no more use."""


def frame(kind: int, message: bytes, is_repeat: bool = False, seconds: float = math.inf) -> bytes:
    return _HEADER.pack(kind, is_repeat, len(message), seconds) + message


class Lane:
    """One thread may write while another reads. Elements take both directions."""

    def __init__(self, connection: socket.socket, segment: Segment | None) -> None:
        self.segment = segment
        self._socket = connection
        self._ahead = b""
        self._until = math.inf
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)
        connection.setblocking(True)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

    def keep_alive(self, seconds: float) -> None:
        """Has it break after that long a silence, which gRPC's own connection may not share."""
        assert sys.platform == "linux"
        if self._socket.family != socket.AF_UNIX:
            half = int(min(max(seconds / 2, 1), _LONGEST_IDLE_SECONDS))
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
            for option, value in (
                (socket.TCP_KEEPIDLE, half),
                (socket.TCP_KEEPINTVL, 1),
                (socket.TCP_USER_TIMEOUT, 2000 * half),
            ):
                self._socket.setsockopt(socket.IPPROTO_TCP, option, value)

    def allow(self, seconds: float) -> None:
        """Breaks it if anything is still waiting after this long."""
        if seconds == math.inf != self._until:
            self._socket.setblocking(True)
        self._until = time.monotonic() + seconds

    def write(self, data: bytes | memoryview) -> None:
        try:
            if self._until != math.inf:
                self._set_timeout()
            self._socket.sendall(data, socket.MSG_NOSIGNAL)
        except OSError as cause:
            raise self._broken(cause) from None

    def write_some(self, data: bytes) -> bytes:
        """Writes as much as needs no wait, and returns the rest."""
        try:
            return data[self._socket.send(data, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL) :]
        except OSError as cause:
            if not cause.errno:
                raise
            return data

    def receive(self, limit: int) -> Frame:
        kind, is_repeat, size, seconds = _HEADER.unpack(self._read(_HEADER.size))
        if size > limit:
            raise error("BAD_MESSAGE", f"a message is longer than {limit} bytes")
        return kind, self._read(size), bool(is_repeat), seconds

    def has_message(self, seconds: float) -> bool:
        """Whether `receive` would give a message at once, after at most that long a wait."""
        if not self._ahead and self._poller.poll(1000 * seconds):
            self._ahead = self._read(1) + self._ahead
        if len(self._ahead) < _HEADER.size:
            return False
        kind, _, size, _ = _HEADER.unpack_from(self._ahead)
        return bool(kind == MESSAGE and len(self._ahead) >= _HEADER.size + size)

    def send_elements(self, array: Array) -> Iterator[int]:
        """Yields the size of each piece, once it has gone."""
        if not self.segment:
            for piece in pieces(array):
                self.write(piece.data)
                yield len(piece)
            return
        sent = 0
        for piece in pieces(array, SLOT_BYTES):
            if sent >= SLOTS:
                self._read(1)
            self.segment.slot(sent)[: len(piece)] = piece
            self.write(_LENGTH.pack(len(piece)))
            sent += 1
            yield len(piece)
        self._read(min(sent, SLOTS))

    def receive_elements(self, array: Array) -> Iterator[int]:
        """Fills a row-major array. Yields the size of each piece, once it has come."""
        rest, count = flat_bytes(array), 0
        while len(rest):
            if self.segment:
                (size,) = _LENGTH.unpack(self._read(_LENGTH.size))
                if not 0 < size <= min(len(rest), SLOT_BYTES):
                    raise error("BAD_MESSAGE", f"a slot cannot hold {size} bytes of this tensor")
                rest[:size] = self.segment.slot(count)[:size]
                self.write(b"\0")
                count += 1
            else:
                self._fill(rest[: (size := min(len(rest), CHUNK_BYTES))].data)
            rest = rest[size:]
            yield size

    def end(self) -> None:
        """Wakes both ends. The descriptor stays until no thread refers to the lane."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        self._socket.close()

    def _read(self, size: int) -> bytes:
        # A short frame then takes one system call, and not one for each of its parts.
        data = self._ahead
        while len(data) < size:
            try:
                if self._until != math.inf:
                    self._set_timeout()
                if (missing := size - len(data)) < _AHEAD_BYTES:
                    more = self._socket.recv(_AHEAD_BYTES)
                else:
                    more = self._socket.recv(missing, socket.MSG_WAITALL)
            except OSError as cause:
                raise self._broken(cause) from None
            if not more:
                raise Broken
            data += more
        self._ahead = data[size:]
        return data[:size]

    def _fill(self, view: memoryview) -> None:
        filled = min(len(self._ahead), len(view))
        view[:filled] = self._read(filled)
        while filled < len(view):
            try:
                if self._until != math.inf:
                    self._set_timeout()
                count = self._socket.recv_into(view[filled:], 0, socket.MSG_WAITALL)
            except OSError as cause:
                raise self._broken(cause) from None
            if not count:
                raise Broken
            filled += count

    def _broken(self, cause: OSError) -> Exception:
        """A signal's handler may raise a `TimeoutError` of its own, which is not the lane's."""
        return Broken() if cause.errno or time.monotonic() >= self._until else cause

    def _set_timeout(self) -> None:
        if (left := self._until - time.monotonic()) <= 0:
            raise TimeoutError
        self._socket.settimeout(left)
