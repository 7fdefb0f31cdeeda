"""`ndwire serve`."""

import gc
import logging
import os
import sys
import threading
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
import typer

from ndwire._local import READY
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
    file_option,
    option,
    parse_size,
    parse_time,
    require_dask,
    switch,
)
from ndwire.errors import Error, InvalidArgument, quote
from ndwire.wire.address import DEFAULT_ADDRESS

log = logging.getLogger("ndwire")


_HTTP = "127.0.0.1:9464"

_COLLECTED_OBJECTS = 50_000


def _lease(text: str) -> float:
    if not 1 <= (seconds := parse_time(text, "--lease")) <= 3600:
        raise InvalidArgument(f"--lease must be from 1s to 1h, not {quote(text)}")
    return seconds


def _count(variable: str, text: str, most: int = 2**63 - 1, least: int = 1) -> Any:
    return option(variable, "N", text, min=least, max=most)


def serve(
    listen: Annotated[
        str,
        option("LISTEN", "HOST:PORT", "Where to listen, or unix:PATH. Port 0 picks a free one."),
    ] = DEFAULT_ADDRESS,
    http: Annotated[
        str | None,
        option("HTTP", "HOST:PORT", f"Dashboard, metrics and /v2, or off. By default, {_HTTP}."),
    ] = None,
    devices: Devices = "auto",
    memory_limit: Annotated[
        str | None, option("MEMORY_LIMIT", "SIZE", "Host memory for tensors. By default, 75%.")
    ] = None,
    gpu_memory_limit: GpuMemoryLimit = None,
    tf32: Tf32 = False,
    memory_limit_per_name: Annotated[
        str | None,
        option("MEMORY_LIMIT_PER_NAME", "SIZE", "One tenant's share, GPUs too. By default, all."),
    ] = None,
    tokens: Annotated[
        Path | None, file_option("TOKENS", "Lines of name:token or name:token:admin.")
    ] = None,
    quotas: Annotated[
        Path | None, file_option("QUOTAS", "Each tenant's weight and limits, in TOML.")
    ] = None,
    tls_cert: Annotated[Path | None, file_option("TLS_CERT", "Serve TLS, with this.")] = None,
    tls_key: Annotated[Path | None, file_option("TLS_KEY", "Its private key.")] = None,
    tls_client_ca: Annotated[
        Path | None, file_option("TLS_CLIENT_CA", "Take only clients that this has certified.")
    ] = None,
    http_tls: Annotated[bool, switch("--http-tls", "Use the certificate for --http too.")] = False,
    insecure: Annotated[
        bool, switch("--insecure", "Leave loopback with neither tokens nor mutual TLS.")
    ] = False,
    jit: Annotated[
        Literal["auto", "eager", "off"],
        option(
            "JIT",
            "auto|eager|off",
            "Compile loops once that repays, before each first run, or never.",
        ),
    ] = "auto",
    lanes: Annotated[
        Literal["all", "local", "off"],
        option("LANES", "all|local|off", "Which clients get a socket of their own, beside gRPC."),
    ] = "all",
    lane_listen: Annotated[
        str | None,
        option("LANE_LISTEN", "HOST:PORT", "A fixed port for those sockets. :PORT is beside gRPC."),
    ] = None,
    max_nodes: Annotated[
        int, _count("MAX_NODES", "The most nodes in a graph.", least=1024)
    ] = 500_000,
    max_work: Annotated[
        str, option("MAX_WORK", "TIME", "The most that a graph may need of one core.")
    ] = "7d",
    max_power_iters: Annotated[int, _count("MAX_POWER_ITERS", "The most power_iters.")] = 1_000_000,
    max_sessions: Annotated[int, _count("MAX_SESSIONS", "The most open sessions.", 65536)] = 4096,
    queue_depth: Annotated[
        int, _count("QUEUE_DEPTH", "The most calls that are queued or running.", 65536)
    ] = 256,
    memory_wait: Annotated[
        str, option("MEMORY_WAIT", "TIME", "How long work waits for others to free tensors.")
    ] = "10s",
    stall_timeout: Annotated[
        str, option("STALL_TIMEOUT", "TIME", "How long a client may take over one message.")
    ] = "60s",
    drain_timeout: Annotated[
        str, option("DRAIN_TIMEOUT", "TIME", "How long calls may go on after SIGTERM.")
    ] = "25s",
    log_format: LogFormat = "text",
    log_level: LogLevel = "info",
    log_slow: Annotated[
        str, option("LOG_SLOW", "TIME", "Log each request that takes this long, and why.")
    ] = "1s",
    lease: Annotated[
        str, option("LEASE", "TIME", "How long a vanished client's tensors are kept: 1s to 1h.")
    ] = "60s",
    data_dir: Annotated[
        str | None,
        option(
            "DATA_DIR", "DIR", "Where jobs, tensors and functions are kept. By default, the user's."
        ),
    ] = None,
    recover: Annotated[
        bool, switch("--recover", "If the data directory is damaged, go on with what is left.")
    ] = False,
    disk_limit: Annotated[
        str | None,
        option("DISK_LIMIT", "SIZE", "The most that they may take. By default, no limit."),
    ] = None,
    mount: Mount = None,
    mount_rw: MountRw = None,
    mount_tenants: Annotated[
        list[str] | None,
        option("MOUNT_TENANTS", "NAME=TENANT,...", "Who may use that mount. By default, all."),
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
    # For `ndwire.local()`: keep nothing, report a failed start on stdout, and end with
    # the parent.
    child: Annotated[bool, typer.Option("--child", hidden=True)] = False,
) -> None:
    """Run a server."""
    from ndwire_server.base import logs
    from ndwire_server.base.machine import notify_ready, on_reload_signal, on_stop_signal
    from ndwire_server.base.mounting import parse_mounts
    from ndwire_server.base.settings import Settings
    from ndwire_server.server import Server

    logs.configure(log_level, log_format == "json")
    try:
        if cluster:
            require_dask()
        folder = Path(data_dir or platformdirs.user_data_dir("ndwire", False)).expanduser()
        settings = Settings(
            listen=listen,
            http=None if http == "off" else http or _HTTP,
            http_is_optional=not http,
            devices=devices,
            tokens=tokens,
            quotas=quotas,
            tls_cert=tls_cert,
            tls_key=tls_key,
            tls_client_ca=tls_client_ca,
            http_tls=http_tls,
            memory_limit_per_name=parse_size(memory_limit_per_name, "--memory-limit-per-name"),
            max_nodes=max_nodes,
            max_work_seconds=parse_time(max_work, "--max-work"),
            max_power_iters=max_power_iters,
            max_sessions=max_sessions,
            queue_depth=queue_depth,
            memory_wait_seconds=parse_time(memory_wait, "--memory-wait", may_be_zero=True),
            slow_seconds=parse_time(log_slow, "--log-slow", may_be_zero=True),
            stall_seconds=parse_time(stall_timeout, "--stall-timeout"),
            drain_seconds=parse_time(drain_timeout, "--drain-timeout", may_be_zero=True),
            memory_limit=parse_size(memory_limit, "--memory-limit"),
            gpu_memory_limit=parse_size(gpu_memory_limit, "--gpu-memory-limit"),
            tf32=tf32,
            insecure=insecure,
            jit=jit,
            lanes=lanes,
            lane_listen=lane_listen,
            lease_seconds=_lease(lease),
            data_dir=None if child else folder,
            recover=recover,
            mounts=parse_mounts(mount, mount_rw, mount_tenants),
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
    on_stop_signal(server.stop)
    on_reload_signal(server.reload)

    def follow_parent() -> None:
        sys.stdin.read()
        server.stop()

    if child:
        threading.Thread(target=follow_parent, daemon=True).start()
    for backend in server.local_backends:
        log.info("worker %s: %s", backend.device, backend.description)
    # Plans are many small objects without cycles, and the collector would keep going through them.
    gc.freeze()
    gc.set_threshold(_COLLECTED_OBJECTS)
    print(READY + server.address, flush=True)
    if not child:
        notify_ready()
    status = 0
    try:
        server.serve()
    except Error as failure:
        log.error("%s", failure)
        status = 1
    # A normal exit would wait for any kernel that is still running, and nobody wants its result.
    os._exit(status)
