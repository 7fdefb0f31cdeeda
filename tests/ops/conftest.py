"""Each test here runs on the CPU and on the fake CuPy, or with `--gpu` on a real GPU."""

from functools import partial
from types import SimpleNamespace

import pytest

from support.servers import Server, fake_gpus


def pytest_generate_tests(metafunc):
    if "on" in metafunc.fixturenames:
        devices = ["gpu"] if metafunc.config.getoption("--gpu") else ["cpu", "fake-gpu"]
        metafunc.parametrize("on", devices, indirect=True, scope="session")


@pytest.fixture(scope="session")
def on(request, tmp_path_factory):
    """`call`, `vjp` and `put`, pinned to one device."""
    folder = tmp_path_factory.mktemp(request.param)
    device = "cpu" if request.param == "cpu" else "cuda:0"
    env = fake_gpus(folder) if request.param == "fake-gpu" else {}
    with Server(folder, f"--devices={device}", env=env) as server:
        yield SimpleNamespace(
            call=partial(server.client.call, device=device),
            vjp=partial(server.client.vjp, device=device),
            put=partial(server.client.put, device=device),
            raw=server.raw,
            is_numpy=request.param != "gpu",
            device=device,
        )
        assert "Traceback" not in server.log, server.log
