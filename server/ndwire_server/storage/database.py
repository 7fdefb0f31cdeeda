"""The interface to the database that records blobs, names, functions and jobs."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from typing import TypeVar

from ndwire.errors import Error, within
from ndwire_server.storage.blob_store import BlobStore
from ndwire_server.storage.function_tables import FunctionTable, ShareTable
from ndwire_server.storage.output_table import OutputTable
from ndwire_server.storage.tables import (
    AppendTable,
    BlobTable,
    JobBlobTable,
    JobTable,
    NameTable,
    UnitTable,
)
from ndwire_server.storage.usage_table import UsageTable

T = TypeVar("T")


class Database(ABC):
    """Typed tables, and transactions over them. Any failure is raised as an `ndwire.Error`."""

    lock: threading.RLock
    """Keeps several reads consistent with each other. A transaction holds it too."""
    blobs: BlobTable
    names: NameTable
    appends: AppendTable
    functions: FunctionTable
    shares: ShareTable
    jobs: JobTable
    job_blobs: JobBlobTable
    units: UnitTable
    outputs: OutputTable
    usage: UsageTable
    blob_store: BlobStore
    """Holds the bytes of the blobs that are too large for their rows."""
    fault: Error | None = None
    """Its last failure or its blob store's, until `maintain` finds that both can be written."""

    def failed(self, failure: Error) -> Error:
        """Records a failure as `fault`, and returns it. Damage lasts until a restart."""
        if not self.is_damaged:
            # The failure itself will get a traceback, which holds a request's tensors.
            self.fault = within("", failure)
        return failure

    @property
    def is_damaged(self) -> bool:
        return bool((fault := self.fault) and fault.reason == "DATA_LOSS")

    @abstractmethod
    def transaction(self, durable: bool = True) -> AbstractContextManager[None]:
        """Commits the writes of a `with` block together, or none of them if it raises.

        Any commit survives the server's death. A `durable` one survives the machine's too.
        """

    @abstractmethod
    def after_commit(self, action: Callable[[], object]) -> None:
        """Has an action run, under the lock, if the current transaction commits."""

    @abstractmethod
    def with_reserve(self, transact: Callable[[], T]) -> T:
        """Runs a transaction that must work on a full disk, such as a delete.

        `transact` may be called several times, as reserved space is given up.
        """

    @abstractmethod
    def mark_in_use(self, lost: Collection[int]) -> None:
        """Lets a later start tell what a careless copy has lost from these blobs, gone already."""

    @abstractmethod
    def snapshot(self) -> AbstractContextManager[dict[str, Iterable[bytes]]]:
        """Gives the files of a data directory, but for the blob store's, as they are now.

        Each has its path, and its pieces of 1 MiB at most, which a `with` block may read while
        transactions go on. A server that starts on them takes no running unit for a crash.
        """

    @property
    @abstractmethod
    def reserved_bytes(self) -> int:
        """The space that it holds for `with_reserve` on the blob store's disk."""

    @abstractmethod
    def maintain(self) -> None:
        """Does a little housekeeping. A server calls it several times a second. It never raises."""

    @abstractmethod
    def close(self) -> None:
        """Closes the connection, so that another server may open the data."""
