"""`ndwire serve`."""

import logging
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Annotated

import platformdirs
import typer

from ndwire._local import READY
from ndwire.cli.options import (
    ClusterCa,
    ClusterCert,
    ClusterKey,
    Devices,
    GpuMemoryLimit,
    option,
    parse_size,
    parse_time,
    require_dask,
)
from ndwire.errors import Error
from ndwire.wire.address import DEFAULT_ADDRESS

log = logging.getLogger("ndwire")


def serve(
    listen: Annotated[
        str, option("LISTEN", "HOST:PORT", "Where to listen. Port 0 picks a free one.")
    ] = DEFAULT_ADDRESS,
    devices: Devices = "auto",
    memory_limit: Annotated[
        str | None, option("MEMORY_LIMIT", "SIZE", "Host memory for tensors. By default, 75%.")
    ] = None,
    gpu_memory_limit: GpuMemoryLimit = None,
    insecure: Annotated[
        bool,
        typer.Option(
            "--insecure", envvar="NDWIRE_INSECURE", help="Allow an address that is not loopback."
        ),
    ] = False,
    lease: Annotated[
        int,
        typer.Option(
            envvar="NDWIRE_LEASE",
            metavar="SECONDS",
            min=1,
            max=3600,
            help="How long a vanished client's tensors are kept.",
        ),
    ] = 60,
    data_dir: Annotated[
        str | None,
        option("DATA_DIR", "DIR", "Where jobs and named tensors are kept. By default, the user's."),
    ] = None,
    disk_limit: Annotated[
        str | None,
        option("DISK_LIMIT", "SIZE", "The most that they may take. By default, no limit."),
    ] = None,
    job_retention: Annotated[
        str, option("JOB_RETENTION", "TIME", "How long a finished job is kept.")
    ] = "30d",
    submission_timeout: Annotated[
        str, option("SUBMISSION_TIMEOUT", "TIME", "How long an abandoned submission is kept.")
    ] = "24h",
    cluster: Annotated[
        str | None,
        option("CLUSTER", "ADDRESS", "A Dask scheduler, as tcp://HOST:8786 or tls://, or local."),
    ] = None,
    cluster_ca: ClusterCa = None,
    cluster_cert: ClusterCert = None,
    cluster_key: ClusterKey = None,
    local_workers: Annotated[
        int, option("LOCAL_WORKERS", "N", "CPU workers for --cluster local.", min=0)
    ] = 2,
    local_cores: Annotated[
        int | None, option("LOCAL_CORES", "N", "Cores that they share. By default, all.", min=1)
    ] = None,
    local_work: Annotated[
        str, option("LOCAL_WORK", "TIME", "Work this short skips the cluster. With 0, none does.")
    ] = "10ms",
    worker_timeout: Annotated[
        str, option("WORKER_TIMEOUT", "TIME", "How long work with no deadline waits for a worker.")
    ] = "60s",
    # For `ndwire.local()`: keep nothing, stay quiet, report a failed start on stdout, and end
    # with the parent.
    child: Annotated[bool, typer.Option("--child", hidden=True)] = False,
) -> None:
    """Run a server."""
    from ndwire_server.server import Server
    from ndwire_server.settings import Settings

    logging.basicConfig(
        level=logging.WARNING if child else logging.INFO,
        format="%(asctime)s %(levelname)s %(message)s",
    )
    try:
        if cluster:
            require_dask()
        folder = Path(data_dir or platformdirs.user_data_dir("ndwire", False)).expanduser()
        settings = Settings(
            listen=listen,
            devices=devices,
            memory_limit=parse_size(memory_limit, "--memory-limit"),
            gpu_memory_limit=parse_size(gpu_memory_limit, "--gpu-memory-limit"),
            insecure=insecure,
            lease_seconds=lease,
            data_dir=None if child else folder,
            disk_limit=parse_size(disk_limit, "--disk-limit"),
            retention_seconds=parse_time(job_retention, "--job-retention"),
            submission_seconds=parse_time(submission_timeout, "--submission-timeout"),
            cluster=cluster,
            cluster_ca=cluster_ca,
            cluster_cert=cluster_cert,
            cluster_key=cluster_key,
            local_workers=local_workers,
            local_cores=local_cores,
            local_work_seconds=parse_time(local_work, "--local-work", may_be_zero=True),
            worker_timeout_seconds=parse_time(worker_timeout, "--worker-timeout"),
        )
        server = Server(settings)
    except Error as failure:
        if not child:
            raise
        print(failure)
        raise typer.Exit(1) from None
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: server.stop())

    def follow_parent() -> None:
        sys.stdin.read()
        server.stop()

    if child:
        threading.Thread(target=follow_parent, daemon=True).start()
    for worker in server.workers:
        log.info("worker %s: %s", worker.device, worker.description)
    print(READY + server.address, flush=True)
    status = 0
    try:
        server.serve()
    except Error as failure:
        print(f"ndwire: {failure}", file=sys.stderr, flush=True)
        status = 1
    # A normal exit would wait for any kernel that is still running, and nobody wants its result.
    os._exit(status)
