"""`client.jobs`: submitting and finding batch jobs."""

import builtins
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from contextlib import suppress
from functools import partial
from typing import Any

from ndwire._arguments import check_integer, device_name
from ndwire._arrays.array import RemoteArray
from ndwire._arrays.connection import Connection
from ndwire._deadline import Deadline
from ndwire._functions.published import Function
from ndwire._jobs.files import Files, FileSubmission
from ndwire._jobs.fingerprint import SETTING_PARTS, Fingerprint
from ndwire._jobs.function import JobFunction, OpFunction, PythonFunction
from ndwire._jobs.job import Job, deleted_on_failure
from ndwire._jobs.progress import progress_bar
from ndwire._jobs.published import Mapped, find_function
from ndwire._jobs.submission import Submission, keyed_items
from ndwire._store.tensors import Tensors
from ndwire._store.text import check_text
from ndwire.errors import NotFound, quote
from ndwire.ops.spec import invalid
from ndwire.v1 import job_pb2
from ndwire.wire.jobs import state_numbers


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
        with deleted_on_failure(self._connection, submission, is_resumable=request_id is not None):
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
        request, found = job_pb2.ListJobsRequest(states=state_numbers(state)), []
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


def _check_output(output: object) -> str:
    if output is None:
        return ""
    if folder := check_text(output, "output").removesuffix("/"):
        return folder
    raise invalid(f"output must be a folder in a mount, such as 'out/ranks', not {quote(output)}")
