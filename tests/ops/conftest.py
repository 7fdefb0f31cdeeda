"""The `on` fixture, through which a test runs an op on each kind of worker."""

from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import pytest

from support.servers import Server, fake_gpus

DEVICES = {"cpu": "cpu", "fake-gpu": "cuda:0", "gpu": "cuda:0", "cluster": "cpu"}


@pytest.fixture(scope="session")
def server_with_one_device(tmp_path_factory):
    """Returns the server for `cpu`, `fake-gpu` or `gpu`, and starts it on its first use."""
    servers = {}
    with ExitStack() as stack:

        def find(where):
            if where not in servers:
                folder = tmp_path_factory.mktemp(where)
                env = fake_gpus(folder) if where == "fake-gpu" else {}
                server = Server(folder, f"--devices={DEVICES[where]}", env=env)
                servers[where] = stack.enter_context(server)
            return servers[where]

        yield find
        for server in servers.values():
            assert "Traceback" not in server.log, server.log


@pytest.fixture(scope="module")
def on(request, where, server_with_one_device):
    """`call`, `vjp` and `put`, pinned to one device.

    A test that takes it runs on the CPU and on the fake CuPy, or with `--gpu` on a real GPU.
    """
    if where == "cluster":
        server = request.getfixturevalue("cluster_server")
    else:
        server = server_with_one_device(where)
    device = DEVICES[where]
    return SimpleNamespace(
        call=partial(server.client.call, device=device),
        vjp=partial(server.client.vjp, device=device),
        put=partial(server.client.put, device=device),
        raw=server.raw,
        is_numpy=where != "gpu",
        device=device,
    )
