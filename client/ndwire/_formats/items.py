"""Which of a file's tensors become a job's items, how each is cut up, and their keys."""

import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from ndwire._formats.entry import Entry, tensor_error

# A header of a few bytes can describe any number of rows that have no elements.
_MAX_EMPTY_ITEMS = 1 << 20


class Filters(NamedTuple):
    """Picks tensors by name and by number of axes, and cuts them along their first axis."""

    match: Sequence[str] = ()
    """Patterns, each for a tensor's name or its whole key. With none, all tensors pass."""
    ndim: int | None = None
    """The number of axes that an item must have. A tensor of unknown shape passes."""
    split: bool = False
    """Each index of the first axis is an item, which lacks that axis."""
    block_rows: int = 0
    """Each block of this many rows is an item. A tensor's last block may be shorter."""

    def admits(self, key: str, entry: Entry) -> bool:
        if self.match:
            name = entry.path.name
            texts = (key, (name.rpartition(".")[0] or name) if entry.name is None else entry.name)
            if not any(fits(text, pattern) for text in texts for pattern in self.match):
                return False
        if self.ndim is None or entry.shape is None:
            return True
        return len(entry.shape) - (self.split and bool(entry.shape)) == self.ndim

    def cut(self, key: str, entry: Entry, first: int = 0) -> Iterator[tuple[str, range | None]]:
        """Yields the key and the rows of each of a tensor's items, from the row `first` on.

        The rows are None for a tensor that stays whole, as one without axes does.
        """
        if not entry.shape or not (self.split or self.block_rows):
            yield key, None
            return
        length, step = entry.shape[0], 1 if self.split else self.block_rows
        if 0 in entry.shape[1:] and length // step > _MAX_EMPTY_ITEMS:
            raise tensor_error(entry.path, entry.name, "has too many empty rows to cut up")
        for start in range(first, length, step):
            stop = min(start + step, length)
            yield f"{key}[{start}]" if self.split else f"{key}[{start}:{stop}]", range(start, stop)


def fits(text: str, pattern: str) -> bool:
    """Matches a pattern, or a name that happens to have a pattern's signs, such as `w[0]`."""
    return text == pattern or fnmatchcase(text, pattern)


def is_one_name(pattern: str) -> bool:
    """Says whether a pattern is surely a name, so that it is an error if nothing fits it."""
    return "*" not in pattern and "?" not in pattern


def key_of(path: str, name: str | None) -> str:
    """Joins a path and a tensor's name. Bytes of the path that are not UTF-8 are escaped."""
    key = os.fsencode(path).decode(errors="backslashreplace")
    return key if name is None else f"{key}:{name}"
