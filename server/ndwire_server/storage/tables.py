"""The database's tables as typed operations, and their rows.

An operation that writes belongs in a transaction. `docs/data-directory.md` describes the tables.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ndwire.ops.spec import Spec
from ndwire.wire.jobs import FINAL

NO_TENANT = ""
"""Stands for the tenant of bytes whose own is not known."""


class BlobRow(NamedTuple):
    key: int
    spec: Spec
    checksum: int
    data: bytes | None
    """A small blob's bytes. None means that they are in the blob store."""


class DeletedBlob(NamedTuple):
    size: int
    is_in_store: bool


class Referrer(NamedTuple):
    """A named tensor, a function or a job that refers to a blob."""

    kind: str
    """One of "tensor", "function" and "job"."""
    name: str
    tenant: str


class Holder(NamedTuple):
    """Something that keeps blobs on the disk, such as one version of a function."""

    kind: str
    name: str
    """For a job or a session, its id."""
    version: int = 0
    label: str = ""
    """A job's name, or a session's tenant."""
    time: float = 0.0
    """When it was made, in seconds since 1970."""


class Holding(NamedTuple):
    holder: Holder
    key: int
    size: int


class BlobTable(ABC):
    @abstractmethod
    def insert(self, row: BlobRow) -> None:
        """Adds a row, unless its key has one."""

    @abstractmethod
    def get(self, key: int) -> BlobRow | None: ...

    @abstractmethod
    def delete_if_unused(self, key: int) -> DeletedBlob | None:
        """Deletes a row, unless a name, a function or a job refers to it."""

    @abstractmethod
    def sizes_in_store(self) -> dict[int, int]:
        """The size of each blob whose bytes are in the blob store, by key."""

    @abstractmethod
    def keys_with_data(self) -> Iterator[int]:
        """Yields the keys of the blobs whose bytes are in their rows, a few rows at a time."""

    @abstractmethod
    def in_store_by_tenant(self) -> list[tuple[str, int, Spec, int]]:
        """The tenant, key, spec and checksum of each blob in the blob store that is referred to."""

    @abstractmethod
    def referrers(self, key: int) -> list[Referrer]: ...

    @abstractmethod
    def holdings(self, tenant: str) -> Iterator[Holding]:
        """Each blob of each of a tenant's names, versions and jobs, as they are at the call."""

    @abstractmethod
    def bytes_by_tenant(self) -> dict[str, int]:
        """The size of each tenant's blobs. One that only removed jobs refer to has `NO_TENANT`."""

    @abstractmethod
    def shared_with_removed_jobs(self) -> dict[int, str]:
        """The tenant of each blob that both a removed job and something else refer to."""


class NameRow(NamedTuple):
    name: str
    blob: int
    saved: float
    """In seconds since 1970."""


class NameTable(ABC):
    @abstractmethod
    def put(self, tenant: str, row: NameRow) -> int | None:
        """Points a name at a blob that has a row. Returns the blob that it had before, if any."""

    @abstractmethod
    def get(self, tenant: str, name: str) -> NameRow | None: ...

    @abstractmethod
    def page(self, tenant: str, prefix: str, after: str, count: int) -> list[tuple[NameRow, Spec]]:
        """Lists, in order, up to `count` names that have the prefix and come after `after`."""

    @abstractmethod
    def delete(self, tenant: str, name: str) -> int | None:
        """Deletes a name. Returns the blob that it had, if it existed."""


class AppendTable(ABC):
    """The appends that were made lately, so that a repeat of one adds nothing."""

    @abstractmethod
    def insert(self, tenant: str, request: bytes, saved: float, spec: Spec) -> None: ...

    @abstractmethod
    def get(self, tenant: str, request: bytes) -> tuple[float, Spec] | None:
        """When that append was made, and the dtype and shape that it gave its tensor."""

    @abstractmethod
    def delete_before(self, saved: float) -> None:
        """Forgets a few of the oldest appends, if they were made before that time."""


class JobOptions(NamedTuple):
    """What a client chooses for a new job."""

    name: str = ""
    priority: int = 0
    device: str = ""
    output: str = ""
    first_shard: int = 0
    """How many shards its output folder has already, if it is a retry."""
    retry_of: str | None = None
    """The id of the job whose failed items it has."""


class Job(NamedTuple):
    """A job's settings, state and counts."""

    seq: int
    """Its key in the other tables. A later job has a higher one."""
    id: str
    tenant: str
    request_id: str
    name: str
    priority: int
    device: str
    state: str
    created: float
    updated: float
    """When it was last added to, had a turn, or became final."""
    items: int
    succeeded: int
    failed: int
    bookmark: str
    output: str
    """The folder in a mount that its results go to, if it has one."""
    queued: float | None
    """When its submission was complete. Release 0.1 recorded neither this nor `started`."""
    started: float | None
    """When its first items began to run."""
    retry_of: str | None

    @property
    def place(self) -> "JobPlace":
        return JobPlace(self.updated if self.state in FINAL else 0, self.seq)


class JobPlace(NamedTuple):
    """Sorts final jobs by when they ended, and the others by when they were created."""

    ended: float
    seq: int


class JobFilter(NamedTuple):
    """Which jobs to list."""

    tenant: str | None
    """None means any."""
    states: Collection[str]
    search: str = ""
    """A part of the name or the start of the id, in either case. No character is special."""


class StateTotals(NamedTuple):
    """The sums over the jobs that are in one state."""

    state: str
    jobs: int
    items: int
    succeeded: int
    failed: int


class JobTable(ABC):
    @abstractmethod
    def insert(
        self, *, job_id: str, tenant: str, request_id: str, options: JobOptions, bookmark: str
    ) -> Job:
        """Adds a job with no items, in the state `submitting`."""

    @abstractmethod
    def by_seq(self, seq: int) -> Job | None: ...

    @abstractmethod
    def by_id(self, job_id: str) -> Job | None: ...

    @abstractmethod
    def by_request(self, tenant: str, request_id: str) -> Job | None: ...

    @abstractmethod
    def updated_before(self, state: str, moment: float) -> Job | None:
        """Finds one job in that state that was last updated before the moment."""

    @abstractmethod
    def newest(self, wanted: JobFilter, count: int, before: int) -> list[Job]:
        """Lists up to `count` jobs whose `seq` is below `before`, newest first."""

    @abstractmethod
    def beyond(self, wanted: JobFilter, place: JobPlace, count: int, rising: bool) -> list[Job]:
        """Lists up to `count` jobs whose places are above `place`, or below it, nearest first."""

    @abstractmethod
    def retries(self, job_id: str, count: int) -> list[Job]:
        """Lists up to `count` retries of a job, newest first."""

    @abstractmethod
    def runnable(self) -> list[Job]:
        """Lists the jobs that are queued or running, least recently updated first."""

    @abstractmethod
    def unpurged(self) -> dict[int, str]:
        """The tenant of each final or removed job that has rows left to drop, by `seq`.

        A removed job has `NO_TENANT`.
        """

    @abstractmethod
    def totals(self, tenant: str | None = None) -> list[StateTotals]:
        """Sums a tenant's jobs, or everyone's, in a time that more jobs do not add to."""

    @abstractmethod
    def set_state(self, seq: int, state: str) -> None:
        """Sets a job's state, and its `updated` to the present."""

    @abstractmethod
    def set_queued(self, seq: int) -> None:
        """Sets a job's state to `queued`, and its `queued` and `updated` to the present."""

    @abstractmethod
    def set_started(self, seq: int) -> None:
        """Sets a job's `started` to the present."""

    @abstractmethod
    def add_items(self, seq: int, items: int, bookmark: str) -> None: ...

    @abstractmethod
    def add_results(self, seq: int, succeeded: int, failed: int) -> None: ...

    @abstractmethod
    def delete(self, seq: int) -> None:
        """Deletes a job's own rows and its output's, and leaves its units and blobs."""


class JobBlobTable(ABC):
    """The blobs that each job refers to, by role and name."""

    @abstractmethod
    def insert(self, seq: int, role: str, name: str, key: int) -> bool:
        """Adds a row unless the role and name have one, and returns whether it did."""

    @abstractmethod
    def get(self, seq: int, role: str, name: str) -> int | None: ...

    @abstractmethod
    def delete(self, seq: int, role: str, name: str) -> None: ...

    @abstractmethod
    def page(self, seq: int, role: str, after: str, count: int) -> list[tuple[str, int]]:
        """Lists, in order, up to `count` names of a role that come after `after`, with blobs."""

    @abstractmethod
    def delete_inputs(self, seq: int, batch_first: int) -> list[int]:
        """Deletes the rows for one batch's inputs, and returns their blobs."""

    @abstractmethod
    def delete_unneeded(self, seq: int, limit: int) -> list[int]:
        """Deletes up to `limit` rows of a final or removed job, and returns their blobs.

        A final job needs its results. One that completed with failures needs all but its `input`.
        """


class UnitRow(NamedTuple):
    """Consecutive items of a job that are yet to be done, all from one submitted batch."""

    first: int
    items: int
    batch_first: int
    batch: int
    """The blob of the batch, whose first item is `batch_first`."""
    alone: bool = False
    crashes: int = 0


class FinishedUnit(NamedTuple):
    """Consecutive items of a job that have their results."""

    first: int
    items: int
    blob: int
    """The blob of the results, which has `size` bytes."""
    size: int


class UnitTable(ABC):
    """Each job's units, which are `waiting`, `running` or `done`. `seq` and `first` name one."""

    @abstractmethod
    def put(self, seq: int, row: UnitRow) -> None:
        """Adds a unit that is waiting, in place of any that has the same first item."""

    @abstractmethod
    def first_waiting(self, seq: int) -> UnitRow | None: ...

    @abstractmethod
    def is_last_of_batch(self, seq: int, first: int, batch_first: int) -> bool:
        """Whether all the other units of its batch are done."""

    @abstractmethod
    def finished(self, seq: int, start: int, count: int) -> list[FinishedUnit]:
        """Lists up to `count` units, from the one with item `start` until one is not done."""

    @abstractmethod
    def next_done(self, seq: int, start: int, count: int) -> list[FinishedUnit]:
        """Lists up to `count` done units that begin at `start` or later, passing over others."""

    @abstractmethod
    def with_failures(
        self, seq: int, start: int, count: int, past_gaps: bool = False
    ) -> list[FinishedUnit]:
        """Lists those of `finished` that may have failures, in a time that others do not add to.

        With `past_gaps`, it goes on beyond units that are not done.
        """

    @abstractmethod
    def running_items(self) -> int:
        """Counts the items of all running units."""

    @abstractmethod
    def set_state(self, seq: int, first: int, state: str) -> None: ...

    @abstractmethod
    def set_items(self, seq: int, first: int, items: int) -> None: ...

    @abstractmethod
    def set_done(self, seq: int, first: int, results: int) -> None: ...

    @abstractmethod
    def set_has_failures(self, seq: int, first: int) -> None: ...

    @abstractmethod
    def requeue_running(self) -> None:
        """Makes every running unit wait again."""

    @abstractmethod
    def running(self) -> list[tuple[int, UnitRow]]:
        """Lists the running units, each with its job's `seq`."""

    @abstractmethod
    def delete_in_states(self, seq: int, *states: str) -> None: ...

    @abstractmethod
    def delete_some(self, seq: int, limit: int) -> int:
        """Deletes up to `limit` of a job's units, and returns how many."""
