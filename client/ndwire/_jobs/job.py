"""`Job`: following, retrying and ending one batch job."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any, Self, TypeAlias

from ndwire._arguments import check_integer
from ndwire._arrays.connection import Connection
from ndwire._deadline import Deadline
from ndwire._jobs.function import JobFunction
from ndwire._jobs.info import JobInfo, read_job
from ndwire._jobs.progress import progress_bar
from ndwire._jobs.results import ItemResult, read_batch, read_failures
from ndwire._jobs.retry import RetrySubmission
from ndwire._jobs.submission import Submission
from ndwire._transport.retry import retry, through_restarts
from ndwire.errors import Error, error, quote, within
from ndwire.v1 import job_pb2
from ndwire.wire.jobs import FINAL

_POLL_SECONDS = 20.0
_RETRY_FOREVER = through_restarts(math.inf)
_REDRAW_SECONDS = 0.25
_CLEANUP_SECONDS = 5.0

_Page: TypeAlias = tuple[Iterator[ItemResult], int]
"""Some results, and the index at which the next ones start."""


class Job:
    """A batch job on a server, from `Jobs.submit`, `Jobs.get` or `Jobs.list`.

    The job runs whether or not this object exists.
    """

    def __init__(
        self, connection: Connection, message: job_pb2.Job, function: JobFunction | None = None
    ) -> None:
        self._connection = connection
        self._function = function
        """That of a job over files, which a retry may have to trace for a new shape."""
        self.id = message.id
        """The id by which `Jobs.get` finds the job, in any process."""
        self.info = read_job(message)
        """The `JobInfo` from the server's latest reply about this job. `refresh` updates it."""

    @property
    def name(self) -> str:
        """The label that the job was submitted with."""
        return self.info.name

    @property
    def state(self) -> str:
        """The job's current state, which is asked of the server unless it is known to be final.

        It is "submitting", "queued" or "running", and then one of the final states "succeeded",
        "completed_with_failures" and "cancelled".
        """
        return (self.info if self.info.state in FINAL else self.refresh()).state

    def __repr__(self) -> str:
        info = self.info
        return (
            f"<ndwire.Job {self.id} {info.state}, {info.succeeded + info.failed} of {info.items}>"
        )

    def _rpc(self, method: str, deadline: Deadline, **fields: object) -> Any:
        """Calls an RPC that takes this job's id, and updates `info` from the reply."""
        request = getattr(job_pb2, f"{method}Request")(id=self.id, **fields)
        reply = self._connection.transport.unary(
            method, request, getattr(job_pb2, f"{method}Response"), deadline
        )
        if hasattr(reply, "job"):
            self.info = read_job(reply.job)
        return reply

    def _raise_obstacle(self) -> None:
        """Raises the error that is holding the job up, if somebody has to act on it."""
        # A lack of workers usually passes by itself, so it is waited out.
        if self.info.obstacle and self.info.obstacle.reason != "NO_WORKERS":
            raise within(f"job {self.id} is held up, and goes on when it can", self.info.obstacle)

    def refresh(self) -> JobInfo:
        """Asks the server for the job's state and progress, and returns the new `info`."""
        self._rpc("GetJob", Deadline())
        return self.info

    def wait(self, timeout: float | None = None, progress: bool = True) -> Self:
        """Waits until the job reaches a final state, and returns the job.

        Args:
            timeout: The seconds after which to raise `DeadlineExceeded`. The job keeps running.
            progress: Whether to show a progress bar on stderr.

        Failed items do not make it raise, and it waits through a restart of the server. If the job
        is held up, as by a full disk, it raises `info.obstacle`.
        """
        deadline = Deadline(timeout)
        seconds = _REDRAW_SECONDS if progress else _POLL_SECONDS
        poll = partial(self._rpc, "WaitJob", deadline, seconds=seconds)
        with progress_bar(progress) as show:
            while True:
                show(retry(poll, _RETRY_FOREVER, deadline).job)
                if self.info.state in FINAL:
                    return self
                self._raise_obstacle()

    def results(self, start: int = 0, *, failed: bool = False) -> Iterator[ItemResult]:
        """Yields an `ItemResult` for each item, in order, and waits for those not yet computed.

        Args:
            start: The index of the first item to yield.
            failed: Whether to yield only the items that failed. The others are not downloaded.

        Example:
            job = client.jobs.submit("inv", [np.eye(2), np.zeros((2, 2))])
            good, bad = job.results()
            assert good.value.tolist() == [[1, 0], [0, 1]]
            assert isinstance(bad.error, ndwire.InvalidArgument)

        The items that a cancelled job did not finish are left out. A restart and a job that is held
        up are handled as in `wait`.
        """
        while page := self._next_results(start, failed):
            items, start = page
            yield from items

    def _next_results(self, start: int, failed: bool) -> _Page | None:
        """Waits for more results from `start` on. Returns None when none are left."""
        start, deadline, transfers = (
            check_integer(start, "start", 0, 2**63 - 1),
            Deadline(),
            self._connection.transfers,
        )

        def attempt() -> _Page | None:
            reply = self._rpc(
                "ListJobResults",
                deadline,
                start=start,
                seconds=_POLL_SECONDS,
                only_failures=bool(failed),
            )
            try:
                receive = partial(transfers.receive, deadline=deadline)
                read = read_failures if failed else partial(read_batch, receive=receive)
                items = chain.from_iterable([read(each, start) for each in reply.batches])
                ends = [each.first_index + len(each.keys) for each in reply.batches]
                return (items, ends[-1]) if ends else None
            finally:
                if reply.session_id:
                    transfers.close_session(reply.session_id)

        while True:
            page = retry(attempt, _RETRY_FOREVER, deadline)
            if page or self.info.state in FINAL:
                return page
            self._raise_obstacle()

    def retry(self) -> "Job":
        """Starts a new job of this one's failed items, and returns it. Nothing is sent again.

        The items keep their keys and their order, and have new indices from 0. The function, shared
        values, name, priority, device and output are the same. Files in mounts are read as they
        are now. With no failures, the new job is empty. With an `output`, its results are added to
        that folder, so this job must be the last that wrote the index there.

        Example:
            job = client.jobs.submit("inv", {"good": np.eye(2), "bad": np.zeros((2, 2))})
            again = job.wait(progress=False).retry()
            assert [(r.index, r.key) for r in again.results()] == [(0, "bad")]

        A job that has not ended, or was cancelled, raises `InvalidArgument`.
        """
        submission = RetrySubmission(self._connection.transfers, self.id)
        with deleted_on_failure(self._connection, submission):
            submission.submit(self._function)
        return Job(self._connection, submission.job, self._function)

    def cancel(self) -> Self:
        """Stops the job, keeps the results that it has, and returns the job."""
        self._rpc("CancelJob", Deadline())
        return self

    def delete(self) -> None:
        """Stops the job, and removes it with its results. Files in its `output` folder stay."""
        self.refresh()
        request, reply = job_pb2.DeleteJobRequest(id=self.id), job_pb2.DeleteJobResponse
        if not self._connection.transport.remove("DeleteJob", request, reply, existed=True):
            raise error("NO_SUCH_JOB", f"there is no job {quote(self.id)}")


@contextmanager
def deleted_on_failure(
    connection: Connection, submission: Submission, is_resumable: bool = False
) -> Iterator[None]:
    """Deletes a submission that fails, or it would take disk until it expired."""
    try:
        yield
    except BaseException:
        if not is_resumable and submission.job.state == job_pb2.JOB_STATE_SUBMITTING:
            with suppress(Error):
                deadline = Deadline(_CLEANUP_SECONDS, abortable=False)
                Job(connection, submission.job)._rpc("DeleteJob", deadline)
        raise
