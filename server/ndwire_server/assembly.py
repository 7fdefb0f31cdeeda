"""Makes the scheduler that the settings ask for: over this machine's devices, or a cluster."""

from contextlib import ExitStack

from ndwire_server.backends.cpu.backend import CpuBackend
from ndwire_server.backends.cuda.discovery import parse_devices, start_gpus
from ndwire_server.backends.interface import Backend
from ndwire_server.base.machine import usable_cores
from ndwire_server.base.memory import HostMemory
from ndwire_server.base.quotas import Quotas
from ndwire_server.base.settings import Settings
from ndwire_server.compiler.loops.tiering import COMPILER
from ndwire_server.scheduler.limits import WorkLimits
from ndwire_server.scheduler.scheduler import Scheduler
from ndwire_server.storage.blobs import Blobs

# A job's units get a thread each, however short the queue for calls is.
_LEAST_THREADS = 256


def assemble(
    settings: Settings, memory: HostMemory, blobs: Blobs, quotas: Quotas, cleanup: ExitStack
) -> Scheduler:
    limits = WorkLimits(
        nodes=settings.max_nodes,
        core_seconds=settings.max_work_seconds,
        iterations=settings.max_power_iters,
    )

    def weight_of(tenant: str) -> float:
        return quotas.of(tenant).weight

    backends: list[Backend] = [CpuBackend(usable_cores(), memory)]
    if settings.cluster:
        # These import Dask, which is optional.
        from ndwire_server.backends.dask.backend import DaskBackend
        from ndwire_server.backends.dask.joining import join

        members = join(settings, cleanup)
        backends.append(DaskBackend(members, blobs, memory, limits, weight_of, settings))
    else:
        backends += start_gpus(
            parse_devices(settings.devices),
            settings.gpu_memory_limit,
            memory.pool,
            tf32=settings.tf32,
        )
    for backend in backends:
        cleanup.callback(backend.close)
    COMPILER.configure(settings.jit, has_gpu=not settings.cluster and len(backends) > 1)
    return Scheduler(backends, memory, limits, weight_of, max(settings.queue_depth, _LEAST_THREADS))
