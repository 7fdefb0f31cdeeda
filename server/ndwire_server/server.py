"""Puts the server together, keeps house while it runs, and takes it down."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from grpc import ServicerContext

from ndwire.errors import Error, Unavailable
from ndwire.v1 import server_pb2
from ndwire.wire.tensors import MAX_REPLY_BYTES
from ndwire_server.jobs.group import UNIT_SECONDS, run_all
from ndwire_server.jobs.ledger import Ledger
from ndwire_server.jobs.queue import Queue
from ndwire_server.jobs.runner import Runner
from ndwire_server.rpc.jobs import JobService
from ndwire_server.rpc.listener import Listener, check_address
from ndwire_server.rpc.operands import Backend
from ndwire_server.rpc.service import TensorService
from ndwire_server.rpc.store import StoreService
from ndwire_server.runtime.executor import Executor
from ndwire_server.sessions.registry import MAX_LEASE_SECONDS, Sessions
from ndwire_server.settings import Settings
from ndwire_server.store.blobs import Blobs
from ndwire_server.store.directory import Directory
from ndwire_server.store.names import Names
from ndwire_server.workers.cpu import CpuWorker
from ndwire_server.workers.discovery import parse_devices, start_gpus
from ndwire_server.workers.host_memory import HostMemory
from ndwire_server.workers.machine import usable_cores, usable_memory

_SHARE_OF_MEMORY = 0.75
_GRACE_SECONDS = 5.0
_TICK_SECONDS = 0.1
# Spare buffers go back to the system once the server has been idle this long.
_IDLE_SECONDS = 10.0


def _anonymous(context: ServicerContext) -> str:
    return "anonymous"


class Server:
    """Serves from the moment that it is made. `identify` names the owner of each RPC."""

    def __init__(
        self, settings: Settings, identify: Callable[[ServicerContext], str] = _anonymous
    ) -> None:
        named = parse_devices(settings.devices)
        check_address(settings.listen, settings.insecure)
        self._stopping = False
        self._settings = settings
        self._memory = HostMemory(settings.memory_limit or int(usable_memory() * _SHARE_OF_MEMORY))
        self._storage = ExitStack()
        path = settings.data_dir or Path(
            self._storage.enter_context(TemporaryDirectory(prefix="ndwire-"))
        )
        directory = self._storage.enter_context(closing(Directory(path)))
        blobs = Blobs(directory, self._memory, settings.disk_limit)
        self._cluster = ExitStack()
        cpu = CpuWorker(usable_cores(), self._memory)
        gpus = (
            []
            if settings.cluster
            else start_gpus(named, settings.gpu_memory_limit, self._memory.pool)
        )
        self._required = gpus if named else []
        executor = Executor(cpu, gpus, self._memory)
        compute, unit_seconds = partial(run_all, executor), UNIT_SECONDS
        if settings.cluster:
            # These import Dask, which is optional.
            from ndwire_server.cluster.dispatch import Cluster
            from ndwire_server.cluster.executor import ClusterExecutor
            from ndwire_server.cluster.joining import join
            from ndwire_server.jobs import shipping

            members = join(settings, self._cluster)
            cluster = Cluster(members, blobs, self._memory, settings.worker_timeout_seconds)
            executor = ClusterExecutor(cpu, self._memory, cluster, settings.local_work_seconds)
            compute, unit_seconds = partial(shipping.ship, cluster), shipping.UNIT_SECONDS
        self._executor = executor
        self.workers = executor.workers
        self._sessions = Sessions(settings.max_sessions, settings.lease_seconds)
        limits = server_pb2.Limits(
            max_request_bytes=64 << 20,
            max_reply_bytes=MAX_REPLY_BYTES,
            max_sessions=settings.max_sessions,
            max_requests=settings.max_requests,
            max_streams=settings.max_streams,
            default_lease_seconds=settings.lease_seconds,
            max_lease_seconds=MAX_LEASE_SECONDS,
        )
        backend = Backend(executor, self._sessions, blobs, Names(directory, blobs), identify)
        self._ledger = Ledger(directory, blobs)
        self._queue = Queue(self._ledger)
        self._jobs = JobService(backend, self._ledger, self._queue)
        services = TensorService(backend, limits), StoreService(backend, self._queue), self._jobs
        self._listener = Listener(settings.listen, *services)
        self.address = self._listener.address
        self._runner = Runner(self._ledger, self._queue, compute, unit_seconds)

    def stop(self) -> None:
        """Makes `serve` return. It is safe in a signal handler."""
        self._stopping = True

    def serve(self) -> None:
        """Runs jobs and keeps house until `stop`. Raises if a device asked for by name fails."""
        settings = self._settings
        completed, idle_since = 0, time.monotonic()
        try:
            while not self._stopping:
                self._runner.resize(self._executor.lanes)
                time.sleep(_TICK_SECONDS)
                for worker in self._required:
                    if worker.fault:
                        raise Unavailable(
                            f"{worker.device} has failed, and only a restart brings it back: "
                            f"{worker.fault}"
                        )
                self._sessions.expire()
                self._ledger.directory.shrink()
                # A disk that fails is reported to those who use it.
                with suppress(Error):
                    self._ledger.expire(settings.submission_seconds, settings.retention_seconds)
                before, completed = completed, sum(worker.completed for worker in self.workers)
                if completed != before:
                    idle_since = time.monotonic()
                elif time.monotonic() - idle_since > _IDLE_SECONDS:
                    self._memory.pool.trim()
        finally:
            self._jobs.stopping.set()
            with suppress(Error):
                self._queue.close()
            self._listener.stop(_GRACE_SECONDS, self._sessions.end_streams)
            self._storage.close()
            self._cluster.close()
            for worker in self.workers:
                worker.close()
