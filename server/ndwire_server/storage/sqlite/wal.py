"""Reads all of SQLite's write-ahead log, where SQLite stops in silence at the first bad frame.

A frame is a page of the database, after a header with its number and checksum. The last frame of a
commit has the database's length too.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from ndwire.wire.tensors import Array

PAGE_BYTES = 4096
"""The size of a page: SQLite's default, which every data directory has."""

_HEADER_WORDS, _FRAME_HEADER_WORDS = 8, 6
_BIG_ENDIAN_MAGIC = 0x377F0683
# The words of a frame, and of the log's header.
_NUMBER, _LENGTH, _SALT, _SUMS = 0, 1, slice(2, 4), slice(4, 6)
_HEADER_SALT, _HEADER_SUMS = slice(4, 6), slice(6, 8)


class WalContents(NamedTuple):
    has_commits: bool
    """SQLite will replay at least one."""
    has_gap: bool
    """A whole commit lies beyond a bad frame or header, where SQLite will not look."""
    pages: dict[int, Array]
    """The last committed version of each page by its number, even if that is in a bad frame."""


def _match(starts: Array, words: Array, sums: Array) -> Array:
    """Whether each row of words has its checksum, which goes on from that row's start."""
    first, second = starts.astype(np.uint32).T
    for index in range(0, words.shape[1], 2):
        first += words[:, index] + second
        second += words[:, index + 1] + first
    return np.asarray((first == sums[:, 0]) & (second == sums[:, 1]))


def read_log(path: Path) -> WalContents:
    """Reads a log and checks each of its frames. A missing log is an empty one."""
    width = _FRAME_HEADER_WORDS + PAGE_BYTES // 4
    count = (path.stat().st_size // 4 - _HEADER_WORDS) // width if path.exists() else 0
    if count < 1:
        return WalContents(has_commits=False, has_gap=False, pages={})
    words = np.fromfile(path, ">u4", _HEADER_WORDS + count * width)
    header, frames = words[None, :_HEADER_WORDS], words[_HEADER_WORDS:].reshape(count, width)
    order = ">u4" if header[0, 0] == _BIG_ENDIAN_MAGIC else "<u4"
    (is_header_whole,) = _match(
        np.zeros((1, 2)), header.view(order)[:, :6], header[:, _HEADER_SUMS]
    )
    is_whole = (frames[:, _NUMBER] != 0) & _match(
        np.vstack([header[:, _HEADER_SUMS], frames[:-1, _SUMS]]),
        np.delete(frames.view(order), slice(_SALT.start, _SUMS.stop), axis=1),
        frames[:, _SUMS],
    )
    # Frames with another salt are left from before the log was last reset.
    salt = header[0, _HEADER_SALT] if is_header_whole else frames[is_whole.argmax(), _SALT]
    is_current = (frames[:, _SALT] == salt).all(axis=1)
    is_read = np.logical_and.accumulate(is_whole & is_current) & is_header_whole
    is_commit = is_current & (frames[:, _LENGTH] != 0)
    committed = frames[: np.flatnonzero(is_commit).max(initial=-1) + 1]
    length = frames[is_commit & is_whole, _LENGTH].max(initial=0) + count
    return WalContents(
        has_commits=bool((is_commit & is_read).any()),
        has_gap=bool((is_commit & is_whole & ~is_read).any()),
        pages={
            int(frame[_NUMBER]): frame[_FRAME_HEADER_WORDS:]
            for frame in committed
            if 0 < frame[_NUMBER] <= length
        },
    )
