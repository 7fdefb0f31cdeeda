"""Starts Dask's processes: a machine's workers, and the scheduler of `--cluster local`."""

import asyncio
import json
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import dask
from distributed import Nanny, Scheduler, Security

from ndwire.errors import InvalidArgument, Unavailable, format_size, quote
from ndwire.wire.address import split_address
from ndwire_server.backends.cuda.discovery import find_gpus, parse_devices
from ndwire_server.backends.dask.internals import local_ip
from ndwire_server.base.machine import on_stop_signal, usable_cores, usable_memory
from ndwire_server.base.mounting import MountSetting
from ndwire_server.storage.mounts.mounts import Mounts

log = logging.getLogger(__name__)

# Dask always opens an HTTP port, and by default on every interface.
_HTTP = "127.0.0.1:0"
# A worker's interpreter and libraries take nearly half of this.
_LEAST_MEMORY = 256 << 20
_RETRY_SECONDS = 1.0
_STOP_SECONDS = 10.0
_CONFIG = {
    # Dask's profiler and monitors would wake each process over 150 times a second.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "2s",
    "distributed.worker.memory.monitor-interval": "500ms",
    # A low threshold has every large temporary fault its pages in again.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
    # Its default is 30 s, and a refused connection is tried again for all of that time.
    "distributed.comm.timeouts.connect": "5s",
}


class Credentials(NamedTuple):
    """For Dask's mutual TLS. What is not given comes from Dask's own configuration."""

    ca: Path | None = None
    cert: Path | None = None
    key: Path | None = None


class WorkerGroup(NamedTuple):
    """The workers of one machine."""

    processes: int = 1
    """For its CPUs."""
    cores: int | None = None
    devices: str = "auto"
    memory_limit: int | None = None
    gpu_memory_limit: int | None = None
    tf32: bool = False
    mounts: Sequence[MountSetting] = ()


def security(address: str, role: str, given: Credentials) -> Any:
    """Checks a scheduler's address, and returns Dask's `Security` for it, or None for TCP.

    `role` is "client" or "worker".
    """
    scheme, _, rest = address.partition("://")
    if scheme not in ("tcp", "tls") or not rest:
        raise InvalidArgument(
            f"a scheduler's address is tcp://HOST:PORT or tls://HOST:PORT, not {quote(address)}"
        )
    split_address(rest)
    if scheme == "tcp":
        if any(given):
            raise InvalidArgument(f"certificates were given, so the address must be tls://{rest}")
        return None
    fields = "tls_ca_file", f"tls_{role}_cert", f"tls_{role}_key"
    files = {field: str(path) for field, path in zip(fields, given, strict=True) if path}
    made = Security(require_encryption=True, **files)
    if not (made.tls_ca_file and getattr(made, fields[1])):
        raise InvalidArgument("tls:// needs --cluster-ca, --cluster-cert and --cluster-key")
    try:
        made.get_connection_args(role)
    except OSError as cause:
        raise InvalidArgument(f"the cluster's certificates cannot be used: {cause}") from None
    return made


def _nannies(group: WorkerGroup) -> list[dict[str, Any]]:
    """Divides the machine among a group's workers, and returns the options of each `Nanny`."""
    gpus = find_gpus(parse_devices(group.devices))
    cores = group.cores or usable_cores()
    memory = (group.memory_limit or usable_memory()) // max(group.processes + len(gpus), 1)
    shares = [max(len(range(i, cores, group.processes)), 1) for i in range(group.processes)]
    # A GPU's second thread hands results on while the first computes.
    workers = [("cpu", count) for count in shares] + [(f"cuda:{index}", 2) for index in gpus]
    if not workers:
        raise InvalidArgument("with no CPU process and no GPU, there is no worker to start")
    if memory < _LEAST_MEMORY:
        each, least = format_size(memory), format_size(_LEAST_MEMORY)
        raise InvalidArgument(f"each worker would have {each} of memory, but needs {least}")
    config = {"gpu-memory-limit": group.gpu_memory_limit, "tf32": group.tf32}
    return [
        {
            "nthreads": threads,
            "memory_limit": memory,
            "env": {"NDWIRE_DEVICES": device},
            "config": {"ndwire": config | {"mounts": list(map(list, group.mounts))}},
            "dashboard": False,
            "dashboard_address": _HTTP,
            "silence_logs": logging.WARNING,
        }
        for device, threads in workers
    ]


async def _supervise(address: str, options: dict[str, Any]) -> None:
    """Keeps one worker joined to the scheduler, starting a new nanny whenever one ends.

    A nanny restarts a worker that dies, but both end when their scheduler does.
    """
    is_reported = False
    while True:
        nanny = None
        try:
            nanny = Nanny(address, **options)
            await nanny
            log.info("a worker for %s has joined %s", options["env"]["NDWIRE_DEVICES"], address)
            is_reported = False
            await nanny.finished()
        except (OSError, RuntimeError) as cause:
            if not is_reported:
                log.warning("cannot join %s (%s); trying on", address, cause.__cause__ or cause)
            is_reported = True
        finally:
            if nanny:
                await nanny.close(timeout=2)
        await asyncio.sleep(_RETRY_SECONDS)


async def _serve(address: str, nannies: Sequence[dict[str, Any]], stop: asyncio.Event) -> None:
    tasks = [asyncio.create_task(_supervise(address, options)) for options in nannies]
    stopping = asyncio.create_task(stop.wait())
    done, _ = await asyncio.wait([stopping, *tasks], return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks, timeout=_STOP_SECONDS)
    for ended in done:
        ended.result()


def _configure() -> None:
    dask.config.set(_CONFIG)
    # Its records have a handler of their own.
    logging.getLogger("distributed").setLevel(logging.WARNING)


def run_workers(
    address: str, group: WorkerGroup, credentials: Credentials, host: str | None
) -> None:
    """Runs this machine's workers for the scheduler at `address`, until SIGTERM or Ctrl-C."""
    with closing(Mounts(group.mounts)) as mounts:
        mounts.check()
    extra = {"security": security(address, "worker", credentials), "host": host}
    if not host:
        # Left to itself, a worker would listen on every interface.
        extra["host"] = local_ip(split_address(address.partition("://")[2])[0])
    nannies = [options | extra for options in _nannies(group)]
    _configure()

    async def main() -> None:
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        # On Windows a loop takes no signal handlers of its own.
        on_stop_signal(lambda: loop.is_closed() or loop.call_soon_threadsafe(stop.set))
        await _serve(address, nannies, stop)

    asyncio.run(main())


class LocalCluster:
    """A scheduler and its workers on loopback, which end with this process, even if it is killed.

    The scheduler has a process of its own, so that it does not take the server's GIL.
    """

    def __init__(self, group: WorkerGroup) -> None:
        self._group = group
        self._process: subprocess.Popen[str] | None = None
        self._address = ""
        self._lock = threading.Lock()
        self._closed = False
        self.size = 0

    def locate(self) -> str:
        """The scheduler's address. It is started first, if it is not running."""
        with self._lock:
            if not self._closed and (not self._process or self._process.poll() is not None):
                self._start()
            return self._address

    def _start(self) -> None:
        # In a session of its own, or on Windows a group, so that Ctrl-C reaches only the server.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, json.dumps(self._group)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        assert self._process.stdout
        line = self._process.stdout.readline().strip()
        if not line.startswith("tcp://"):
            raise Unavailable(f"the local cluster did not start: {line or 'see the log'}")
        self._address, size = line.split()
        self.size = int(size)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._process:
                with suppress(subprocess.TimeoutExpired):
                    self._process.communicate(timeout=_STOP_SECONDS)


async def _run_local_cluster(group: WorkerGroup) -> None:
    """Runs a local cluster and prints its address, until standard input is closed."""
    nannies = [options | {"host": "127.0.0.1"} for options in _nannies(group)]
    scheduler = await Scheduler(
        host="127.0.0.1", port=0, protocol="tcp://", dashboard=False, dashboard_address=_HTTP
    )
    print(scheduler.address, len(nannies), flush=True)
    stop, loop = asyncio.Event(), asyncio.get_running_loop()

    def follow_parent() -> None:
        sys.stdin.read()
        # Dask would report each tensor that is lost with the workers.
        logging.disable()
        loop.call_soon_threadsafe(stop.set)

    threading.Thread(target=follow_parent, daemon=True).start()
    await _serve(scheduler.address, nannies, stop)
    await scheduler.close()


if __name__ == "__main__":
    _configure()
    try:
        asyncio.run(_run_local_cluster(WorkerGroup(*json.loads(sys.argv[1]))))
    except (InvalidArgument, Unavailable) as failure:
        print(failure, flush=True)
        os._exit(1)
