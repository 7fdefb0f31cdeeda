"""RPCs as frames on a pipe, in place of gRPC's. `lane.proto` gives the format.

An RPC through gRPC passes about five threads on its way, and bulk bytes are copied four times. On
a lane over a socket, the threads that have the work do the sending and the receiving themselves.
"""

import math
import re
import struct
from collections.abc import Iterator

from ndwire.errors import error
from ndwire.v1 import lane_pb2
from ndwire.wire.chunks import CHUNK_BYTES, flat_bytes, pieces
from ndwire.wire.pipes import Pipe
from ndwire.wire.segment import SLOT_BYTES, SLOTS, Segment
from ndwire.wire.services import METHODS
from ndwire.wire.tensors import Array

MESSAGE, FAILURE = lane_pb2.FRAME_KIND_MESSAGE, lane_pb2.FRAME_KIND_FAILURE
HEADERS = lane_pb2.FRAME_KIND_HEADERS
KINDS: dict[str, int] = {
    name: lane_pb2.FrameKind.Value("FRAME_KIND" + re.sub("(?=[A-Z])", "_", name).upper())
    for name in METHODS
    if name != "Tunnel"
}
"""The kind of frame that starts each method."""

_HEADER = struct.Struct("<HHId")
_LENGTH = struct.Struct("<I")


def frame(kind: int, message: bytes, is_repeat: bool = False, seconds: float = math.inf) -> bytes:
    """Puts a header before a message. `seconds` is the time left until the RPC's deadline."""
    return _HEADER.pack(kind, is_repeat, len(message), seconds) + message


class Lane:
    """Reads frames from a pipe, and moves tensors' elements over it or through shared memory.

    One thread may write frames while another reads. A transfer of elements needs the lane to
    itself, since it uses both directions.
    """

    def __init__(self, pipe: Pipe, segment: Segment | None = None) -> None:
        self.pipe = pipe
        self.segment = segment
        self._buffered = b""

    def read(self, size: int) -> bytes:
        """Reads exactly that many bytes."""
        data = self._buffered if self._buffered or not size else self.pipe.read(size)
        if len(data) < size:
            parts, missing = [data], size - len(data)
            while missing > 0:
                parts.append(more := self.pipe.read(missing))
                missing -= len(more)
            data = b"".join(parts)
        self._buffered = data[size:]
        return data[:size]

    def skip(self, size: int) -> None:
        """Reads and discards that many bytes."""
        for start in range(0, size, CHUNK_BYTES):
            self.read(min(size - start, CHUNK_BYTES))

    def read_header(self, limit: int) -> tuple[int, int, int, float]:
        """Reads a frame's kind, its repeat flag, its size and the seconds to its deadline.

        Raises if the size is above `limit`.
        """
        header = _HEADER.unpack(self.read(_HEADER.size))
        if header[2] > limit:
            raise error("BAD_MESSAGE", f"a message is longer than {limit} bytes")
        return header

    def receive(self, limit: int) -> tuple[int, bytes]:
        """Reads the next frame, and returns its kind and its message."""
        kind, _, size, _ = self.read_header(limit)
        return kind, self.read(size)

    def has_message(self, seconds: float) -> bool:
        """Waits up to `seconds` for data, and returns whether a whole message frame has arrived."""
        if not self._buffered and self.pipe.is_readable(seconds):
            self._buffered = self.pipe.read(1)
        if len(self._buffered) < _HEADER.size:
            return False
        kind, _, size, _ = _HEADER.unpack_from(self._buffered)
        return bool(kind == MESSAGE and len(self._buffered) >= _HEADER.size + size)

    def send_elements(self, array: Array) -> Iterator[int]:
        """Sends an array's elements, and yields the size of each piece once it has gone.

        With shared memory, each piece goes in a slot and only its length goes on the pipe. The
        receiver answers with one byte when the slot is free again.
        """
        if not self.segment:
            for piece in pieces(array):
                self.pipe.write(piece.data)
                yield len(piece)
            return
        sent = 0
        for piece in pieces(array, SLOT_BYTES):
            if sent >= SLOTS:
                self.read(1)
            self.segment.slot(sent)[: len(piece)] = piece
            self.pipe.write(_LENGTH.pack(len(piece)))
            sent += 1
            yield len(piece)
        self.read(min(sent, SLOTS))

    def receive_elements(self, array: Array) -> Iterator[int]:
        """Receives elements into a row-major array, and yields the size of each piece."""
        rest, count = flat_bytes(array), 0
        while len(rest):
            if self.segment:
                (size,) = _LENGTH.unpack(self.read(_LENGTH.size))
                if not 0 < size <= min(len(rest), SLOT_BYTES):
                    raise error("BAD_MESSAGE", f"a slot cannot hold {size} bytes of this tensor")
                rest[:size] = self.segment.slot(count)[:size]
                self.pipe.write(b"\0")
                count += 1
            else:
                self._fill(rest[: (size := min(len(rest), CHUNK_BYTES))].data)
            rest = rest[size:]
            yield size
        self.pipe.acknowledge()

    def drop_segment(self) -> None:
        """Frees the shared memory, even if the other end keeps it."""
        if self.segment:
            self.segment.release()
            self.segment = None

    def _fill(self, view: memoryview) -> None:
        filled = min(len(self._buffered), len(view))
        view[:filled] = self.read(filled)
        while filled < len(view):
            filled += self.pipe.read_into(view[filled:])
