"""`ndwire worker`."""

from typing import Annotated

import typer

from ndwire.cli.options import (
    ClusterCa,
    ClusterCert,
    ClusterKey,
    Devices,
    GpuMemoryLimit,
    LogFormat,
    LogLevel,
    Mount,
    MountRw,
    Tf32,
    option,
    parse_size,
    require_dask,
)


def worker(
    address: Annotated[
        str,
        typer.Argument(
            envvar="NDWIRE_CLUSTER", metavar="ADDRESS", help="The scheduler: tcp://HOST:8786."
        ),
    ],
    processes: Annotated[
        int, option("PROCESSES", "N", "Workers that share the cores. 0 leaves only GPUs.", min=0)
    ] = 1,
    cores: Annotated[
        int | None, option("CORES", "N", "Cores to use in all. By default, every one.", min=1)
    ] = None,
    devices: Devices = "auto",
    memory_limit: Annotated[
        str | None,
        option("MEMORY_LIMIT", "SIZE", "Memory for these workers in all. By default, all of it."),
    ] = None,
    gpu_memory_limit: GpuMemoryLimit = None,
    tf32: Tf32 = False,
    mount: Mount = None,
    mount_rw: MountRw = None,
    host: Annotated[
        str | None,
        option("HOST", "HOST", "Where to listen. By default, the address facing the scheduler."),
    ] = None,
    cluster_ca: ClusterCa = None,
    cluster_cert: ClusterCert = None,
    cluster_key: ClusterKey = None,
    log_format: LogFormat = "text",
    log_level: LogLevel = "info",
) -> None:
    """Lend this machine's CPUs and GPUs to a cluster."""
    require_dask()
    from ndwire_server.backends.dask.processes import Credentials, WorkerGroup, run_workers
    from ndwire_server.base import logs
    from ndwire_server.base.mounting import parse_mounts

    logs.configure(log_level, log_format == "json")
    group = WorkerGroup(
        processes=processes,
        cores=cores,
        devices=devices,
        memory_limit=parse_size(memory_limit, "--memory-limit"),
        gpu_memory_limit=parse_size(gpu_memory_limit, "--gpu-memory-limit"),
        tf32=tf32,
        mounts=parse_mounts(mount, mount_rw),
    )
    run_workers(
        address, group, Credentials(ca=cluster_ca, cert=cluster_cert, key=cluster_key), host
    )
