"""A server on a Unix socket."""

import pickle
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import ndwire
from support.numerics import assert_same
from support.servers import command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

LARGE = np.arange(1 << 19)


@pytest.fixture
def folder(tmp_path_factory):
    """One with a short path."""
    return tmp_path_factory.mktemp("u")


@pytest.mark.parametrize("name", ["s", "a b%41?c#d:é"])
def test_the_sdk_and_the_command_reach_it(serve, folder, name, monkeypatch):
    (tokens := folder / "tokens").write_text("ada:ada-secret")
    address = f"unix:{folder / name}"
    server = serve(f"--tokens={tokens}", "--http=off", listen=address, token="ada-secret")
    assert (server.address, (folder / name).is_socket()) == (address, True)
    assert_same((server.client.put(LARGE) + 1).numpy(), LARGE + 1)
    assert "memfd:ndwire" in Path(f"/proc/{server.process.pid}/maps").read_text()
    assert not psutil.Process(server.process.pid).net_connections("inet")
    monkeypatch.chdir(folder)
    for spelling in (f"unix:{name}", f"unix://{folder / name}"):
        with ndwire.connect(spelling, token="ada-secret", shared_memory=False) as client:
            assert_same(client.call("negative", LARGE), -LARGE)
    with pickle.loads(pickle.dumps(server.client)) as twin:
        assert twin.call("negative", 1) == -1
    env = {"NDWIRE_ADDRESS": address, "NDWIRE_TOKEN": "ada-secret"}
    assert command("call", "negative", "1", env=env).stdout.split()[-1] == "-1"
    server.process.terminate()
    assert (server.process.wait(), (folder / name).exists()) == (0, False)


def test_only_a_dead_servers_socket_is_replaced(serve, folder):
    first = serve(listen=f"unix:{folder / 's'}")
    (folder / "notes").write_text("kept")
    for name, why in (
        ("s", "another program is listening there"),
        ("notes", "a file that is no socket is there"),
        ("missing/s", "No such file or directory"),
        ("x" * 100, "at most 103 bytes"),
    ):
        result = command("serve", f"--listen=unix:{folder / name}", f"--data-dir={folder / 'd'}")
        assert (result.returncode, why in result.stderr) == (1, True), result.stderr
    assert ((folder / "notes").read_text(), first.client.call("negative", 1)) == ("kept", -1)
    first.process.kill()
    first.process.wait()
    serve(listen=first.address)
    assert first.client.call("negative", 2) == -2


def test_an_absent_socket_gives_one_clear_line(folder):
    with pytest.raises(ndwire.Unavailable, match="is `ndwire serve` running"):
        ndwire.connect(f"unix:{folder / 's'}").call("negative", 1, timeout=0.3)
    with pytest.raises(ndwire.InvalidArgument, match="needs a path"):
        ndwire.connect("unix:")
