"""Reads rows of a tensor whose elements lie one after another, in C's order or in Fortran's."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from ndwire._formats.entry import Checkpoint, Entry
from ndwire._formats.paths import File, FileChanged
from ndwire.ops.dtypes import Dtype
from ndwire.wire.tensors import Array

ReadInto: TypeAlias = Callable[[int, memoryview], None]
"""Fills a buffer with the bytes from an offset."""

PIECE_BYTES = 8 << 20
"""The most that is read between two checkpoints."""
# Reading this many unwanted bytes costs about as much as starting another read.
_LOCAL_GAP, _REMOTE_GAP = 16 << 10, 1 << 20
# A tile of Fortran's order has at least so many columns, so that it fills whole cache lines.
_TILE_COLUMNS = 32
_MAX_TILE_COLUMNS = 1 << 16
# NumPy widens each index of a look-up to eight bytes first.
_LOOK_UPS = 1 << 15


class Region(Protocol):
    """Bytes in a file, which may be compressed there."""

    @property
    def scratch_bytes(self) -> int: ...

    @property
    def can_resume(self) -> bool:
        """Whether a read can go on where the last one stopped, without starting again."""

    def is_sequential(self, is_whole: bool) -> bool:
        """Says whether the offsets of the reads must rise, when all or only a part is read."""

    def reading(self, file: File, checkpoint: Checkpoint) -> AbstractContextManager[ReadInto]: ...


class Plain(NamedTuple):
    """A file's own bytes."""

    scratch_bytes: int = 0
    can_resume: bool = True

    def is_sequential(self, is_whole: bool) -> bool:
        return False

    def reading(self, file: File, checkpoint: Checkpoint) -> AbstractContextManager[ReadInto]:
        return nullcontext(file.read_into)


PLAIN = Plain()


class Dense(NamedTuple):
    """The source of a tensor whose elements start at an offset of a region."""

    offset: int
    stored: Dtype
    """May differ from the entry's dtype in byte order, or be fp8."""
    is_fortran: bool = False
    region: Region = PLAIN

    @property
    def suits_blocks(self) -> bool:
        """Whether reading block after block is as quick, and as well checked, as reading all."""
        return self.region is PLAIN or (self.region.can_resume and not self.is_fortran)

    def scratch_bytes(self, entry: Entry, rows: range) -> int:
        shape = entry.shape or ()
        if self._is_transposed(entry):
            # The second half is for the places of a tile's columns.
            own = 2 * min(PIECE_BYTES, math.prod(shape) * max(self.stored.itemsize, 32))
        elif self.stored != entry.dtype:
            own = min(PIECE_BYTES, len(rows) * math.prod(shape[1:]) * self.stored.itemsize)
            own += 8 * min(own, _LOOK_UPS)
        else:
            own = 0
        return own + self.region.scratch_bytes

    def fill(self, entry: Entry, rows: range, out: Array, checkpoint: Checkpoint) -> None:
        with closing(entry.path.open()) as file:
            if file.version != entry.version:
                raise FileChanged
            with self.region.reading(file, checkpoint) as read_into:

                def read(index: int, elements: Array) -> None:
                    checkpoint()
                    offset = self.offset + index * self.stored.itemsize
                    read_into(offset, elements.reshape(-1).view(np.uint8).data)

                if self._is_transposed(entry):
                    self._fill_by_tiles(entry, rows, out, read)
                else:
                    first = rows.start * (out.size // len(rows))
                    self._fill_in_order(first, out.reshape(-1), read, entry.path.is_remote)

    def _is_transposed(self, entry: Entry) -> bool:
        return self.is_fortran and sum(length > 1 for length in entry.shape or ()) > 1

    def _fill_in_order(
        self, first: int, flat: Array, read: Callable[[int, Array], None], is_remote: bool
    ) -> None:
        # A remote file fetches a long read as several ranges at once, and checks for a cancel.
        is_one_read = is_remote and self.region is PLAIN and self.stored == flat.dtype
        step = max(1, len(flat) if is_one_read else PIECE_BYTES // self.stored.itemsize)
        scratch = None if self.stored == flat.dtype else np.empty(min(step, len(flat)), self.stored)
        for start in range(0, len(flat), step):
            piece = flat[start : start + step]
            if scratch is None:
                read(first + start, piece)
            else:
                read(first + start, scratch[: len(piece)])
                _convert(scratch[: len(piece)], piece)

    def _fill_by_tiles(
        self, entry: Entry, rows: range, out: Array, read: Callable[[int, Array], None]
    ) -> None:
        """Reads Fortran's order, as a matrix whose columns each lie in one stretch."""
        assert entry.shape
        length, size = entry.shape[0], self.stored.itemsize
        others = [n for n in entry.shape[1:] if n > 1]
        matrix = out.reshape(len(rows), -1)
        columns, room = matrix.shape[1], max(1, PIECE_BYTES // size)
        least = 1 if self.region.is_sequential(len(rows) == length) else min(columns, _TILE_COLUMNS)
        gap = _REMOTE_GAP if entry.path.is_remote else _LOCAL_GAP
        # Short columns are read whole, many at a time, and their other rows are dropped.
        is_joined = (length - len(rows)) * size <= gap and length * least <= room
        height = length if is_joined else min(len(rows), max(1, room // least))
        width = min(columns, room // height, _MAX_TILE_COLUMNS)
        scratch = np.empty((width, height), self.stored)
        for left in range(0, columns, width):
            count = min(width, columns - left)
            places: slice | Array = slice(left, left + count)
            if len(others) > 1:
                places = _in_c_order(np.arange(left, left + count), others)
            if is_joined:
                read(left * length, scratch[:count])
                matrix[:, places] = scratch[:count, rows.start : rows.stop].T
                continue
            for top in range(0, len(rows), height):
                tile = scratch[:count, : min(height, len(rows) - top)]
                for column, stretch in enumerate(tile, left):
                    read(column * length + rows.start + top, stretch)
                matrix[top : top + height, places] = tile.T


def _convert(stored: Array, out: Array) -> None:
    if stored.itemsize == out.itemsize:
        out[:] = stored
        return
    # A table of fp8's values is several times as quick as the cast, and frees the GIL.
    codes, bits = stored.view(np.uint8), out.view(np.uint16)
    with np.errstate(invalid="ignore"):
        table = np.arange(256, dtype=np.uint8).view(stored.dtype).astype(out.dtype).view(np.uint16)
    for start in range(0, len(codes), _LOOK_UPS):
        part = slice(start, start + _LOOK_UPS)
        table.take(codes[part], out=bits[part], mode="clip")


def _in_c_order(indices: Array, shape: list[int]) -> Array:
    """Converts flat indices in Fortran's order to those of the same elements in C's."""
    places = np.zeros_like(indices)
    for length in shape:
        indices, index = np.divmod(indices, length)
        places *= length
        places += index
    return places
