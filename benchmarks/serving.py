"""A server as an operator starts it."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

import ndwire


@contextmanager
def started(*flags: str) -> Iterator[tuple[ndwire.Client, psutil.Process]]:
    """Its data is beside the checkout, since the temporary folder may be in memory."""
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=".") as folder:
        flags = (
            "--listen=127.0.0.1:0",
            "--http=127.0.0.1:0",
            "--devices=cpu",
            f"--data-dir={folder}",
            *flags,
        )
        command = [sys.executable, "-m", "ndwire.cli", "serve", *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
            assert server.stdout
            try:
                with ndwire.connect(server.stdout.readline().split()[-1].decode()) as client:
                    yield client, psutil.Process(server.pid)
            finally:
                server.terminate()
