"""Connects a server to its cluster."""

import time
from contextlib import ExitStack

from ndwire.errors import InvalidArgument, Unavailable
from ndwire_server.backends.dask.members import Members
from ndwire_server.backends.dask.processes import Credentials, LocalCluster, WorkerGroup, security
from ndwire_server.base.settings import Settings

# Enough for CuPy to compile its first kernels.
_LOCAL_SECONDS = 300.0
_REMOTE_SECONDS = 10.0


def join(settings: Settings, cleanup: ExitStack) -> Members:
    """Connects to the cluster, or starts a local one, and waits for its workers to be ready.

    A remote scheduler that is not up yet is connected to later.
    """
    address = settings.cluster or ""
    credentials = Credentials(
        ca=settings.cluster_ca, cert=settings.cluster_cert, key=settings.cluster_key
    )
    if address != "local":
        if "cuda" in settings.devices.lower():
            raise InvalidArgument("with --cluster, GPUs belong to workers: see `ndwire worker`")
        members = Members(lambda: address, security(address, "client", credentials))
        cleanup.callback(members.close)
        members.polled.wait(_REMOTE_SECONDS)
        return members
    if any(credentials):
        raise InvalidArgument("--cluster local takes no certificates")
    local = LocalCluster(
        WorkerGroup(
            processes=settings.local_workers,
            cores=settings.local_cores,
            devices=settings.devices,
            gpu_memory_limit=settings.gpu_memory_limit,
            tf32=settings.tf32,
            mounts=settings.mounts,
        )
    )
    cleanup.callback(local.close)
    local.locate()
    members = Members(local.locate, None)
    cleanup.callback(members.close)
    end = time.monotonic() + _LOCAL_SECONDS
    while len(members.ready) + len(members.refused) < local.size:
        if time.monotonic() > end:
            raise Unavailable("the local cluster's workers did not start: see the log")
        time.sleep(0.05)
    return members
