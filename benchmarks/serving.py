"""A server as an operator starts it."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil

import ndwire
from routes import DIRECT, Route

TOKEN = "a-token-for-loopback-alone"


def token_of(tenant: str) -> str:
    return f"{tenant}-{TOKEN}"


@contextmanager
def started(
    *flags: str, route: Route = DIRECT, shared_memory: bool = True, others: Sequence[str] = ()
) -> Iterator[tuple[ndwire.Client, psutil.Process]]:
    """Starts a server, and yields a client and the process. `others` names more tenants.

    Its data is beside the checkout, since the temporary folder may be in memory.
    """
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=".") as folder:
        lines = [f"bench:{TOKEN}", *(f"{name}:{token_of(name)}" for name in others)]
        (tokens := Path(folder, "tokens")).write_text("\n".join(lines))
        flags = (
            "--listen=127.0.0.1:0",
            "--http=127.0.0.1:0",
            "--devices=cpu",
            f"--data-dir={Path(folder, 'data')}",
            f"--tokens={tokens}",
            *([f"--tls-cert={route.pem}", f"--tls-key={route.pem}"] if route.pem else []),
            *flags,
        )
        command = [sys.executable, "-m", "ndwire.cli", "serve", *flags]
        connect = partial(
            ndwire.connect,
            token=TOKEN,
            tls=ndwire.TLS(ca=route.ca) if route.ca else False,
            shared_memory=shared_memory,
        )
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
            assert server.stdout
            try:
                own_port = int(server.stdout.readline().rpartition(b":")[2])
                with route.reach(own_port) as port, connect(f"127.0.0.1:{port}") as client:
                    yield client, psutil.Process(server.pid)
            finally:
                server.terminate()
