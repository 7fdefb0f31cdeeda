"""`JobService`. The contract of each method is in `protos/ndwire/v1/job_service.proto`."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from ndwire.errors import Error, quote
from ndwire.ops.spec import invalid
from ndwire.v1 import job_pb2
from ndwire.wire.jobs import FINAL, STATES
from ndwire.wire.tensors import MAX_REPLY_BYTES
from ndwire_server.jobs.batch import check_text
from ndwire_server.jobs.queue import Queue
from ndwire_server.jobs.results import Results
from ndwire_server.jobs.retry import retry
from ndwire_server.jobs.store import JobStore, lost_submission
from ndwire_server.rpc.context import RpcContext
from ndwire_server.rpc.describe import describe_job
from ndwire_server.rpc.operands import Operands, Resources
from ndwire_server.rpc.store import page_size
from ndwire_server.rpc.submission import read_part
from ndwire_server.storage.blobs import Blob
from ndwire_server.storage.tables import FinishedUnit, Job, JobOptions

Found = TypeVar("Found")

_MAX_POLL_SECONDS = 60.0
_MAX_UNITS = 256
_LAST_INDEX = 2**63 - 1


class JobService:
    """Submits, follows and ends jobs, and returns their results."""

    def __init__(self, resources: Resources, job_store: JobStore, queue: Queue) -> None:
        self._resources = resources
        self._job_store = job_store
        self._queue = queue
        self._describe = partial(describe_job, queue=queue)

    def _poll(
        self, check: Callable[[], tuple[bool, Found]], seconds: float, rpc: RpcContext
    ) -> Found:
        if not seconds >= 0:
            raise invalid(f"seconds must be 0 or more, not {seconds}")
        return self._job_store.poll(
            check,
            min(seconds, _MAX_POLL_SECONDS),
            rpc.cancelled.is_set,
        )

    def _is_settled(self, job: Job) -> bool:
        """Whether a wait for the job should end.

        It should once the job is final, or has an obstacle other than a lack of workers.
        """
        obstacle = self._queue.status(job).obstacle
        return job.state in FINAL or (obstacle is not None and obstacle.reason != "NO_WORKERS")

    def SubmitJob(
        self, request: job_pb2.SubmitJobRequest, rpc: RpcContext
    ) -> job_pb2.SubmitJobResponse:
        check_text("request_id", request.request_id)
        check_text("a job's name", request.name, may_be_empty=True)
        with Operands(self._resources, rpc) as operands:
            job = self._job_store.by_request(operands.tenant, request.request_id)
            if job is None and request.first_index:
                raise lost_submission()
            if job is None:
                self._resources.scheduler.check_device(request.device)
            if job is None or (job.state, job.items) == ("submitting", request.first_index):
                part = read_part(request, job, self._job_store, operands)
                options = JobOptions(
                    name=request.name, priority=request.priority, device=request.device
                )
                job = self._job_store.submit(operands.tenant, request.request_id, options, part)
        return job_pb2.SubmitJobResponse(job=self._describe(job), bookmark=job.bookmark)

    def GetJob(self, request: job_pb2.GetJobRequest, rpc: RpcContext) -> job_pb2.GetJobResponse:
        job = self._job_store.get(rpc.tenant, request.id)
        return job_pb2.GetJobResponse(job=self._describe(job))

    def WaitJob(self, request: job_pb2.WaitJobRequest, rpc: RpcContext) -> job_pb2.WaitJobResponse:
        tenant = rpc.tenant

        def check() -> tuple[bool, Job]:
            job = self._job_store.get(tenant, request.id)
            return self._is_settled(job), job

        return job_pb2.WaitJobResponse(job=self._describe(self._poll(check, request.seconds, rpc)))

    def ListJobs(
        self, request: job_pb2.ListJobsRequest, rpc: RpcContext
    ) -> job_pb2.ListJobsResponse:
        token, size = request.page_token, page_size(request.page_size)
        if token and not (token.isascii() and token.isdigit() and len(token) < 19):
            raise invalid(f"{quote(token)} is no page token")
        states = [name for name, n in STATES.items() if n in request.states or not request.states]
        tenant = rpc.tenant
        jobs = self._job_store.newest(tenant, states, size + 1, int(token or _LAST_INDEX))
        return job_pb2.ListJobsResponse(
            jobs=map(self._describe, jobs[:size]),
            next_page_token=str(jobs[size - 1].seq) if len(jobs) > size else "",
        )

    def ListJobResults(
        self, request: job_pb2.ListJobResultsRequest, rpc: RpcContext
    ) -> job_pb2.ListJobResultsResponse:
        tenant = rpc.tenant

        def check() -> tuple[bool, tuple[Job, list[FinishedUnit]]]:
            job = self._job_store.get(tenant, request.id)
            units = self._job_store.results(job, min(request.start, _LAST_INDEX), _MAX_UNITS)
            return bool(units) or self._is_settled(job), (job, units)

        job, units = self._poll(check, request.seconds, rpc)
        response = job_pb2.ListJobResultsResponse(job=self._describe(job))
        room, held = MAX_REPLY_BYTES // 2, list[Blob]()
        for unit in units:
            if response.batches and (unit.size > room or held):
                break
            batch, held = self._read(unit, tenant)
            room -= batch.ByteSize()
            response.batches.append(batch)
        # If it was deleted meanwhile, its results are missing and not damaged.
        self._job_store.get(tenant, request.id)
        if held:
            session = self._resources.sessions.open(tenant)
            response.session_id = session.id
            outputs = (each for group in response.batches[-1].groups for each in group.outputs)
            for result, blob in zip((r for r in outputs if r.HasField("held")), held, strict=True):
                result.held.handle.session_id, result.held.handle.id = (
                    session.id,
                    session.hold(blob),
                )
        return response

    def _read(self, unit: FinishedUnit, tenant: str) -> tuple[job_pb2.ResultBatch, list[Blob]]:
        """A unit's message, and the blob of each output that is not in it."""
        blobs = self._job_store.blobs
        try:
            batch = job_pb2.ResultBatch.FromString(blobs.get(unit.blob).read_bytes())
            outputs = (each for group in batch.groups for each in group.outputs)
            return batch, [blobs.get(r.held.handle.id) for r in outputs if r.HasField("held")]
        except Error as cause:
            if cause.reason != "DATA_LOSS":
                raise
            keys = [str(unit.first + i) for i in range(unit.items)]
            lost = Results(blobs, tenant, unit.first, keys)
            lost.fail(range(unit.items), cause)
            return lost.message, []

    def CancelJob(
        self, request: job_pb2.CancelJobRequest, rpc: RpcContext
    ) -> job_pb2.CancelJobResponse:
        job = self._job_store.cancel(rpc.tenant, request.id)
        self._queue.retry_now()
        return job_pb2.CancelJobResponse(job=self._describe(job))

    def RetryJob(
        self, request: job_pb2.RetryJobRequest, rpc: RpcContext
    ) -> job_pb2.RetryJobResponse:
        check_text("request_id", request.request_id)
        job = retry(
            self._job_store, rpc.tenant, request.id, request.request_id, rpc.cancelled.is_set
        )
        return job_pb2.RetryJobResponse(job=self._describe(job))

    def DeleteJob(
        self, request: job_pb2.DeleteJobRequest, rpc: RpcContext
    ) -> job_pb2.DeleteJobResponse:
        existed = self._job_store.delete(rpc.tenant, request.id)
        self._queue.retry_now()
        return job_pb2.DeleteJobResponse(existed=existed)
