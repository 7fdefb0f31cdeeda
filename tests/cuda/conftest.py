"""The server that the tests of the GPU worker share."""

import pytest

from support.servers import Server, fake_gpus


@pytest.fixture(scope="session")
def gpu_server(request, tmp_path_factory):
    """A server with the CPU and `cuda:0`, which is the fake CuPy's, or with `--gpu` a real GPU."""
    folder = tmp_path_factory.mktemp("gpu")
    env = {} if request.config.getoption("--gpu") else fake_gpus(folder)
    with Server(folder, "--devices=cpu,cuda:0", env=env) as server:
        yield server
        assert "Traceback" not in server.log, server.log


@pytest.fixture
def serve_gpus(serve, tmp_path):
    """Starts a server of the test's own, whose fake GPUs take their orders from `tmp_path`."""
    return lambda *flags, count=1: serve("--devices=auto", *flags, env=fake_gpus(tmp_path, count))
