"""What graphs leave behind in the caches of the client and the server."""

import gc
import sys
from pathlib import Path

import numpy as np
import pytest

import ndwire.array_api as xp
from ndwire._arrays.stream import CommandStream

MIB = 1 << 20


def resident(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) * 1024


def objects():
    gc.collect()
    return sys.getallocatedblocks()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_sixty_wide_concats(serve):
    server = serve()
    parts = [server.client.put(np.array([i])) for i in range(4060)]
    assert parts[-1].item() == 4059
    before = objects(), resident(server)
    for count in range(4000, 4060):
        assert xp.concat(parts[:count]).tolist() == list(range(count))
    # Each concat's graph is at least one object for each part.
    assert objects() - before[0] < 30 * 4000
    assert resident(server) - before[1] < 32 * MIB


def test_wide_calls(remote):
    before = objects()
    for count in range(500, 540):
        for _ in range(2):
            assert remote.call("concat", *np.ones((count, 1))).shape == (count,)
    assert objects() - before < 100 * 500


def test_a_loop_too_long_for_the_first_cache_comes_to_be_defined_no_more(remote, monkeypatch):
    defined, add = [], CommandStream.add

    def spy(stream, command):
        defined[-1] += command.HasField("define")
        add(stream, command)

    defined.append(0)
    monkeypatch.setattr("ndwire._arrays.definitions._INITIAL_CAPACITY", 3 * MIB)
    monkeypatch.setattr(CommandStream, "add", spy)
    # Only full batches are sent, however slow the machine is.
    monkeypatch.setattr("ndwire._arrays.session.Session._flush_idle", lambda session: False)
    x = remote.put(np.arange(1500))
    for _ in range(3):
        defined.append(0)
        assert sum(x[i : i + 1] for i in range(1500)).item() == sum(range(1500))
    assert defined[1] >= defined[2] > defined[3] == 0
