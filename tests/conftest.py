"""The fixtures that give a test its server, and the choice of where each test runs."""

import os
from collections import Counter
from contextlib import ExitStack
from functools import partial

import pytest
from hypothesis import HealthCheck, settings

from support.clusters import Cluster, ClusterServer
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

for name in [name for name in os.environ if name.startswith(("NDWIRE_", "OTEL_", "NOTIFY_SOCKET"))]:
    del os.environ[name]
os.environ["NDWIRE_HTTP"] = "off"


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the op tests on a real GPU")
    parser.addoption(
        "--every-dtype", action="store_true", help="run the op table in every dtype on a cluster"
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Puts the longest files first, so that no core is left with one of them at the end."""
    weights = Counter()
    for item in items:
        weights[item.path] += 100 if item.get_closest_marker("download") else 1
    items.sort(key=lambda item: (-weights[item.path], item.path))


def pytest_generate_tests(metafunc):
    """Repeats a test for each place where it runs, by parametrising `where`."""
    on_gpu = metafunc.config.getoption("--gpu")
    also_on_cluster = metafunc.definition.get_closest_marker("also_on_cluster")
    embedded_only = metafunc.definition.get_closest_marker("embedded_only")
    if embedded_only and not embedded_only.kwargs.get("reason"):
        pytest.fail(f"{metafunc.definition.nodeid}: embedded_only needs a reason", pytrace=False)
    if "on" in metafunc.fixturenames:
        places = ["gpu"] if on_gpu else ["cpu", "fake-gpu"]
    elif also_on_cluster and "where" in metafunc.fixturenames:
        places = ["embedded"]
    else:
        return
    if also_on_cluster and not embedded_only and not on_gpu:
        places.append(pytest.param("cluster", marks=pytest.mark.slow))
    metafunc.parametrize("where", places, indirect=True, scope="module")


@pytest.fixture(autouse=True, scope="session")
def _spare_the_users_data(tmp_path_factory):
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data-home"))


@pytest.fixture(scope="module")
def where(request):
    """Where the test's work runs: `embedded`, which is in the server's own process, or `cluster`.

    For a test that takes `on`, the kind of device stands in place of `embedded`.
    """
    return getattr(request, "param", "embedded")


@pytest.fixture(scope="session")
def embedded_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")) as shared:
        yield shared
        assert "Traceback" not in shared.log


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    """A scheduler and two workers, for all of a module's tests."""
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add(2)
        yield cluster
        for process in cluster.processes:
            assert process.poll() is None, process.log()
            assert "ndwire_server" not in process.log(), process.log()


@pytest.fixture(scope="module")
def cluster_server(shared_cluster):
    with ClusterServer(shared_cluster, shared_cluster.folder) as shared:
        yield shared
        assert "Traceback" not in shared.log, shared.log


@pytest.fixture(scope="module")
def server(request, where):
    """A server with the default settings, which other tests use too."""
    return request.getfixturevalue("cluster_server" if where == "cluster" else "embedded_server")


@pytest.fixture(scope="module")
def client(server):
    return server.client


@pytest.fixture(scope="module")
def raw(server):
    return server.raw


@pytest.fixture
def serve(request, where, tmp_path):
    """Starts servers for one test alone. It takes the flags of `ndwire serve`."""
    start = Server
    if where == "cluster":
        start = partial(ClusterServer, request.getfixturevalue("shared_cluster"))
    with ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(start(tmp_path, *flags, **options))
