"""A server on Linux that is given only what Windows or macOS has. Neither system is run."""

import signal
import sys

import numpy as np
import pytest

from support.servers import SCRIPTS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it imitates them on Linux")


@pytest.mark.parametrize(
    ("platform", "stop", "lines"),
    [
        ("win32", "SIGUSR1", {"fsync file"}),
        (
            "darwin",
            "SIGTERM",
            {"F_FULLFSYNC file", "F_FULLFSYNC folder", "fullfsync 1", "open files 10240"},
        ),
    ],
)
@pytest.mark.slow
def test_a_server_starts_stores_recovers_and_stops(serve, platform, stop, lines):
    options = {"program": SCRIPTS / "foreign.py"}
    options["env"] = {"PRETEND_PLATFORM": platform}
    server = serve(**options)
    server.client.tensors.put("w", np.ones(1 << 17))
    job = server.client.jobs.submit("add", [1], shared={"x2": "w"}).wait(progress=False)
    assert server.get("/healthz")[0] == 200
    server.process.kill()
    server.process.wait()
    assert {line for line in server.log.splitlines() if not line[0].isdigit()} == lines
    (server.data / "ndwire-format").write_text("?")
    server = serve("--recover", data=server.data, **options)
    assert [item.value.min() for item in server.client.jobs.get(job.id).results()] == [2]
    server.process.kill()
    server.process.wait()
    server = serve(data=server.data, **options)
    assert server.client.tensors.get("w").sum() == 1 << 17
    server.process.send_signal(getattr(signal, stop))
    assert server.process.wait() == 0
