from contextlib import ExitStack

import pytest

from support.clusters import Cluster, await_members


@pytest.fixture
def start(serve, tmp_path):
    """A cluster for one test alone, and a server that sends it everything unless told otherwise."""
    with ExitStack() as stack:

        def both(workers, *flags, **options):
            cluster = stack.enter_context(Cluster(tmp_path))
            cluster.add(workers, **options)
            server = serve(f"--cluster={cluster.address}", "--local-work=0", *flags)
            await_members(server, workers)
            return cluster, server

        yield both
