"""Child processes, and what can be sent to them."""

import copy
import os
import pickle
import subprocess
import sys
from types import ModuleType

import cloudpickle
import numpy as np
import pytest
import trustme

import ndwire
import ndwire.array_api as xp
from support.servers import SCRIPTS

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")


def run(scenario, address, **env):
    """The lines that forking.py prints, once its parent has been seen to keep its arrays."""
    command = [sys.executable, SCRIPTS / "forking.py", scenario, address]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=120, env={**os.environ, **env}
    )
    *lines, last = done.stdout.splitlines() or [""]
    assert (done.returncode, last) == (0, "[2, 2]"), done.stderr
    return lines


def again(value):
    return pickle.loads(pickle.dumps(value))


@needs_fork
def test_children_of_an_idle_or_a_busy_parent_connect_afresh(server):
    assert run("forks", server.address) == ["{0} []"]


@needs_fork
@pytest.mark.slow
def test_children_and_copies_with_tls_and_a_token_and_no_lanes(serve, tmp_path, monkeypatch):
    ca = trustme.CA()
    ca.cert_pem.write_to_path(tmp_path / "ca")
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "pem")
    (tokens := tmp_path / "tokens").write_text("ada:secret\n")
    flags = f"--tls-cert={pem}", f"--tls-key={pem}", f"--tokens={tokens}", "--lanes=off"
    address = serve(*flags).address
    env = {"NDWIRE_TLS_CA": str(tmp_path / "ca"), "NDWIRE_TOKEN": "secret"}
    assert run("forks", address, **env) == ["{0} []"]
    assert run("interrupted", address, **env) == ["{0} [] 8", "['Cancelled']"]
    monkeypatch.chdir(tmp_path)
    sent = pickle.dumps(ndwire.connect(address, token="secret", tls=ndwire.TLS(ca="ca")))
    monkeypatch.chdir("..")
    monkeypatch.setenv("NDWIRE_TOKEN", "another")
    with pickle.loads(sent) as client:
        assert client.call("negative", 1) == -1


@needs_fork
def test_pools_take_clients_and_functions(server):
    assert run("pools", server.address) == ["[2, 4] [6]"] * 3 + ["[-1, 4]"]


@needs_fork
def test_what_a_child_inherits_works_or_says_what_to_do(server):
    private, array, waiting, *rest = run("inherited", server.address)
    assert (private, rest) == ("2", ["6", "5", "[1.0]"])
    assert "call ndwire.connect in the child" in array
    assert waiting == array


@needs_fork
def test_grpcs_own_switch_for_forks(server):
    assert run("once", server.address, GRPC_ENABLE_FORK_SUPPORT="1") == ["2", "0"]
    refusal, status = run("once", server.address, GRPC_ENABLE_FORK_SUPPORT="0")
    assert ("is off; start child processes with" in refusal, status) == (True, "0")


@pytest.mark.parametrize(
    "module", [ndwire, ndwire.aio, xp, xp.fft, xp.linalg, xp.random, xp.special]
)
def test_public_names_pickle(module):
    for name in module.__all__:
        member = getattr(module, name)
        if callable(member):
            assert again(member) is member
        elif not isinstance(member, ModuleType):
            assert repr(again(member)) == repr(member)


def cube(x):
    return x * x * x


@ndwire.program
def decorated(x):
    return x + 1


def test_programs_and_gradients_pickle(remote):
    assert again(decorated) is decorated is copy.deepcopy(decorated)
    for f, want in [
        (ndwire.program(cube), 8),
        (ndwire.grad(ndwire.program(ndwire.grad(cube))), 12),
        (ndwire.grad(decorated, [0]), (1,)),
        (ndwire.value_and_grad(cube), (8, 12)),
    ]:
        assert f(2.0) == again(f)(2.0) == want
        assert again(f).__name__ == f.__name__


def test_cloudpickle_sends_a_scripts_program_whole(remote, monkeypatch):
    script = ModuleType("__main__")
    exec("import ndwire\n@ndwire.program\ndef step(x): return x * 3", vars(script))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "__main__", script)
        assert float(script.step(1.0)) == 3
        sent = cloudpickle.dumps(script.step)
    assert float(pickle.loads(sent)(2.0)) == 6


def test_a_client_pickles_as_its_settings(server):
    with ndwire.connect(server.address, timeout=7, shared_memory=False) as client:
        x = client.put(1)
        with again(client) as twin:
            assert (twin.address, twin.stats().round_trips) == (server.address, 0)
            assert twin._transport._settings[1:3] == (7, False)
            assert int(twin.put(2)) == 2
        assert int(x) == 1
        job = client.jobs.submit("negative", [np.ones(1)]).wait(progress=False)
        assert [again(item).value.tolist() for item in again(job).results()] == [[-1]]
        job.delete()
    assert again(ndwire.aio.connect(server.address)).address == server.address


def test_results_and_exceptions_pickle(remote):
    result = remote.call("slogdet", np.eye(2))
    for value in (result, remote.info(), remote.stats(), xp.finfo(xp.float32)):
        assert (type(again(value)), again(value)) == (type(value), value)
    for fail in (lambda: remote.call("inv", np.zeros((2, 2))), lambda: remote.put([1])[3]):
        with pytest.raises(ndwire.Error) as caught:
            fail()
        error, twin = caught.value, again(caught.value)
        assert (type(twin), str(twin), vars(twin)) == (type(error), str(error), vars(error))


def test_what_cannot_be_pickled_says_what_to_do(remote):
    x = remote.put(1)
    for value, advice in [(x, r"\.numpy\(\) instead, or store it"), (x.device, "its client")]:
        with pytest.raises(TypeError, match=advice):
            pickle.dumps(value)
