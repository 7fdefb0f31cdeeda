"""Batch jobs."""

import builtins
import math
import operator
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any, Self

from ndwire._arguments import device_name
from ndwire._arrays.array import RemoteArray
from ndwire._arrays.connection import Connection
from ndwire._deadline import Deadline
from ndwire._jobs.fingerprint import SETTING_PARTS, Fingerprint
from ndwire._jobs.function import JobFunction, OpFunction, PythonFunction
from ndwire._jobs.progress import progress_bar
from ndwire._jobs.results import ItemResult, read_batch
from ndwire._jobs.submission import Submission, keyed_items
from ndwire._store.tensors import Tensors
from ndwire._store.text import check_text
from ndwire._transport.retry import retry, through_restarts
from ndwire.errors import Error, NotFound, error, quote, received, unknown, within
from ndwire.ops.spec import invalid
from ndwire.v1 import job_pb2
from ndwire.wire.jobs import FINAL, STATES, state_name

_POLL_SECONDS = 20.0
_RETRY_FOREVER = through_restarts(math.inf)
_REDRAW_SECONDS = 0.25
_CLEANUP_SECONDS = 5.0


@dataclass(frozen=True, kw_only=True)
class JobInfo:
    """A job at one moment."""

    id: str
    name: str
    state: str
    """submitting, queued, running, or one of succeeded, completed_with_failures and cancelled."""
    priority: int
    items: int
    succeeded: int
    failed: int
    created: datetime
    finished: datetime | None
    seconds_left: float | None
    """An estimate, once the job has a rate."""
    obstacle: Error | None
    """Why it cannot go on just now, such as a full disk."""


def read_job(job: job_pb2.Job) -> JobInfo:
    has = job.HasField
    return JobInfo(
        id=job.id,
        name=job.name,
        state=state_name(job.state),
        priority=job.priority,
        items=job.items,
        succeeded=job.succeeded,
        failed=job.failed,
        created=datetime.fromtimestamp(job.created_time, UTC),
        finished=datetime.fromtimestamp(job.finished_time, UTC) if has("finished_time") else None,
        seconds_left=job.seconds_left if has("seconds_left") else None,
        obstacle=received(job.obstacle.reason, job.obstacle.message) if has("obstacle") else None,
    )


def _check_integer(value: Any, what: str, least: int, most: int) -> int:
    with suppress(TypeError):
        if least <= (number := operator.index(value)) <= most:
            return number
    raise invalid(f"{what} must be an integer from {least} to {most}, not {quote(value)}")


class Job:
    """From `client.jobs`. `info` is what the server last said of it."""

    def __init__(self, connection: Connection, message: job_pb2.Job) -> None:
        self._connection = connection
        self.id = message.id
        self.info = read_job(message)

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def state(self) -> str:
        """It asks the server, unless the job is known to be final."""
        return (self.info if self.info.state in FINAL else self.refresh()).state

    def __repr__(self) -> str:
        info = self.info
        return (
            f"<ndwire.Job {self.id} {info.state}, {info.succeeded + info.failed} of {info.items}>"
        )

    def _rpc(self, method: str, deadline: Deadline, **fields: object) -> Any:
        request = getattr(job_pb2, f"{method}Request")(id=self.id, **fields)
        reply = self._connection.transport.unary(
            method, request, getattr(job_pb2, f"{method}Response"), deadline
        )
        if hasattr(reply, "job"):
            self.info = read_job(reply.job)
        return reply

    def _raise_obstacle(self) -> None:
        # Workers come and go without anybody having to act.
        if self.info.obstacle and self.info.obstacle.reason != "NO_WORKERS":
            raise within(f"job {self.id} is held up, and goes on when it can", self.info.obstacle)

    def refresh(self) -> JobInfo:
        self._rpc("GetJob", Deadline())
        return self.info

    def wait(self, timeout: float | None = None, progress: bool = True) -> Self:
        """Waits until the job is final, even if items failed or the server restarts.

        `timeout` ends only the wait. `progress` shows a bar on stderr.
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

    def results(self, start: int = 0) -> Iterator[ItemResult]:
        """The results in item order, from the index `start`. It follows a job that is running.

        The items that a cancelled job did not finish are left out.
        """
        while items := self._next_results(start):
            yield from items
            start = items[-1].index + 1

    def _next_results(self, start: int) -> list[ItemResult]:
        """Waits for at least one. None are left if it returns none."""
        start, deadline, transfers = (
            _check_integer(start, "start", 0, 2**63 - 1),
            Deadline(),
            self._connection.transfers,
        )

        def attempt() -> list[ItemResult]:
            reply = self._rpc("ListJobResults", deadline, start=start, seconds=_POLL_SECONDS)
            try:
                receive = partial(transfers.receive, deadline=deadline)
                return [item for each in reply.batches for item in read_batch(each, start, receive)]
            finally:
                if reply.session_id:
                    transfers.close_session(reply.session_id)

        while True:
            items = retry(attempt, _RETRY_FOREVER, deadline)
            if items or self.info.state in FINAL:
                return items
            self._raise_obstacle()

    def cancel(self) -> Self:
        """Stops the job, and keeps the results that it has."""
        self._rpc("CancelJob", Deadline())
        return self

    def delete(self) -> None:
        """Stops the job, and removes it with its results."""
        self.refresh()
        request, reply = job_pb2.DeleteJobRequest(id=self.id), job_pb2.DeleteJobResponse
        if not self._connection.transport.remove("DeleteJob", request, reply, existed=True):
            raise error("NO_SUCH_JOB", f"there is no job {quote(self.id)}")


class Jobs:
    """`client.jobs`. A job goes on without its client, and after a crash of the server."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def submit(
        self,
        op_or_program: str | Callable[..., Any],
        items: Iterable[Any] | Mapping[Any, Any],
        *,
        attrs: Mapping[str, Any] | None = None,
        outputs: str | Sequence[str] | None = None,
        shared: Mapping[str, Any] | None = None,
        name: str = "",
        priority: int = 0,
        device: str | None = None,
        request_id: str | None = None,
        progress: bool = False,
    ) -> Job:
        """Maps an op or a program over items, and returns when the job is on the server's disk.

        `items` is read lazily. Each is an array, a tuple of inputs or an `Item`; a mapping gives
        their keys. `shared` holds inputs for every item by name, where a string names a stored
        tensor. Submitting again with one `request_id` returns the same job, or resumes it.
        It is refused if it is not the same submission.
        """
        header = job_pb2.SubmitJobRequest(
            request_id=secrets.token_hex(16)
            if request_id is None
            else check_text(request_id, "request_id"),
            name=check_text(name or "", "a job's name"),
            priority=_check_integer(priority, "priority", -(2**31), 2**31 - 1),
            device=device_name(device),
        )
        pairs = keyed_items(items)
        attrs, shared = _check_mapping(attrs, "attrs"), _check_mapping(shared, "shared")
        fingerprint = Fingerprint(is_enabled=request_id is not None)
        make_function = partial(
            self._make_function, op_or_program, attrs, outputs, shared, fingerprint
        )
        submission = Submission(self._connection.transfers, header, fingerprint)
        if request_id is not None:
            submission.look_up()
        try:
            with progress_bar(progress, len(items) if isinstance(items, Sized) else None) as show:
                if submission.job.state <= job_pb2.JOB_STATE_SUBMITTING:
                    submission.add_all(make_function(), pairs, lambda: show(submission.job))
                elif fingerprint.has("op"):
                    # The job no longer needs its stored tensors, so they may be gone.
                    with suppress(NotFound):
                        make_function()
                        fingerprint.check(SETTING_PARTS)
                show(job_pb2.Job(state=job_pb2.JOB_STATE_SUBMITTING, items=submission.job.items))
        except BaseException:
            # Nobody could resume it, and it would take room until it expired.
            if request_id is None and submission.job.state == job_pb2.JOB_STATE_SUBMITTING:
                with suppress(Error):
                    Job(self._connection, submission.job)._rpc(
                        "DeleteJob", Deadline(_CLEANUP_SECONDS, False)
                    )
            raise
        return Job(self._connection, submission.job)

    def _make_function(
        self,
        what: str | Callable[..., Any],
        attrs: Mapping[str, Any],
        outputs: str | Sequence[str] | None,
        shared: Mapping[str, Any],
        fingerprint: Fingerprint,
    ) -> JobFunction:
        def stored(name: str) -> RemoteArray:
            array = Tensors(self._connection).get(name)
            fingerprint.stored[array._value] = name
            return array

        shared = {name: stored(x) if isinstance(x, str) else x for name, x in shared.items()}
        if not callable(what):
            return OpFunction(what, attrs, outputs, shared, fingerprint)
        if outputs is not None or attrs.keys() & shared.keys():
            raise invalid("a program takes no outputs, and no name in both attrs and shared")
        return PythonFunction(what, attrs, shared, self._connection, fingerprint)

    def _reference(self, id: str) -> Job:
        return Job(self._connection, job_pb2.Job(id=check_text(id, "a job's id")))

    def get(self, id: str) -> Job:
        job = self._reference(id)
        job.refresh()
        return job

    def list(self, state: str | Sequence[str] | None = None) -> builtins.list[Job]:
        """The jobs in any of these states, newest first."""
        request, found = job_pb2.ListJobsRequest(), []
        for each in [state] if isinstance(state, str) else state or ():
            if each not in STATES:
                raise invalid(unknown("state", str(each), STATES))
            request.states.append(STATES[each])
        while True:
            page = self._connection.transport.unary(
                "ListJobs", request, job_pb2.ListJobsResponse, Deadline()
            )
            found += [Job(self._connection, each) for each in page.jobs]
            request.page_token = page.next_page_token
            if not request.page_token:
                return found


def _check_mapping(given: object, what: str) -> Mapping[str, Any]:
    if given is None or (isinstance(given, Mapping) and all(isinstance(key, str) for key in given)):
        return given or {}
    raise invalid(f"{what} must be a mapping by name, not {quote(given)}")
