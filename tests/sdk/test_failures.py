"""Servers that are absent, frozen, restarted or behind a connection that breaks."""

import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ndwire
from support.numerics import assert_same
from support.proxies import cutting_proxy
from support.servers import command, eventually

LARGE = np.arange(2.0**21)


@pytest.fixture
def absent():
    """An address that is ours, where nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def test_an_absent_server_gives_one_clear_line(absent):
    client = ndwire.connect(absent)
    assert client.stats().round_trips == 0
    with pytest.raises(ndwire.Unavailable, match=f"^cannot reach a server at {absent} .*running"):
        client.call("negative", 1)
    assert client.stats().round_trips > 1
    result = command("status", "--address", absent)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.startswith(f"ndwire: cannot reach a server at {absent} (Connection refused")


@pytest.mark.parametrize("share", [0.5, 1.5], ids=["upload", "download"])
def test_a_cut_transfer_is_retried(serve, share):
    server = serve()
    with cutting_proxy([server], share * LARGE.nbytes) as address, ndwire.connect(address) as sdk:
        assert_same(sdk.call("negative", LARGE), -LARGE)
        assert sdk.stats().round_trips > 5
    eventually(lambda: server.worker().memory_used_bytes == 0)


@pytest.mark.parametrize("share", [0.5, 1.5], ids=["upload", "download"])
def test_a_call_starts_again_on_a_server_that_lost_its_session(serve, share):
    old, new = serve(), serve()
    with cutting_proxy([old, new], share * LARGE.nbytes) as address, ndwire.connect(address) as sdk:
        assert_same(sdk.call("negative", LARGE), -LARGE)
    assert new.worker().completed == 1


def test_a_client_outlives_a_restart(serve):
    first = serve()
    first.client.info()
    first.process.terminate()
    assert first.process.wait(30) == 0
    with pytest.raises(ndwire.Unavailable):
        first.client.info()
    serve(listen=first.address)
    assert first.client.call("negative", 1) == -1


@pytest.mark.parametrize("connected", [True, False])
def test_a_frozen_server_trips_the_default_timeout(serve, connected):
    server = serve()
    with ndwire.connect(server.address, timeout=1) as client:
        if connected:
            client.info()
        server.freeze()
        with pytest.raises(ndwire.DeadlineExceeded, match="no sign of life for 1 s"):
            client.call("negative", 1, timeout=15)


def test_a_long_op_does_not_trip_the_default_timeout(server):
    with ndwire.connect(server.address, timeout=1) as client:
        with pytest.raises(ndwire.DeadlineExceeded, match="its timeout of 4 s"):
            client.call("spectral_norm", np.eye(2), power_iters=10**12, timeout=4)
        assert client.stats().round_trips == 1


def test_closing_a_client_cancels_its_calls(server):
    eventually(lambda: not server.worker().active)
    with ndwire.connect(server.address) as client, ThreadPoolExecutor(1) as thread:
        call = thread.submit(client.call, "spectral_norm", np.eye(2), power_iters=10**12)
        eventually(lambda: server.worker().active)
        client.close()
        assert isinstance(call.exception(), ndwire.Cancelled)
    eventually(lambda: not server.worker().active)


def test_ctrl_c_cancels_the_work_and_leaves_the_client_usable(serve):
    server = serve()

    def interrupt():
        eventually(lambda: server.worker().active)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            server.client.call("spectral_norm", LARGE.reshape(-1, 2) + 1, power_iters=10**12)
    finally:
        signal.signal(signal.SIGINT, before)
    eventually(lambda: server.worker().memory_used_bytes == 0)
    assert server.client.call("negative", 1) == -1
