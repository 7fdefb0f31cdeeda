import pytest

from support.fuzzing import FLAGS, Fuzzer
from support.servers import eventually


@pytest.mark.slow
def test_malformed_requests_are_refused_cleanly(serve):
    server = serve(*FLAGS)
    fuzzer = Fuzzer(server.raw, seed=0)
    assert fuzzer.run(2500) == []
    assert min(fuzzer.outcomes[status] for status in ("OK", "INVALID_ARGUMENT", "NOT_FOUND")) > 20
    eventually(lambda: not server.client.jobs.list(["queued", "running"]))
    assert "Traceback" not in server.log
    assert server.client.call("negative", 1) == -1
