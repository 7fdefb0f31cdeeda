import os
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from support.servers import Server

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith("NDWIRE_")]:
    del os.environ[name]
os.environ["NDWIRE_HTTP"] = "off"


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the op tests on a real GPU")
    parser.addoption("--every-dtype", action="store_true", help="on the cluster too")


@pytest.fixture(autouse=True, scope="session")
def _spare_the_users_data(tmp_path_factory):
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data-home"))


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")) as shared:
        yield shared
        assert "Traceback" not in shared.log


@pytest.fixture(scope="session")
def client(server):
    return server.client


@pytest.fixture(scope="session")
def raw(server):
    return server.raw


@pytest.fixture
def serve(tmp_path):
    """Starts servers for one test alone."""
    with ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(Server(tmp_path, *flags, **options))
