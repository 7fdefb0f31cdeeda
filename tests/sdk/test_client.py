import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import ndwire
from support.numerics import assert_same
from support.servers import eventually

A = np.arange(6.0).reshape(2, 3)


def python(code, **options):
    command = [sys.executable, "-c", code]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_inputs_by_position_or_name_and_none_for_unset(client):
    for got in (
        client.call("matmul", A, A, transpose_y=np.True_, alpha=np.float32(1)),
        client.call("matmul", y=A, x=A, transpose_y=True, alpha=None),
        client.call("matmul", A, y=A.T),
    ):
        assert_same(got, A @ A.T)
    assert client.call("matrix_rank", A, None, atol=None) == 2


def test_outputs(client):
    whole = client.call("spectral_norm", A)
    assert whole._fields == ("out", "u", "v", "sigma")
    assert client.call("spectral_norm", A, outputs="sigma") == whole.sigma
    some = client.call("spectral_norm", A, outputs=["sigma", "u"])
    assert some._fields == ("sigma", "u")
    assert_same(pickle.loads(pickle.dumps(some)).u, whole.u)


def test_vjp_gives_one_entry_for_each_input_given(client):
    g = np.ones((2, 2))
    dx, dy = client.vjp("matmul", y=A.T, x=A, cotangent=g, wrt="y")
    assert dx is None
    assert_same(dy, A.T @ g)
    assert len(client.vjp("spectral_norm", A, None, A[0], cotangent={"sigma": 1})) == 3


@pytest.mark.parametrize(
    ("op", "inputs", "named", "message"),
    [
        ("matrix_rnak", [A], {}, "unknown op 'matrix_rnak'; did you mean 'matrix_rank'"),
        (np.matmul, [A], {}, "an op is given by its name"),
        ("matmul", [A, A], {"transpose_Y": True}, "did you mean 'transpose_y'"),
        ("matmul", [A, A], {"alpha": "2"}, "alpha must be a real number, not '2'"),
        ("matmul", [A, A], {"transpose_x": "no"}, "transpose_x must be true or false"),
        ("reshape", [A], {"shape": [2.0, 3]}, "shape must be a list of 64-bit integers"),
        ("reshape", [A], {"shape": [2**70]}, "shape must be a list of 64-bit integers"),
        ("astype", [A], {"dtype": "U3"}, "dtype must be one of bool, int8"),
        ("astype", [A], {"dtype": "1,,"}, "dtype must be one of"),
        ("negative", [A], {"device": "\udc80"}, "device must be a name"),
        ("negative", [A], {"outputs": "\udc80"}, "outputs must be a name"),
        ("matmul", [A], {}, "the input y is missing"),
        ("matmul", [A, A, A], {}, "3 inputs were given"),
        ("matmul", [A], {"x": A}, "both by position and by name"),
        ("negative", [np.array([1, None])], {}, "x: the dtype object cannot be sent"),
        ("negative", [2**64], {}, "fit in 64 bits"),
        ("negative", ["one"], {}, r"the dtype <U3 cannot be sent \(it holds text"),
        ("negative", [np.zeros(1, "M8[s]")], {}, "cannot be sent"),
        ("negative", [np.zeros(1, "V2")], {}, "cannot be sent"),
        ("negative", [[[1], [2, 3]]], {}, "x: cannot be read as an array"),
        ("negative", [np.ma.masked_less(A, 1)], {}, "would lose its mask"),
        ("negative", [np.ones((1,) * 33)], {}, "at most 32 axes"),
        ("negative", [A], {"outputs": "result"}, "unknown output 'result'"),
        ("negative", [A], {"outputs": []}, "at least one name"),
        ("negative", [A], {"device": 0}, "device must be a name"),
        ("negative", [A], {"timeout": -1}, "timeout must be a positive number"),
    ],
)
def test_bad_arguments(client, op, inputs, named, message):
    with pytest.raises(ndwire.InvalidArgument, match=message) as caught:
        client.call(op, *inputs, **named)
    assert isinstance(caught.value, ValueError)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.reason) == (str(caught.value), caught.value.reason)


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        ("negative", {"cotangent": A.T}, r"must match float64\[2, 3\], but is float64\[3, 2\]"),
        ("negative", {"cotangent": {"outt": A}}, "did you mean 'out'"),
        ("negative", {"cotangent": A, "wrt": "y"}, "unknown input 'y'"),
        ("matrix_rank", {"cotangent": 1, "hermitian": True}, "needs square"),
    ],
)
def test_bad_gradient_arguments(client, op, options, message):
    with pytest.raises(ndwire.InvalidArgument, match=message):
        client.vjp(op, A, **options)


def test_stats_and_what_is_not_sent(server):
    large = np.ones((1024, 1024))
    with ndwire.connect(server.address) as client:
        with pytest.raises(ndwire.InvalidArgument, match="inner sizes"):
            client.call("matmul", large, A)
        assert client.stats() == ndwire.Stats(round_trips=0, bytes_sent=0, bytes_received=0)
        client.call("matrix_rank", A)
        assert client.stats().round_trips == 1
        client.call("expand_as", 1.0, large)
        assert client.stats().bytes_sent < 1000
        assert 0 < client.stats().bytes_received - large.nbytes < 1000
        client.call("add", large, large)
        assert 0 < client.stats().bytes_sent - large.nbytes < 2000
        # This gradient reads the cotangent, and only the shape of x.
        client.vjp("sum", large, cotangent=1.0)
        assert client.stats().bytes_sent - large.nbytes < 3000


def test_threads_share_a_client(serve):
    server = serve()

    def negate(index):
        x = np.full(700_000 if index % 8 == 0 else 3, float(index))
        assert_same(server.client.call("negative", x), -x)

    with ThreadPoolExecutor(16) as threads:
        list(threads.map(negate, range(160)))
    # A large call opens a session, uploads, calls, downloads and closes.
    assert server.client.stats().round_trips == 140 + 20 * 5
    assert (server.client.info().sessions, server.worker().memory_used_bytes) == (0, 0)


def test_the_address_comes_from_the_environment_and_a_proxy_does_not(server, monkeypatch):
    assert ndwire.connect().address == "127.0.0.1:50051"
    monkeypatch.setenv("NDWIRE_ADDRESS", server.address)
    monkeypatch.setenv("http_proxy", f"http://{server.address}")
    with ndwire.connect() as client:
        assert client.call("negative", 1) == -1
    with pytest.raises(ndwire.Cancelled, match="closed"):
        client.info()


@pytest.mark.parametrize("address", ["localhost", "http://localhost:1", "localhost:99999", 50051])
def test_bad_addresses(address):
    with pytest.raises(ndwire.InvalidArgument, match="HOST:PORT"):
        ndwire.connect(address)


def test_importing_the_sdk_loads_no_server():
    with python("import sys, ndwire; print(*{m.split('.')[0] for m in sys.modules})") as process:
        loaded = set(process.stdout.read().split())
    assert "numpy" in loaded
    assert not loaded & {"scipy", "cupy", "ndwire_server", "typer", "rich"}


def test_local_runs_a_server_until_it_is_closed():
    before = set(psutil.Process().children())
    with ndwire.local(devices="cpu", memory_limit="1GiB") as client:
        (child,) = set(psutil.Process().children()) - before
        assert client.info().workers[0].memory_limit_bytes == 1 << 30
    assert not child.is_running()


def test_local_says_why_it_did_not_start():
    with pytest.raises(ndwire.Unavailable, match="--memory-limit takes a positive size"):
        ndwire.local(memory_limit="lots")


def test_a_local_server_does_not_outlive_a_killed_parent():
    code = "import ndwire; c = ndwire.local(); print(c.call('negative', 1), flush=True); input()"
    with python(code, stdin=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == "-1\n"
        (child,) = psutil.Process(parent.pid).children()
        parent.kill()
    eventually(lambda: gone(child))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_a_forked_child_gets_an_error_and_leaves_the_parents_server_alone():
    code = """if True:
        import os, ndwire
        with ndwire.local(devices="cpu") as client:
            client.info()
            if not os.fork():
                try:
                    client.info()
                except ndwire.Unavailable as error:
                    print(error, flush=True)
                client.close()
                os._exit(0)
            os.wait()
            print(client.call("negative", 1))
    """
    with python(code) as process:
        refusal, answer = process.stdout.read().splitlines()
    assert "before a fork" in refusal
    assert answer == "-1"


def test_an_op_that_is_no_name_is_refused(client):
    with pytest.raises(ndwire.InvalidArgument):
        client.call(["negative"], np.ones(2))


def test_an_error_can_be_pickled_with_its_context_as_dask_does(serve, monkeypatch):
    # As with the first release's server, it comes by plain gRPC.
    monkeypatch.setattr("ndwire._transport.tunnels.Tunnels.acquire", lambda *_: None)
    with pytest.raises(ndwire.InvalidArgument) as caught:
        serve("--lanes=off").client.call("matmul", A)
    copy, _ = pickle.loads(pickle.dumps((caught.value, caught.value.__context__)))
    assert str(copy) == str(caught.value)
