"""The table of jobs' output folders, and of how far each has been written."""

from abc import ABC, abstractmethod
from typing import NamedTuple


class OutputRow(NamedTuple):
    seq: int
    folder: str
    shards: int
    """How many the folder has, with those of the jobs that this one retries."""
    written: int
    """The results of the items before this index are in shards."""
    planned: int
    """If it is past `written`, where the next shard ends. That one may be in the folder already."""
    closed: bool
    """Its index is written, so the job has no more to do with the folder."""


class OutputTable(ABC):
    """`JobTable` adds and deletes the rows, with their jobs."""

    @abstractmethod
    def get(self, seq: int) -> OutputRow | None: ...

    @abstractmethod
    def unclosed(self) -> list[OutputRow]: ...

    @abstractmethod
    def plan(self, seq: int, planned: int) -> None: ...

    @abstractmethod
    def advance(self, seq: int, written: int, shards: int) -> None: ...

    @abstractmethod
    def close(self, seq: int) -> None: ...
