"""The table of jobs' output folders, and of how far each has been written."""

from abc import ABC, abstractmethod
from typing import NamedTuple


class OutputRow(NamedTuple):
    seq: int
    folder: str
    written: int
    """The results of the items before this index are in shards."""
    shards: int
    closed: bool
    """Its index is written, so the job has no more to do with the folder."""


class OutputTable(ABC):
    """`JobTable` adds and deletes the rows, with their jobs."""

    @abstractmethod
    def get(self, seq: int) -> OutputRow | None: ...

    @abstractmethod
    def unclosed(self) -> list[OutputRow]: ...

    @abstractmethod
    def add_shard(self, seq: int, written: int) -> None:
        """Counts one more shard, which ends before the item with the index `written`."""

    @abstractmethod
    def close(self, seq: int) -> None: ...
