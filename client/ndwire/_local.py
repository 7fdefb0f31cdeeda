"""A private server in a child process."""

import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from contextlib import ExitStack

from ndwire._client import Client
from ndwire._deadline import check_timeout
from ndwire._transport.credentials import Credentials
from ndwire._transport.transport import DEFAULT_TIMEOUT, Transport
from ndwire.errors import Unavailable

READY = "ndwire is serving on "

# Enough for CuPy to compile its first kernels.
_START_SECONDS = 300
_STOP_SECONDS = 10
# Variables that configure a shared server, which a private one must not inherit.
_IGNORED_VARIABLES = (
    "NDWIRE_TOKEN",
    "NDWIRE_TLS",
    "NDWIRE_HTTP",
    "NDWIRE_CLUSTER",
    "NDWIRE_LANE_LISTEN",
    "NDWIRE_QUOTAS",
    "NDWIRE_MOUNT",
)


def _stop(process: "subprocess.Popen[str]", parent: int) -> None:
    """Stops the server, and kills it if that takes too long. It does nothing in a forked child."""
    if os.getpid() != parent:
        return
    with process:
        if sys.platform == "win32" and process.stdin:
            # There, `terminate` would give the server no time to remove its data.
            process.stdin.close()
        else:
            process.terminate()
        try:
            process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()


def local(
    *,
    devices: str | None = None,
    memory_limit: int | str | None = None,
    gpu_memory_limit: int | str | None = None,
    mounts: Mapping[str, str | os.PathLike[str]] | None = None,
    writable_mounts: Mapping[str, str | os.PathLike[str]] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    shared_memory: bool = True,
) -> Client:
    """Starts a private server in a child process, and returns a `Client` of it.

    The server listens on a free loopback port. `timeout` and `shared_memory` are as in `connect`.

    Args:
        devices: The devices to use, such as "cpu,cuda:0". By default, all that are found.
        memory_limit: The host memory for tensors, in bytes or as text such as "8GiB".
        gpu_memory_limit: The same for each GPU.
        mounts: Folders or `s3://` prefixes by name, whose files `client.files` and jobs can read.
        writable_mounts: The same, for those that jobs may also write to.

    Example:
        with ndwire.local(devices="cpu") as private:
            assert private.call("matrix_rank", np.eye(3)) == 3

    The server and its data end when the client is closed, when the client and its arrays are
    collected, or when this process ends, even if it is killed.
    """
    check_timeout(timeout)
    flags = {"devices": devices, "memory-limit": memory_limit, "gpu-memory-limit": gpu_memory_limit}
    # -P keeps a file in the working directory from shadowing a module.
    command = [sys.executable, "-P", "-m", "ndwire.cli", "serve", "--listen=127.0.0.1:0", "--child"]
    command += ["--http=off", "--log-level=warning", "--drain-timeout=0"]
    command += [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
    for flag, named in (("mount", mounts), ("mount-rw", writable_mounts)):
        command += [f"--{flag}={name}={os.fspath(path)}" for name, path in (named or {}).items()]
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(_IGNORED_VARIABLES)
    }
    # In a session of its own, so that Ctrl-C interrupts the caller's call and not the server.
    process = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=env,
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )
    assert process.stdout
    watchdog = threading.Timer(_START_SECONDS, process.kill)
    watchdog.start()
    try:
        line = process.stdout.readline().strip()
        if not line.startswith(READY):
            raise Unavailable(f"the local server did not start: {line or 'see its stderr'}")
        cleanup = ExitStack()
        client = Client(
            Transport(
                line.removeprefix(READY),
                timeout=timeout,
                shared_memory=shared_memory,
                credentials=Credentials(),
            ),
            cleanup,
        )
    except BaseException:
        _stop(process, os.getpid())
        raise
    finally:
        watchdog.cancel()
    # Remote arrays keep the transport alive, and so the server too.
    cleanup.callback(weakref.finalize(client._transport, _stop, process, os.getpid()))
    return client
