"""Makes the executor that the settings ask for: on this machine's devices, or on a cluster."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from ndwire_server.backends.cpu.backend import CpuWorker
from ndwire_server.backends.cuda.discovery import parse_devices, start_gpus
from ndwire_server.backends.interface import Worker
from ndwire_server.base.context import RunContext
from ndwire_server.base.machine import usable_cores
from ndwire_server.base.memory import HostMemory
from ndwire_server.base.settings import Settings
from ndwire_server.jobs import group
from ndwire_server.scheduler.executor import Executor
from ndwire_server.scheduler.limits import WorkLimits
from ndwire_server.storage.blobs import Blobs


class Engine(NamedTuple):
    executor: Executor
    run_unit: Callable[[Sequence[group.Portion], RunContext], list[list[group.Outcome]]]
    unit_seconds: float
    required: Sequence[Worker] = ()
    """The GPUs that were asked for by name."""


def assemble(settings: Settings, memory: HostMemory, blobs: Blobs, cleanup: ExitStack) -> Engine:
    limits = WorkLimits(settings.max_nodes, settings.max_work_seconds, settings.max_power_iters)
    cpu, named = CpuWorker(usable_cores(), memory), parse_devices(settings.devices)
    if not settings.cluster:
        gpus = start_gpus(named, settings.gpu_memory_limit, memory.pool)
        for gpu in gpus:
            cleanup.callback(gpu.close)
        executor = Executor(cpu, gpus, memory, limits)
        run_unit = partial(group.run_all, executor)
        return Engine(executor, run_unit, group.UNIT_SECONDS, gpus if named else ())
    # These import Dask, which is optional.
    from ndwire_server.backends.dask.dispatch import Cluster
    from ndwire_server.backends.dask.executor import ClusterExecutor
    from ndwire_server.backends.dask.joining import join
    from ndwire_server.jobs import shipping

    cluster = Cluster(join(settings, cleanup), blobs, memory, settings.worker_timeout_seconds)
    executor = ClusterExecutor(cpu, memory, limits, cluster, settings.local_work_seconds)
    return Engine(executor, partial(shipping.ship, cluster, limits), shipping.UNIT_SECONDS)
