"""Servers with several tenants, and work that keeps one of them busy."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

import ndwire

ENDLESS = {"power_iters": 10**12}


def token_flag(folder, names=("ada", "bob")):
    (folder / "tokens").write_text("".join(f"{name}:{name}-secret\n" for name in names))
    return f"--tokens={folder / 'tokens'}"


def as_tenant(server, name, **options):
    return ndwire.connect(server.address, token=name and f"{name}-secret", **options)


@contextmanager
def endless_calls(server, name, count, **options):
    with ThreadPoolExecutor(count) as threads, as_tenant(server, name) as client:
        for _ in range(count):
            threads.submit(client.call, "spectral_norm", np.eye(2), **ENDLESS, **options)
        yield
