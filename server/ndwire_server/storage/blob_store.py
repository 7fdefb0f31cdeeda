"""The interface to where the bytes of large blobs are kept.

A blob is marked as pending from before it is written until its row is committed, and again from
before its row is deleted until it is gone. So one with neither row nor mark, an orphan, has lost
its row and may be the only copy of its tensor.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Set

from ndwire.wire.tensors import Array


class BlobStore(ABC):
    """Bytes by key, as flat uint8 arrays. A failure is raised as an `OSError`.

    A blob's own bytes never change, but those of a longer blob that shares them may follow.
    """

    @property
    @abstractmethod
    def location(self) -> str:
        """Where the store is, for an operator to read."""

    @abstractmethod
    def name(self, key: int) -> str:
        """A blob's path within a data directory, which is also where a backup has it."""

    @abstractmethod
    def open(self) -> None:
        """Creates the store if it does not exist."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def write(self, key: int, parts: Iterable[Array]) -> None:
        """Marks a new blob as pending and writes it. It is not durable until `sync`."""

    @abstractmethod
    def link(self, old: int, key: int) -> None:
        """Marks a new blob as pending, and has it share its bytes with an old one, uncopied."""

    @abstractmethod
    def links(self, key: int) -> tuple[Hashable, int]:
        """A value that is equal for blobs that share their bytes, and how many share this one's."""

    @abstractmethod
    def write_at(self, key: int, start: int, parts: Iterable[Array]) -> None:
        """Replaces all that follows the first `start` bytes. It is not durable until `sync`."""

    @abstractmethod
    def truncate(self, key: int, size: int) -> None:
        """Drops all that follows the first `size` bytes."""

    @abstractmethod
    def sync(self, key: int) -> None:
        """Makes a blob survive a power cut."""

    @abstractmethod
    def size(self, key: int) -> int | None:
        """A blob's length, or None if it is missing."""

    @abstractmethod
    def read_into(self, key: int, flat: Array, start: int = 0) -> int:
        """Fills an array from a place in a blob, and returns how many bytes there were for it."""

    @abstractmethod
    def map(self, key: int, size: int) -> Array:
        """Gives a blob's first `size` bytes as a read-only array that is paged in on demand."""

    @abstractmethod
    def remove(self, key: int) -> None:
        """Deletes a blob and its mark. If that fails, it leaves both for `sweep`, in silence."""

    @abstractmethod
    def mark(self, keys: Collection[int]) -> None:
        """Marks blobs as pending, durably, before their rows are deleted. It never raises."""

    @abstractmethod
    def unmark(self, key: int) -> None:
        """Takes away a blob's mark, once its row is committed. It never raises."""

    @abstractmethod
    def sweep(self, rows: Set[int]) -> None:
        """Settles what a crash left pending: blobs in `rows` stay, and the others are removed."""

    @abstractmethod
    def orphans(self, rows: Set[int]) -> set[int]:
        """The keys of the blobs that are neither in `rows` nor pending."""
