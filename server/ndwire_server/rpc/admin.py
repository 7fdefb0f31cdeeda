"""`AdminService`. The contract of each method is in `protos/ndwire/v1/admin_service.proto`."""

import logging

from ndwire.errors import error
from ndwire.v1 import admin_jobs_pb2, admin_pb2, backup_pb2, usage_pb2
from ndwire.wire.jobs import UNFINISHED
from ndwire_server.base.quotas import Quotas
from ndwire_server.jobs.batch import check_text
from ndwire_server.jobs.queue import Queue
from ndwire_server.jobs.store import JobStore
from ndwire_server.rpc.backup import send_backup
from ndwire_server.rpc.context import RpcContext
from ndwire_server.rpc.describe import describe_job
from ndwire_server.rpc.disks import Disks
from ndwire_server.rpc.jobs import list_page
from ndwire_server.rpc.operands import Resources
from ndwire_server.rpc.store import page_size
from ndwire_server.rpc.usage import describe_disk, list_daily_usage
from ndwire_server.storage.daily_usage import DailyUsage
from ndwire_server.storage.tables import JobFilter

log = logging.getLogger(__name__)

_MAX_JOBS = 1000


def _require_admin(rpc: RpcContext) -> None:
    if not rpc.caller.is_admin:
        raise error("NOT_ADMIN", f"{rpc.method} needs an admin token")


class AdminService:
    """Shows admins each tenant's usage, and lets them end or delete what any tenant holds."""

    def __init__(
        self,
        resources: Resources,
        job_store: JobStore,
        queue: Queue,
        daily_usage: DailyUsage,
        quotas: Quotas,
        disks: Disks,
    ) -> None:
        self._resources = resources
        self._job_store = job_store
        self._queue = queue
        self._daily_usage = daily_usage
        self._quotas = quotas
        self._disks = disks

    def GetUsage(
        self, request: admin_pb2.GetUsageRequest, rpc: RpcContext
    ) -> admin_pb2.GetUsageResponse:
        _require_admin(rpc)
        usages: dict[str, admin_pb2.Usage] = {}

        def of(tenant: str) -> admin_pb2.Usage:
            return usages.setdefault(tenant, admin_pb2.Usage(name=tenant))

        for tenant, size in self._resources.scheduler.memory.by_tenant().items():
            of(tenant).memory_bytes = size
        for tenant, size in self._resources.blobs.used_by_tenant().items():
            of(tenant).disk_bytes = size
        sizes = {session: session.footprint() for session in self._resources.sessions.all()}
        for session in sorted(sizes, key=sizes.__getitem__, reverse=True):
            of(session.tenant).sessions.add(
                id=session.id,
                memory_bytes=sizes[session],
                tensors=session.tensor_count,
                opened_time=session.opened,
            )
        for job in self._job_store.newest(JobFilter(None, UNFINISHED), _MAX_JOBS):
            of(job.tenant).jobs.append(describe_job(job, self._queue))
        return admin_pb2.GetUsageResponse(
            names=sorted(usages.values(), key=lambda each: (-each.memory_bytes, each.name))
        )

    def Backup(self, request: backup_pb2.BackupRequest, rpc: RpcContext) -> None:
        _require_admin(rpc)
        send_backup(self._job_store.database, self._resources.blobs, rpc)

    def ListDailyUsage(
        self, request: usage_pb2.ListDailyUsageRequest, rpc: RpcContext
    ) -> usage_pb2.ListDailyUsageResponse:
        _require_admin(rpc)
        return list_daily_usage(request, self._daily_usage, self._quotas, self._resources.blobs)

    def ListDiskItems(
        self, request: usage_pb2.ListDiskItemsRequest, rpc: RpcContext
    ) -> usage_pb2.ListDiskItemsResponse:
        _require_admin(rpc)
        count = page_size(request.page_size)
        page = self._disks.page(rpc.tenant, request.tenant, request.page_token, count)
        return describe_disk(page)

    def DeleteDiskItem(
        self, request: usage_pb2.DeleteDiskItemRequest, rpc: RpcContext
    ) -> usage_pb2.DeleteDiskItemResponse:
        _require_admin(rpc)
        item = request.tenant, request.kind, request.name, request.version
        if request.validate_only:
            self._disks.check(*item)
        else:
            self._disks.delete(rpc.tenant, *item)
        return usage_pb2.DeleteDiskItemResponse()

    def EndSession(
        self, request: admin_pb2.EndSessionRequest, rpc: RpcContext
    ) -> admin_pb2.EndSessionResponse:
        _require_admin(rpc)
        tenant = self._resources.sessions.end(request.session_id)
        log.info("an admin ended a session", extra={"fields": {"name": rpc.tenant, "of": tenant}})
        return admin_pb2.EndSessionResponse()

    def ListAllJobs(
        self, request: admin_jobs_pb2.ListAllJobsRequest, rpc: RpcContext
    ) -> admin_jobs_pb2.ListAllJobsResponse:
        _require_admin(rpc)
        check_text("search", request.search, may_be_empty=True)
        jobs, token = list_page(self._job_store, request, request.tenant or None, request.search)
        return admin_jobs_pb2.ListAllJobsResponse(
            jobs=[describe_job(job, self._queue) for job in jobs], next_page_token=token
        )

    def EndJob(self, request: admin_pb2.EndJobRequest, rpc: RpcContext) -> admin_pb2.EndJobResponse:
        _require_admin(rpc)
        job = self._job_store.get(None, request.id)
        (self._job_store.delete if request.delete else self._job_store.cancel)(job.tenant, job.id)
        self._queue.retry_now()
        fields = {"name": rpc.tenant, "of": job.tenant, "job": job.id}
        log.info("an admin ended a job", extra={"fields": fields})
        return admin_pb2.EndJobResponse()
