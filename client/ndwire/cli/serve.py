"""`ndwire serve`."""

import logging
import os
import re
import signal
import sys
import threading
from pathlib import Path
from typing import Annotated, Any

import platformdirs
import typer

from ndwire._local import READY
from ndwire.errors import Error, InvalidArgument, quote
from ndwire.wire.address import DEFAULT_ADDRESS

log = logging.getLogger("ndwire")


def parse_size(text: str | None, flag: str) -> int | None:
    """Bytes from `512MiB`, `8G` or `1.5GB`. As in `dd`, GB is decimal, and G and GiB are binary."""
    if text is None:
        return None
    if match := re.fullmatch(r"([0-9]*\.?[0-9]+) *(?:([kmgt])(i?b?)|b?)", text.strip().lower()):
        base = 1000 if match[3] == "b" else 1024
        if size := int(float(match[1]) * base ** " kmgt".index(match[2] or " ")):
            return size
    raise InvalidArgument(f"{flag} takes a positive size such as 512MiB or 8GB, not {quote(text)}")


def parse_time(text: str, flag: str) -> float:
    """Seconds from `90s`, `15m`, `12h` or `30d`."""
    match = re.fullmatch(r"([0-9]*\.?[0-9]+) *([smhd])", text.strip().lower())
    if not match or not float(match[1]):
        raise InvalidArgument(f"{flag} takes a positive time such as 12h or 30d, not {quote(text)}")
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]


def _option(variable: str, metavar: str, text: str) -> Any:
    return typer.Option(envvar=f"NDWIRE_{variable}", metavar=metavar, help=text)


def serve(
    listen: Annotated[
        str, _option("LISTEN", "HOST:PORT", "Where to listen. Port 0 picks a free one.")
    ] = DEFAULT_ADDRESS,
    devices: Annotated[
        str, _option("DEVICES", "LIST", "auto, or devices that must be there, such as cpu,cuda:0.")
    ] = "auto",
    memory_limit: Annotated[
        str | None, _option("MEMORY_LIMIT", "SIZE", "Host memory for tensors. By default, 75%.")
    ] = None,
    gpu_memory_limit: Annotated[
        str | None,
        _option("GPU_MEMORY_LIMIT", "SIZE", "Memory on each GPU. By default, 90% of what is free."),
    ] = None,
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
        _option(
            "DATA_DIR", "DIR", "Where jobs and named tensors are kept. By default, the user's."
        ),
    ] = None,
    disk_limit: Annotated[
        str | None,
        _option("DISK_LIMIT", "SIZE", "The most that they may take. By default, no limit."),
    ] = None,
    job_retention: Annotated[
        str, _option("JOB_RETENTION", "TIME", "How long a finished job is kept.")
    ] = "30d",
    submission_timeout: Annotated[
        str, _option("SUBMISSION_TIMEOUT", "TIME", "How long an abandoned submission is kept.")
    ] = "24h",
    # For `ndwire.local()`: keep nothing, stay quiet, report a failed start on stdout, and end
    # with the parent.
    child: Annotated[bool, typer.Option("--child", hidden=True)] = False,
) -> None:
    """Run a server."""
    from ndwire_server.server import Server, Settings

    logging.basicConfig(
        level=logging.WARNING if child else logging.INFO,
        format="%(asctime)s %(levelname)s %(message)s",
    )
    try:
        server = Server(
            Settings(
                listen,
                devices,
                parse_size(memory_limit, "--memory-limit"),
                parse_size(gpu_memory_limit, "--gpu-memory-limit"),
                insecure,
                lease,
                None
                if child
                else Path(data_dir or platformdirs.user_data_dir("ndwire", False)).expanduser(),
                parse_size(disk_limit, "--disk-limit"),
                parse_time(job_retention, "--job-retention"),
                parse_time(submission_timeout, "--submission-timeout"),
            )
        )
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
