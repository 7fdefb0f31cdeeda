import pytest

from support.servers import Server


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
