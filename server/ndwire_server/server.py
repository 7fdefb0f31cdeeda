"""Puts the server together, keeps house while it runs, and takes it down."""

import logging
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event

from ndwire.errors import Error, Unavailable
from ndwire.v1 import server_pb2
from ndwire.wire.services import MAX_REQUEST_BYTES
from ndwire.wire.tensors import MAX_REPLY_BYTES
from ndwire_server.access import Access
from ndwire_server.assembly import assemble
from ndwire_server.backends.cuda.discovery import parse_devices
from ndwire_server.base.ledger import LEDGER
from ndwire_server.base.machine import allow_many_files, release_freed_memory, usable_memory
from ndwire_server.base.memory import HostMemory
from ndwire_server.base.meter import METER
from ndwire_server.base.settings import Settings
from ndwire_server.base.slow import SLOW
from ndwire_server.base.tracing import traced_requests
from ndwire_server.compiler.executable import drop_oversized
from ndwire_server.functions.registry import Functions
from ndwire_server.health import Health
from ndwire_server.http.port import HttpPort
from ndwire_server.http.state import ServerState
from ndwire_server.jobs.failure_summary import FailureSummaries
from ndwire_server.jobs.outputs.registry import Outputs
from ndwire_server.jobs.queue import Queue
from ndwire_server.jobs.runner import Runner
from ndwire_server.jobs.store import JobStore
from ndwire_server.rpc.admin import AdminService
from ndwire_server.rpc.disks import Disks
from ndwire_server.rpc.files import FileService
from ndwire_server.rpc.functions import FunctionService
from ndwire_server.rpc.inference.service import GRPCInferenceService
from ndwire_server.rpc.jobs import JobService
from ndwire_server.rpc.listener import Listener
from ndwire_server.rpc.operands import Resources
from ndwire_server.rpc.service import TensorService
from ndwire_server.rpc.store import StoreService
from ndwire_server.sessions.profiles import Profiles
from ndwire_server.sessions.registry import MAX_LEASE_SECONDS, Sessions
from ndwire_server.storage.blobs import Blobs
from ndwire_server.storage.daily_usage import DailyUsage
from ndwire_server.storage.mounts.mounts import Mounts
from ndwire_server.storage.names import Names
from ndwire_server.storage.sqlite.database import SqliteDatabase

log = logging.getLogger(__name__)

_SHARE_OF_MEMORY = 0.75
_TICK_SECONDS = 0.1
# Memory that has gone unused for this long goes back to the system.
_TRIM_SECONDS = 5.0
# A drain ends after this long with no work. The RPCs of one large call have shorter gaps.
_QUIET_SECONDS = 0.3


class Server:
    """The whole server. It takes RPCs from when it is made, and runs jobs in `serve`."""

    def __init__(self, settings: Settings) -> None:
        self._needs_its_gpus = bool(parse_devices(settings.devices))
        self._access = Access(settings)
        self._access.check_address(settings.listen, "--listen")
        if settings.lane_listen and settings.lane_address:
            self._access.check_address(settings.lane_address, "--lane-listen")
        elif settings.lane_listen:
            log.warning("--lane-listen has no effect without --lanes all, Linux and a host")
        allow_many_files()
        self._settings = settings
        self._stops = 0
        self._must_reload = False
        self._stopping = Event()
        self._http: HttpPort | None = None
        with ExitStack() as cleanup:
            cleanup.enter_context(traced_requests())
            self._start(self._http_address(), cleanup)
            self._cleanup = cleanup.pop_all()

    def _http_address(self) -> str | None:
        settings = self._settings
        try:
            if settings.http:
                self._access.check_address(settings.http, "--http")
        except Unavailable as cause:
            if not settings.http_is_optional:
                raise
            log.warning("there are no metrics and no dashboard: %s", cause)
            return None
        return settings.http

    def _start(self, http: str | None, cleanup: ExitStack) -> None:
        settings, METER.is_on = self._settings, bool(http)
        SLOW.log_from(settings.slow_seconds)
        limit = settings.memory_limit or int(usable_memory() * _SHARE_OF_MEMORY)
        quotas = self._access.quotas
        memory = HostMemory(limit, lambda tenant: quotas.of(tenant).memory)
        # Windows cannot delete a file that a kernel still has mapped.
        path = settings.data_dir or cleanup.enter_context(
            TemporaryDirectory(prefix="ndwire-", ignore_cleanup_errors=True)
        )
        mounts = cleanup.enter_context(closing(Mounts(settings.mounts)))
        mounts.check(settings.data_dir)
        database = cleanup.enter_context(closing(SqliteDatabase(Path(path), settings.recover)))
        self._usage = usage = cleanup.enter_context(closing(DailyUsage(database, LEDGER)))
        blobs = Blobs(database, memory, settings.disk_limit, quotas)
        self._scheduler = scheduler = assemble(settings, memory, blobs, quotas, cleanup)
        self.local_backends = scheduler.local
        self._sessions = Sessions(settings.max_sessions, settings.lease_seconds, quotas)
        self._job_store = job_store = JobStore(database, blobs)
        self._queue = queue = Queue(job_store)
        outputs = cleanup.enter_context(closing(Outputs(job_store, queue, mounts)))
        self._outputs = outputs
        self._runner = Runner(job_store, queue, scheduler, mounts)
        resources = Resources(
            scheduler=scheduler,
            sessions=self._sessions,
            blobs=blobs,
            names=Names(database, blobs),
            functions=Functions(database, blobs),
            mounts=mounts,
            profiles=Profiles(),
            memory_wait_seconds=settings.memory_wait_seconds,
        )
        certificates = self._access.certificates
        health = Health(scheduler, self._sessions, database, blobs, queue, certificates)
        inference = GRPCInferenceService(resources, self._stopping)
        jobs = JobService(resources, job_store, queue, outputs)
        store, functions = StoreService(resources, queue), FunctionService(resources, queue)
        disks = Disks(resources, store, functions, job_store, queue)
        self._listener = Listener(
            settings,
            self._access,
            self._stopping,
            TensorService(resources, self._limits(), health),
            store,
            FileService(mounts),
            functions,
            jobs,
            AdminService(resources, job_store, queue, usage, quotas, disks),
            inference,
        )
        self.address = self._listener.address
        if http:
            state = ServerState(
                address=self.address,
                scheduler=scheduler,
                sessions=self._sessions,
                functions=resources.functions,
                job_store=job_store,
                queue=queue,
                jobs=jobs,
                failures=FailureSummaries(job_store),
                daily_usage=usage,
                quotas=quotas,
                disks=disks,
                in_flight=self._listener.dispatcher.in_flight,
                certificates=certificates,
                health=health,
                stopping=self._stopping,
                started=time.time(),
            )
            self._http = HttpPort(
                http, settings, state, self._access, self._listener.dispatcher, inference
            )
            cleanup.callback(self._http.close)
            log.info("the dashboard, /metrics and /healthz are at %s", self._http.url)

    def _limits(self) -> server_pb2.Limits:
        settings = self._settings
        return server_pb2.Limits(
            max_request_bytes=MAX_REQUEST_BYTES,
            max_reply_bytes=MAX_REPLY_BYTES,
            max_sessions=settings.max_sessions,
            max_requests=settings.queue_depth,
            max_streams=settings.max_sessions,
            default_lease_seconds=settings.lease_seconds,
            max_lease_seconds=MAX_LEASE_SECONDS,
            max_nodes=settings.max_nodes,
            max_work_seconds=settings.max_work_seconds,
            max_power_iters=settings.max_power_iters,
            disk_bytes=settings.disk_limit or 0,
        )

    def stop(self) -> None:
        """Makes `serve` drain and return, or if repeated just return. Signal handlers call it."""
        self._stops += 1

    def reload(self) -> None:
        """Has the tokens, the certificate and the quotas read again. A signal handler calls it."""
        self._must_reload = True

    def serve(self) -> None:
        """Runs jobs and keeps house until `stop`. Raises if a device asked for by name fails."""
        trimmed_at = time.monotonic()
        try:
            self._outputs.resume()
            while not self._stops:
                self._runner.resize()
                self._tick()
                self._require_devices()
                self._job_store.database.maintain()
                # A disk that fails is reported to those who use it.
                with suppress(Error):
                    ages = self._settings.submission_seconds, self._settings.retention_seconds
                    self._job_store.expire(*ages)
                if time.monotonic() - trimmed_at > _TRIM_SECONDS:
                    trimmed_at = time.monotonic()
                    drop_oversized()
                    self._scheduler.memory.pool.trim_unused()
                    release_freed_memory()
        finally:
            with self._cleanup:
                self._drain()

    def _tick(self) -> None:
        time.sleep(_TICK_SECONDS)
        self._sessions.expire()
        self._listener.drop_stalled(self._settings.stall_seconds)
        self._refresh_access()
        self._usage.tick()
        if self._http:
            self._http.history.tick()

    def _refresh_access(self) -> None:
        if is_asked := self._must_reload:
            self._must_reload = False
            log.info("reloading the tokens, the certificate and the quotas, if there are any")
        if self._access.refresh(is_asked) and (tokens := self._access.tokens):
            self._listener.dispatcher.drop_revoked(tokens)

    def _require_devices(self) -> None:
        for backend in self.local_backends:
            if backend.fault and self._needs_its_gpus:
                why = f"only a restart brings it back: {backend.fault}"
                raise Unavailable(f"{backend.device} has failed, and {why}")

    def _drain(self) -> None:
        log.info("stopping: calls under way may finish, and jobs go on at the next start")
        self._stopping.set()
        with suppress(Error):
            self._queue.close()
        busy_at = began = time.monotonic()
        while self._stops < 2 and (now := time.monotonic()) < began + self._settings.drain_seconds:
            has_runs = any(each.runs for each in self._sessions.all())
            if has_runs or self._listener.dispatcher.in_flight():
                busy_at = now
            elif now - busy_at > _QUIET_SECONDS:
                break
            self._tick()
        stopped = self._listener.stop()
        self._sessions.end_streams()
        stopped.wait()
        for session in self._sessions.all():
            session.close()
