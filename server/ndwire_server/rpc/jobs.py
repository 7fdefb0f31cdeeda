"""`JobService`. The contract of each method is in `protos/ndwire/v1/job_service.proto`."""

import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from ndwire.errors import quote
from ndwire.ops.spec import Spec, invalid
from ndwire.v1 import admin_jobs_pb2, job_pb2
from ndwire.wire.jobs import FINAL, STATES, other_output
from ndwire.wire.tensors import encode_spec
from ndwire_server.jobs.batch import check_text
from ndwire_server.jobs.outputs.registry import Outputs
from ndwire_server.jobs.queue import Queue
from ndwire_server.jobs.retry import Retry
from ndwire_server.jobs.store import JobStore, lost_submission
from ndwire_server.rpc.context import RpcContext
from ndwire_server.rpc.describe import describe_job
from ndwire_server.rpc.file_submission import check_choices, read_page
from ndwire_server.rpc.job_results import ResultPage, next_units
from ndwire_server.rpc.operands import Operands, Resources
from ndwire_server.rpc.results import check_form
from ndwire_server.rpc.store import page_size
from ndwire_server.rpc.submission import read_part
from ndwire_server.storage.tables import FinishedUnit, Job, JobFilter, JobOptions

Found = TypeVar("Found")

_MAX_POLL_SECONDS = 60.0
# A cancel waits this long for the job's output folder to get its index.
_CANCEL_SECONDS = 20.0
_LAST_INDEX = 2**63 - 1


def list_page(
    job_store: JobStore,
    request: job_pb2.ListJobsRequest | admin_jobs_pb2.ListAllJobsRequest,
    tenant: str | None,
    search: str = "",
) -> tuple[list[Job], str]:
    """Returns the jobs of the page that a request asks for, and the next page's token."""
    token, size = request.page_token, page_size(request.page_size)
    if token and not (token.isascii() and token.isdigit() and len(token) < 19):
        raise invalid(f"{quote(token)} is no page token")
    states = [name for name, n in STATES.items() if n in request.states or not request.states]
    jobs = job_store.newest(JobFilter(tenant, states, search), size + 1, int(token or _LAST_INDEX))
    return jobs[:size], str(jobs[size - 1].seq) if len(jobs) > size else ""


class JobService:
    """Submits, follows and ends jobs, and returns their results."""

    def __init__(
        self, resources: Resources, job_store: JobStore, queue: Queue, outputs: Outputs
    ) -> None:
        self._resources = resources
        self._job_store = job_store
        self._queue = queue
        self._outputs = outputs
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

    def cancel(self, tenant: str, job_id: str) -> Job:
        """Cancels a tenant's job, for `CancelJob` or the dashboard."""
        job = self._job_store.cancel(tenant, job_id)
        self._queue.retry_now()
        return job

    def retry(
        self, tenant: str, request: job_pb2.RetryJobRequest, cancelled: threading.Event
    ) -> tuple[Job, list[Spec]]:
        """Retries a tenant's job with that tenant's rights, for `RetryJob` or the dashboard."""
        check_text("request_id", request.request_id)
        check_choices(request.choices)
        retry = Retry(self._job_store, self._resources.mounts, tenant, request)
        return retry.submit(self._outputs, cancelled)

    def SubmitJob(
        self, request: job_pb2.SubmitJobRequest, rpc: RpcContext
    ) -> job_pb2.SubmitJobResponse:
        check_text("request_id", request.request_id)
        check_text("a job's name", request.name, may_be_empty=True)
        with Operands(self._resources, rpc) as operands:
            job = self._job_store.by_request(operands.tenant, request.request_id)
            if job is None and request.first_index:
                raise lost_submission()
            if job and request.output not in ("", job.output):
                raise other_output(job.id, job.output)
            if job is None:
                self._resources.scheduler.check_device(request.device)
            needed: list[Spec] = []
            # The server knows where a listing stands, so such a request is never out of turn.
            lists = request.HasField("files")
            if job is None or (
                job.state == "submitting" and (lists or job.items == request.first_index)
            ):
                if lists:
                    part, needed = read_page(request, job, self._job_store, operands)
                else:
                    part = read_part(request, job, self._job_store, operands)
                options = JobOptions(
                    name=request.name,
                    priority=request.priority,
                    device=request.device,
                    output=request.output,
                )
                job = self._outputs.submit(operands.tenant, request.request_id, options, part)
        return job_pb2.SubmitJobResponse(
            job=self._describe(job), bookmark=job.bookmark, needed=map(encode_spec, needed)
        )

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
        jobs, token = list_page(self._job_store, request, rpc.tenant)
        return job_pb2.ListJobsResponse(jobs=map(self._describe, jobs), next_page_token=token)

    def ListJobResults(
        self, request: job_pb2.ListJobResultsRequest, rpc: RpcContext
    ) -> job_pb2.ListJobResultsResponse:
        check_form(request.result_form)
        tenant, start = rpc.tenant, min(request.start, _LAST_INDEX)

        def check() -> tuple[bool, tuple[Job, list[FinishedUnit]]]:
            job = self._job_store.get(tenant, request.id)
            units = next_units(self._job_store, job, start, request.only_failures)
            return bool(units) or self._is_settled(job), (job, units)

        while True:
            job, units = self._poll(check, request.seconds, rpc)
            page = ResultPage(self._job_store, job, Operands(self._resources, rpc))
            if request.only_failures:
                page.add_failures(units, start)
            else:
                page.add_results(units, start, request.result_form)
            if page.response.batches or not units:
                break
            # Those units had no failure from `start` on, and an empty reply would mean the end.
            start = units[-1].first + units[-1].items
        # If it was deleted meanwhile, its results are missing and not damaged.
        self._job_store.get(tenant, request.id)
        page.response.job.CopyFrom(self._describe(job))
        return page.response

    def CancelJob(
        self, request: job_pb2.CancelJobRequest, rpc: RpcContext
    ) -> job_pb2.CancelJobResponse:
        job = self.cancel(rpc.tenant, request.id)
        self._poll(lambda: (not self._outputs.is_writing(job), None), _CANCEL_SECONDS, rpc)
        return job_pb2.CancelJobResponse(job=self._describe(job))

    def RetryJob(
        self, request: job_pb2.RetryJobRequest, rpc: RpcContext
    ) -> job_pb2.RetryJobResponse:
        job, needed = self.retry(rpc.tenant, request, rpc.cancelled)
        return job_pb2.RetryJobResponse(job=self._describe(job), needed=map(encode_spec, needed))

    def DeleteJob(
        self, request: job_pb2.DeleteJobRequest, rpc: RpcContext
    ) -> job_pb2.DeleteJobResponse:
        existed = self._job_store.delete(rpc.tenant, request.id)
        self._queue.retry_now()
        return job_pb2.DeleteJobResponse(existed=existed)
