"""Bulk bytes as a stream of chunks.

protobuf copies a bytes field on every read and write, so chunk messages are framed and parsed
here instead. They are ordinary protobuf all the same: field 2 of `UploadRequest`, of
`DownloadResponse` and of `BackupResponse`.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from ndwire.errors import error
from ndwire.v1 import session_pb2
from ndwire.wire.tensors import Array, little_endian, spec_of

CHUNK_BYTES = 1 << 20
_CHUNK = 2


def flat_bytes(array: Array) -> Array:
    """Views a row-major array as a vector of bytes."""
    return array.reshape(-1).view(np.uint8)


def pieces(array: Array, limit: int = CHUNK_BYTES) -> Iterator[Array]:
    """Yields the array's little-endian row-major bytes, as uint8 arrays of at most `limit`.

    An array in another order is converted a piece at a time, so it is never copied whole.
    """
    if array.flags.c_contiguous and array.dtype.isnative:
        flat = flat_bytes(array)
        for start in range(0, len(flat), limit):
            yield flat[start : start + limit]
    elif array.nbytes <= limit:
        yield from pieces(np.ascontiguousarray(little_endian(array)), limit)
    elif rows := limit // (array.nbytes // len(array)):
        for start in range(0, len(array), rows):
            yield from pieces(array[start : start + rows], limit)
    else:
        for row in array:
            yield from pieces(row, limit)


def field_prefix(number: int, length: int) -> bytes:
    """Encodes the protobuf tag and length of a field of `length` bytes.

    The field's number must be below 16.
    """
    prefix = bytearray([number << 3 | 2])
    while length > 0x7F:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    prefix.append(length)
    return bytes(prefix)


def chunk_message(piece: bytes | memoryview) -> bytes:
    """Serialises a chunk."""
    return b"".join((field_prefix(_CHUNK, len(piece)), piece))


def frames(array: Array) -> Iterator[bytes]:
    """Yields the serialised chunk messages that carry an array."""
    for piece in pieces(array):
        yield chunk_message(piece.data)


def view_chunk(frame: bytes) -> memoryview | None:
    """Views the data in a serialised message, if `chunk_message` wrote that."""
    for start in range(2, min(len(frame), 6) + 1):
        if frame[:start] == field_prefix(_CHUNK, len(frame) - start):
            return memoryview(frame)[start:]
    return None


def _payload(frame: bytes) -> bytes | memoryview:
    if (view := view_chunk(frame)) is not None:
        return view
    # Another encoder may pad the length, or add fields from a later schema.
    message = session_pb2.UploadRequest.FromString(frame)
    if not message.HasField("chunk"):
        raise error("BAD_MESSAGE", "every message after the first must be a chunk")
    return message.chunk


def fill(array: Array, stream: Iterable[bytes]) -> None:
    """Writes serialised chunk messages into a row-major array, which they must fill exactly."""
    flat = flat_bytes(array)
    filled = 0
    for frame in stream:
        piece = np.frombuffer(_payload(frame), np.uint8)
        if filled + len(piece) > len(flat):
            raise error("BAD_TENSOR", f"{spec_of(array)} takes {len(flat)} bytes, but more came")
        flat[filled : filled + len(piece)] = piece
        filled += len(piece)
    if filled < len(flat):
        raise error(
            "BAD_TENSOR",
            f"the transfer is truncated: {spec_of(array)} takes {len(flat)} bytes, "
            f"but only {filled} came",
        )
