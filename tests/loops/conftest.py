import pytest

from support.servers import Server, all_on_gpu


@pytest.fixture(scope="session")
def compiling(tmp_path_factory):
    """A server that compiles each plan before its first run."""
    with Server(tmp_path_factory.mktemp("compiling"), "--jit=eager") as server:
        yield server
        assert "Traceback" not in server.log, server.log


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """A server that compiles nothing."""
    with Server(tmp_path_factory.mktemp("plain"), "--jit=off") as server:
        yield server


@pytest.fixture(scope="session")
def gpus(request, tmp_path_factory):
    """The same two servers, which do all their work on a GPU."""
    with (
        all_on_gpu(request.config, tmp_path_factory.mktemp("fused"), "--jit=eager") as compiling,
        all_on_gpu(request.config, tmp_path_factory.mktemp("unfused"), "--jit=off") as plain,
    ):
        yield compiling, plain
        assert "Traceback" not in compiling.log, compiling.log
