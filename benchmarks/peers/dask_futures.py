"""Dask distributed, with a client that talks to its workers directly."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from distributed import Client, LocalCluster

from peers import Floats, Negate

# Past this, an argument is better scattered than sent through the scheduler.
_SCATTER_BYTES = 1 << 20


@contextmanager
def local_client(**options: Any) -> Iterator[Any]:
    cluster = LocalCluster(
        host="127.0.0.1",
        protocol="tcp://",
        processes=True,
        scheduler_port=0,
        dashboard_address="127.0.0.1:0",
        silence_logs=50,
        **options,
    )
    with cluster, Client(cluster, direct_to_workers=True) as client:
        yield client


@contextmanager
def negation() -> Iterator[Negate]:
    with local_client(n_workers=1) as client:

        def negate(x: Floats) -> Floats:
            held = client.scatter(x, hash=False) if x.nbytes > _SCATTER_BYTES else x
            result: Floats = client.submit(np.negative, held, pure=False).result()
            return result

        yield negate
