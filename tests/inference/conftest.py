import pytest

from support.inference import Http, publish_all
from support.servers import Server
from support.tenants import token_flag


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A server with tokens, on which ada has published the functions, and shares `affine`."""
    folder = tmp_path_factory.mktemp("inference")
    with Server(folder, token_flag(folder), token="ada-secret") as server:
        publish_all(server.client)
        server.client.functions.share("affine", "bob")
        yield server
        assert "Traceback" not in server.log, server.log


@pytest.fixture
def http(server):
    with Http(server, "ada-secret") as connection:
        yield connection
