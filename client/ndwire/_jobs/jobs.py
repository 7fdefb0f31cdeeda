"""`client.jobs` and `Job`: submitting, finding and following batch jobs."""

import builtins
import math
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from itertools import chain
from typing import Any, Self, TypeAlias

from ndwire._arguments import check_integer, device_name
from ndwire._arrays.array import RemoteArray
from ndwire._arrays.connection import Connection
from ndwire._deadline import Deadline
from ndwire._functions.published import Function
from ndwire._jobs.files import Files, FileSubmission
from ndwire._jobs.fingerprint import SETTING_PARTS, Fingerprint
from ndwire._jobs.function import JobFunction, OpFunction, PythonFunction
from ndwire._jobs.progress import progress_bar
from ndwire._jobs.published import Mapped, find_function
from ndwire._jobs.results import ItemResult, read_batch, read_failures
from ndwire._jobs.retry import RetrySubmission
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

_Page: TypeAlias = tuple[Iterator[ItemResult], int]
"""Some results, and the index at which the next ones start."""


@dataclass(frozen=True, kw_only=True)
class JobInfo:
    """A job's state and progress at one moment, from `Job.info` or `Job.refresh`."""

    id: str
    """The id that `Jobs.get` takes."""
    name: str
    """The label that it was submitted with."""
    state: str
    """One of the states that `Job.state` lists."""
    priority: int
    """The priority that it was submitted with."""
    items: int
    """How many items the server has received."""
    succeeded: int
    """How many items have a value."""
    failed: int
    """How many items have an error."""
    created: datetime
    """When its submission began, in UTC."""
    finished: datetime | None
    """When it reached a final state, in UTC, or None until then."""
    seconds_left: float | None
    """An estimate from its recent rate, or None if it has no rate yet."""
    obstacle: Error | None
    """What is holding it up, such as a full disk, or None. It goes on by itself when it can."""
    output: str | None = None
    """The folder in a mount that its results go to, or None."""


def read_job(job: job_pb2.Job) -> JobInfo:
    """Converts a job's message to a `JobInfo`."""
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
        output=job.output or None,
    )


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
        are now. With no failures, the new job is empty.
        Its results are added to this job's `output` folder, which only the latest job there may do.

        Example:
            job = client.jobs.submit("inv", {"good": np.eye(2), "bad": np.zeros((2, 2))})
            again = job.wait(progress=False).retry()
            assert [(r.index, r.key) for r in again.results()] == [(0, "bad")]

        A job that has not ended, or was cancelled, raises `InvalidArgument`.
        """
        submission = RetrySubmission(self._connection.transfers, self.id)
        with _deleted_on_failure(self._connection, submission):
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


class Jobs:
    """Submits and finds batch jobs. It is `client.jobs`.

    A job applies one op or function to many items. It is stored on the server's disk, so it goes on
    without its client, and after a crash of the server.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def submit(
        self,
        op_or_program: str | Callable[..., Any],
        items: Iterable[Any] | Mapping[Any, Any] | Files,
        *,
        attrs: Mapping[str, Any] | None = None,
        outputs: str | Sequence[str] | None = None,
        shared: Mapping[str, Any] | None = None,
        output: str | None = None,
        name: str = "",
        priority: int = 0,
        device: str | None = None,
        request_id: str | None = None,
        progress: bool = False,
    ) -> Job:
        """Starts a job that applies an op or a function to each item, and returns its `Job`.

        It returns when all of the items are on the server's disk, and does not wait for results.

        Args:
            op_or_program: An op's name, a published function or its name, or a function that
                `program` could trace. That is called as `f(*item, **shared, **attrs)`.
            items: An iterable, which is read lazily, or a mapping from keys to items. Each item is
                an array, a tuple of inputs or an `Item`. `Files` gives tensors on the server.
            attrs: The op's attributes, or keyword arguments for the function.
            outputs: The op's or the published function's outputs, as in `Client.call`.
            shared: Inputs that every item uses, by name, which are sent once. A string names a
                stored tensor.
            output: A new or empty folder in a writable mount, such as "out/ranks". The results
                are written there as .safetensors shards with an index, and stay when the job goes.
            name: A label for the job.
            priority: Among your own jobs, those with a higher priority run first.
            device: Where to run it, such as "cuda:0". By default the server chooses.
            request_id: Text that identifies this submission, so that it is safe to repeat.
            progress: Whether to show a progress bar on stderr while the items are sent.

        Example:
            matrices = {"full": np.eye(3), "flat": np.ones((3, 3))}
            job = client.jobs.submit("matrix_rank", matrices).wait(progress=False)
            assert {r.key: int(r.value) for r in job.results()} == {"full": 3, "flat": 1}

        An item with bad inputs fails alone, with an error in its result. Submitting again with the
        same `request_id` returns the first job, and resumes its submission if that was cut off. If
        the two submissions differ, it raises `InvalidArgument`.
        """
        header = job_pb2.SubmitJobRequest(
            request_id=secrets.token_hex(16)
            if request_id is None
            else check_text(request_id, "request_id"),
            name=check_text(name or "", "a job's name"),
            priority=check_integer(priority, "priority", -(2**31), 2**31 - 1),
            device=device_name(device),
            output=_check_output(output),
        )
        pairs = keyed_items(() if isinstance(items, Files) else items)
        attrs, shared = _check_mapping(attrs, "attrs"), _check_mapping(shared, "shared")
        if isinstance(op_or_program, str):
            op_or_program = find_function(self._connection, op_or_program) or op_or_program
        if isinstance(op_or_program, Function):
            mapped = op_or_program = Mapped(op_or_program, outputs, {**attrs, **shared})
            pairs, attrs, outputs, shared = mapped.convert_items(pairs), {}, None, mapped.shared
        fingerprint = Fingerprint(is_enabled=request_id is not None)
        make_function = partial(
            self._make_function, op_or_program, attrs, outputs, shared, fingerprint
        )
        start = partial(FileSubmission, items) if isinstance(items, Files) else Submission
        submission = start(self._connection.transfers, header, fingerprint)
        function = None
        with _deleted_on_failure(self._connection, submission, is_resumable=request_id is not None):
            if request_id is not None or header.output:
                submission.look_up()
            with progress_bar(progress, len(items) if isinstance(items, Sized) else None) as show:
                if submission.job.state <= job_pb2.JOB_STATE_SUBMITTING:
                    function = make_function()
                    submission.add_all(function, pairs, lambda: show(submission.job))
                elif fingerprint.has("op"):
                    # The job no longer needs its stored tensors, so they may be gone.
                    with suppress(NotFound):
                        make_function()
                        fingerprint.check(SETTING_PARTS)
                show(job_pb2.Job(state=job_pb2.JOB_STATE_SUBMITTING, items=submission.job.items))
        return Job(self._connection, submission.job, function if isinstance(items, Files) else None)

    def _make_function(
        self,
        what: str | Callable[..., Any],
        attrs: Mapping[str, Any],
        outputs: str | Sequence[str] | None,
        shared: Mapping[str, Any],
        fingerprint: Fingerprint,
    ) -> JobFunction:
        """Wraps `submit`'s op or function, and looks up the stored tensors that `shared` names."""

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
        """Makes a `Job` for an id without asking the server, so its `info` is still blank."""
        return Job(self._connection, job_pb2.Job(id=check_text(id, "a job's id")))

    def get(self, id: str) -> Job:
        """Returns the `Job` with that id. An unknown id raises `NotFound`."""
        job = self._reference(id)
        job.refresh()
        return job

    def list(self, state: str | Sequence[str] | None = None) -> builtins.list[Job]:
        """Returns a list of your jobs, newest first. `state` picks one state or several."""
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


@contextmanager
def _deleted_on_failure(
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


def _check_mapping(given: object, what: str) -> Mapping[str, Any]:
    if given is None or (isinstance(given, Mapping) and all(isinstance(key, str) for key in given)):
        return given or {}
    raise invalid(f"{what} must be a mapping by name, not {quote(given)}")


def _check_output(output: object) -> str:
    if output is None:
        return ""
    if folder := check_text(output, "output").removesuffix("/"):
        return folder
    raise invalid(f"output must be a folder in a mount, such as 'out/ranks', not {quote(output)}")
