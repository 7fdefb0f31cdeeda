"""A pipe that runs inside gRPC streams, and outlasts them. `tunnel.proto` gives its format.

Each end keeps what it has written until the other has consumed it. So when a proxy resets a
stream, the next one goes on from the very byte where that stopped, and the lane above sees nothing.
"""

import math
import struct
import threading
import time
from abc import abstractmethod
from collections import deque
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from ndwire.errors import Error, error
from ndwire.v1.tunnel_pb2 import TunnelRequest, TunnelResponse
from ndwire.wire.pipes import Broken, Bytes, Pipe

Message = TypeVar("Message", TunnelRequest, TunnelResponse)
Item = TypeVar("Item")

ID_BYTES = 16
GRACE_SECONDS = 5.0
"""How long a server keeps a tunnel and its work without a stream."""
WINDOW_BYTES = 8 << 20
_PIECE_BYTES = 1 << 20
_ACKNOWLEDGE_BYTES = WINDOW_BYTES // 4
# Each piece is an object, so a window full of tiny pieces would take far more than its size.
_MAX_PIECES = 1 << 16
# Below this size, a copy is quicker than a memoryview.
_VIEW_BYTES = 4096

# A message's protobuf framing, written by hand because protobuf would copy the data twice more. It
# has the field `consumed`, and the tag and the four-byte length of `data`.
_HEADER = struct.Struct("<BQBI")
_CONSUMED_TAG, _DATA_TAG = 1 << 3 | 1, 2 << 3 | 2
HEADER_BYTES = _HEADER.size


def _padded_varint(n: int) -> int:
    """Encodes a length as a protobuf varint of exactly four bytes, in a little-endian integer."""
    return 0x808080 | n & 0x7F | n << 1 & 0x7F00 | n << 2 & 0x7F0000 | n << 3 & 0x7F000000


class Tunnel(Pipe):
    """One end of a tunnel. A subclass supplies the streams, and a thread that reads each."""

    def __init__(self, heartbeat_seconds: float = math.inf) -> None:
        super().__init__()
        self.received = 0
        self._heartbeat_seconds = heartbeat_seconds
        self._arrived: SimpleQueue[Bytes | None] = SimpleQueue()
        self._unread: Bytes = b""
        self._consumed = self._reported = 0
        self._written = self._acknowledged = 0
        self._unacknowledged: deque[tuple[int, Bytes]] = deque()
        """The pieces that may have to be resent, each as the offset of its end and its bytes."""
        self._window_moved: SimpleQueue[None] = SimpleQueue()
        self._send_lock = threading.RLock()

    @abstractmethod
    def _send(self, data: Bytes) -> None:
        """Sends `self._message(data)`, if there is a stream. `_send_lock` is held."""

    def _heartbeat(self) -> None:
        """Runs on a waiting thread, once for every `heartbeat_seconds` of its wait."""
        return

    def end(self, failure: Error | None = None) -> None:
        super().end(failure)
        self._unacknowledged.clear()
        self._arrived.put(None)
        self._window_moved.put(None)

    def acknowledge(self) -> None:
        if self._reported != self._consumed:
            self._reported = self._consumed
            with self._send_lock:
                self._send(b"")

    def write(self, data: Bytes) -> None:
        if len(data) > _PIECE_BYTES:
            for start in range(0, len(data), _PIECE_BYTES):
                self.write(memoryview(data)[start : start + _PIECE_BYTES])
            return
        while not (self._has_room(len(data)) or self.has_ended):
            self._wait(self._window_moved)
        if self.has_ended:
            raise Broken
        with self._send_lock:
            self._written += len(data)
            self._unacknowledged.append((self._written, data))
            self._send(data)

    def write_some(self, data: bytes) -> bytes:
        if self._has_room(len(data)):
            with suppress(Broken):
                self.write(data)
                return b""
        return data

    def read(self, wanted: int) -> bytes:
        data, self._unread = self._unread or self._consume(self._wait(self._arrived)), b""
        return bytes(data)

    def read_into(self, view: memoryview) -> int:
        data = memoryview(self._unread or self._consume(self._wait(self._arrived)))
        count = min(len(data), len(view))
        view[:count], self._unread = data[:count], data[count:] or b""
        return count

    def is_readable(self, seconds: float) -> bool:
        if not self._unread:
            with suppress(Empty):
                self._unread = self._consume(self._arrived.get(timeout=seconds))
        return bool(self._unread)

    def _has_room(self, size: int) -> bool:
        return self._written + size - self._acknowledged <= WINDOW_BYTES

    def _consume(self, piece: Bytes | None) -> Bytes:
        """Counts a piece as read, and acknowledges once enough has been. None means the end."""
        if piece is None:
            self._arrived.put(None)
            raise Broken
        self._consumed += len(piece)
        if self._consumed - self._reported >= _ACKNOWLEDGE_BYTES:
            self.acknowledge()
        return piece

    def _wait(self, queue: SimpleQueue[Item]) -> Item:
        """Waits for a queue's next item, with heartbeats. Raises `Broken` at the deadline."""
        while (left := self._deadline - time.monotonic()) > 0:
            seconds = min(left, self._heartbeat_seconds)
            try:
                return queue.get(timeout=None if seconds == math.inf else seconds)
            except Empty:
                pass
            if seconds < left:
                self._heartbeat()
        raise Broken

    def _message(self, data: Bytes) -> bytes:
        """Serialises a message of the data, which also acknowledges all that has been read."""
        self._reported = consumed = self._consumed
        return _HEADER.pack(_CONSUMED_TAG, consumed, _DATA_TAG, _padded_varint(len(data))) + data

    def _accept(self, message: bytes, kind: type[Message]) -> bool:
        """Queues the data in a message from the other end.

        Returns False if it closes the tunnel.
        """
        size, is_open, data = len(message) - HEADER_BYTES, True, None
        if size >= 0:
            tag, consumed, data_tag, length = _HEADER.unpack_from(message)
            if (tag, data_tag, length) == (_CONSUMED_TAG, _DATA_TAG, _padded_varint(size)):
                data = (message if size < _VIEW_BYTES else memoryview(message))[HEADER_BYTES:]
        if data is None:
            parsed = kind.FromString(message)
            consumed, data, is_open = parsed.consumed, parsed.data, not parsed.close
        if data:
            self.received += len(data)
            if self.received - self._consumed > WINDOW_BYTES or self._arrived.qsize() > _MAX_PIECES:
                raise error("BAD_MESSAGE", "more was sent than the tunnel has room for")
            self._arrived.put(data)
        self._release(consumed)
        return is_open

    def _release(self, consumed: int) -> None:
        """Drops the pieces that the other end has consumed, and wakes a blocked writer."""
        if consumed > self._acknowledged:
            if consumed > self._written:
                raise error("BAD_MESSAGE", "more bytes were consumed than were sent")
            self._acknowledged = consumed
            try:
                while self._unacknowledged and self._unacknowledged[0][0] <= consumed:
                    self._unacknowledged.popleft()
            except IndexError:
                # Another thread has just ended the tunnel.
                return
            if self._window_moved.empty():
                self._window_moved.put(None)

    def _resend(self, received: int) -> None:
        """Resends all bytes from the offset `received`, on a new stream. `_send_lock` is held."""
        if not self._acknowledged <= received <= self._written:
            raise error("BAD_MESSAGE", f"the tunnel cannot go on from byte {received}")
        for end, piece in self._unacknowledged.copy():
            if end > received:
                self._send(memoryview(piece)[max(len(piece) - (end - received), 0) :])
