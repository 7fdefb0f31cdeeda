import threading
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

CAP = 1 << 30


@pytest.fixture
def capped(serve):
    """Starts a server that is killed if its resident memory passes the cap."""
    done, watches = threading.Event(), []

    def watch(server):
        with suppress(psutil.NoSuchProcess):
            while not done.wait(0.05):
                server.peak = max(server.peak, server.usage().memory)
                if server.peak > CAP:
                    server.process.kill()

    def start(*flags, **options):
        server = serve(*flags, **options)
        process = psutil.Process(server.process.pid)
        server.usage = lambda: SimpleNamespace(
            memory=process.memory_info().rss, files=process.num_fds()
        )
        server.peak = 0
        watches.append(server)
        threading.Thread(target=watch, args=[server], daemon=True).start()
        return server

    yield start
    done.set()
    for server in watches:
        assert server.peak <= CAP
        assert server.process.poll() is None
        assert "Traceback" not in server.log
        assert not any(
            v for k, v in server.metrics().items() if k[::2] == ("requests_total", "INTERNAL")
        )
