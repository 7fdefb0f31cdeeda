"""Reads a zip archive's members at any offset, in bounded memory.

Python's `zipfile` reads only the directory here. It would seek by reading, and would unpack a
piece of bzip2 or LZMA whole, however large that makes it.
"""

import bz2
import io
import lzma
import struct
import zipfile
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from ndwire._formats.dense import ReadInto, Region
from ndwire._formats.diagnosis import TRUNCATED
from ndwire._formats.entry import Checkpoint
from ndwire._formats.paths import File, read_bytes

# A signature, and the lengths of the name and of the extra field.
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED = 0x41
_MAX_DEFLATE_RATIO = 1032
_MAX_DIRECTORY_BYTES = 100_000_000
_INPUT_BYTES, _OUTPUT_BYTES = 1 << 20, 1 << 20
_FIRST_INPUT_BYTES = 4096
# Enough for the largest blocks of bzip2, and for the dictionary that Python gives LZMA.
_MAX_STATE_BYTES = 64 << 20

# Where the latest reads of deflated members stopped. The next block of rows goes on from there,
# since starting again would make reading all of a member's blocks take quadratic time.
_stops: deque[tuple["_Compressed", "_Stream"]] = deque(maxlen=64)


class _Seekable(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def seek(self, offset: int, whence: int = 0, /) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("that is before the file's start")
        self._position = position
        return position

    def read(self, size: int = -1, /) -> bytes:
        size = self._file.size - self._position if size < 0 else size
        if size > _MAX_DIRECTORY_BYTES:
            raise ValueError("its list of members is too large")
        data = read_bytes(self._file, self._position, size)
        self._position += len(data)
        return data


def members_of(file: File) -> list[zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(_Seekable(file)) as archive:
            members = archive.infolist()
    except zipfile.BadZipFile:
        raise ValueError(TRUNCATED) from None
    end = 0
    for member in sorted(members, key=lambda member: member.header_offset):
        if member.header_offset < end:
            raise zipfile.BadZipFile("its members overlap")
        end = member.header_offset + _LOCAL_HEADER.size + member.compress_size
    return members


def region_of(file: File, member: zipfile.ZipInfo) -> Region:
    """Finds a member's bytes, and checks that it can have as many as it says."""
    name, method = member.filename, member.compress_type
    if member.flag_bits & _ENCRYPTED:
        raise ValueError(f"its member {name!r} is encrypted, and needs a password")
    header = read_bytes(file, member.header_offset, _LOCAL_HEADER.size)
    signature, *lengths = _LOCAL_HEADER.unpack(header.ljust(_LOCAL_HEADER.size))
    start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
    if signature != b"PK\3\4" or start + member.compress_size > file.size:
        raise zipfile.BadZipFile(f"the member {name!r} is not where it should be")
    ratio = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: _MAX_DEFLATE_RATIO}.get(method)
    if ratio and member.file_size > ratio * member.compress_size:
        raise zipfile.BadZipFile(f"the member {name!r} cannot be as large as it says")
    if method == zipfile.ZIP_STORED:
        return _Stored(member, start)
    if method not in (zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
        raise ValueError("That compression method is not supported")
    return _Compressed(member, start)


def _check_sum(member: zipfile.ZipInfo, position: int, checksum: int) -> None:
    if position == member.file_size and checksum != member.CRC:
        raise zipfile.BadZipFile(f"Bad CRC-32 for file {member.filename!r}")


@dataclass(slots=True)
class _Stored:
    """A member that is not compressed. Its checksum is checked if all of it is read in order."""

    member: zipfile.ZipInfo
    start: int
    summed: tuple[int, int] = (0, 0)
    """How many bytes the latest reads have covered from the start, and their checksum."""
    scratch_bytes = 0
    can_resume = True

    def is_sequential(self, is_whole: bool) -> bool:
        return is_whole

    def reading(self, file: File, checkpoint: Checkpoint) -> AbstractContextManager[ReadInto]:
        position, checksum = self.summed

        def read_into(offset: int, buffer: memoryview) -> None:
            nonlocal position, checksum
            file.read_into(self.start + offset, buffer)
            # So few bytes before a read are most likely the array's header.
            if position != offset <= _FIRST_INPUT_BYTES:
                position, checksum = offset, zlib.crc32(read_bytes(file, self.start, offset))
            if offset == position:
                position, checksum = offset + len(buffer), zlib.crc32(buffer, checksum)
                self.summed = position, checksum
                _check_sum(self.member, position, checksum)

        return nullcontext(read_into)


@dataclass(slots=True)
class _Stream:
    """How far a member has been unpacked."""

    decompressor: Any
    consumed: int = 0
    position: int = 0
    checksum: int = 0
    pending: bytes = field(default=b"", repr=False)
    """Input that zlib has handed back. The other decompressors keep theirs."""


@dataclass(frozen=True, slots=True, eq=False)
class _Compressed:
    member: zipfile.ZipInfo
    start: int

    @property
    def can_resume(self) -> bool:
        # Only zlib can copy its state.
        return self.member.compress_type == zipfile.ZIP_DEFLATED

    @property
    def scratch_bytes(self) -> int:
        size = self.member.file_size
        state = 1 << 17 if self.can_resume else min(_MAX_STATE_BYTES, size + (4 << 20))
        return (
            state + 3 * min(_INPUT_BYTES, self.member.compress_size) + 2 * min(_OUTPUT_BYTES, size)
        )

    def is_sequential(self, is_whole: bool) -> bool:
        return True

    @contextmanager
    def reading(self, file: File, checkpoint: Checkpoint) -> Iterator[ReadInto]:
        stream: _Stream | None = None

        def read_into(offset: int, buffer: memoryview) -> None:
            nonlocal stream
            if stream is None or stream.position > offset:
                stream = self._stream_before(file, offset)
            while stream.position < offset:
                checkpoint()
                self._unpack(file, stream, offset - stream.position)
            while buffer:
                data = self._unpack(file, stream, len(buffer))
                buffer[: len(data)] = data
                buffer = buffer[len(data) :]

        yield read_into
        if (
            stream
            and self.can_resume
            and _FIRST_INPUT_BYTES < stream.position < self.member.file_size
        ):
            consumed = stream.consumed - len(stream.pending)
            _stops.append((self, replace(stream, consumed=consumed, pending=b"")))

    def _stream_before(self, file: File, offset: int) -> _Stream:
        stops = [stop for owner, stop in _stops.copy() if owner is self and stop.position <= offset]
        if stops:
            nearest = max(stops, key=lambda stop: stop.position)
            return replace(nearest, decompressor=nearest.decompressor.copy())
        if self.member.compress_type == zipfile.ZIP_DEFLATED:
            return _Stream(zlib.decompressobj(-zlib.MAX_WBITS))
        if self.member.compress_type == zipfile.ZIP_BZIP2:
            return _Stream(bz2.BZ2Decompressor())
        # A version and a length come first. With no size after them, the rest starts a .lzma file.
        properties = read_bytes(file, self.start + 4, 5)
        decompressor = lzma.LZMADecompressor(lzma.FORMAT_ALONE, _MAX_STATE_BYTES + (1 << 20))
        decompressor.decompress(properties + b"\xff" * 8)
        return _Stream(decompressor, consumed=9)

    def _unpack(self, file: File, stream: _Stream, wanted: int) -> bytes:
        """Unpacks up to `wanted` more bytes, which may be none."""
        decompressor, data = stream.decompressor, stream.pending
        is_starved = not data and getattr(decompressor, "needs_input", True)
        if is_starved:
            count = min(max(wanted, _FIRST_INPUT_BYTES), _INPUT_BYTES)
            count = min(count, self.member.compress_size - stream.consumed)
            data = read_bytes(file, self.start + stream.consumed, count)
            stream.consumed += len(data)
        if decompressor.eof:
            raise ValueError(TRUNCATED)
        unpacked: bytes = decompressor.decompress(data, min(wanted, _OUTPUT_BYTES))
        if is_starved and not data and not unpacked:
            raise ValueError(TRUNCATED)
        stream.pending = getattr(decompressor, "unconsumed_tail", b"")
        stream.position += len(unpacked)
        stream.checksum = zlib.crc32(unpacked, stream.checksum)
        _check_sum(self.member, stream.position, stream.checksum)
        return unpacked
