"""The tests that are imported here run against two workers, with nothing left to the server."""

from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import pytest

import ndwire
from support.clusters import Cluster, await_members, members
from support.servers import Server


class ServerOfCluster(Server):
    def __init__(self, cluster, folder, *flags, **options):
        super().__init__(
            folder, f"--cluster={cluster.address}", "--local-work=0", *flags, **options
        )
        self._before = sum(worker.completed for worker in await_members(self, 2))

    def worker(self, device="cpu"):
        """Both workers as one, since this server started."""
        workers = members(self)
        return SimpleNamespace(
            active=sum(worker.active for worker in workers),
            completed=sum(worker.completed for worker in workers) - self._before,
        )

    def __exit__(self, *failure):
        completed = self.process.poll() is None and super().worker().completed
        super().__exit__(*failure)
        assert not completed, "work ran in the server"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as shared:
        shared.add(2)
        yield shared
        for process in shared.processes:
            assert process.poll() is None, process.log()
            assert "ndwire_server" not in process.log(), process.log()


@pytest.fixture(scope="module")
def server(cluster):
    with ServerOfCluster(cluster, cluster.folder) as shared:
        yield shared
        assert "Traceback" not in shared.log, shared.log


@pytest.fixture(scope="module")
def client(server):
    return server.client


@pytest.fixture(scope="module")
def raw(server):
    return server.raw


@pytest.fixture(scope="module")
def on(server):
    call, vjp = (partial(verb, device="cpu") for verb in (server.client.call, server.client.vjp))
    return SimpleNamespace(call=call, vjp=vjp, raw=server.raw, device="cpu")


@pytest.fixture
def remote(server):
    with ndwire.connect(server.address) as client:
        yield client


@pytest.fixture
def serve(cluster, tmp_path):
    with ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(
            ServerOfCluster(cluster, tmp_path, *flags, **options)
        )
