import ipaddress
import json
import signal

import numpy as np
import psutil
import pytest
import trustme

import ndwire
from support.clusters import Cluster, await_members, members
from support.servers import SCRIPTS, command, eventually, fake_gpus


def listening(process):
    family = [process, *process.children(recursive=True)]
    sockets = (each for member in family for each in member.net_connections())
    return {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == "LISTEN"}


@pytest.mark.slow
def test_a_local_cluster_is_on_loopback_heals_and_ends_with_its_server(serve):
    server = serve("--cluster=local", "--local-work=0")
    process = psutil.Process(server.process.pid)
    assert len(members(server)) == 2
    assert all(ipaddress.ip_address(host).is_loopback for host in listening(process))
    held = (server.client.put(np.arange(3)) + 1).wait()
    status = command("status", "--address", server.address).stdout
    assert all(worker.name in status for worker in members(server))
    listed = json.loads(command("status", "--json", "--address", server.address).stdout)["workers"]
    assert [(w["device"], w["memory_limit_bytes"] > 0) for w in listed] == [("cpu", True)] * 3
    for child in process.children(recursive=True):
        if "spawn_main" in " ".join(child.cmdline()):
            child.kill()
    assert held.tolist() == [1, 2, 3]
    family = process.children(recursive=True)
    server.process.kill()
    eventually(lambda: all(not p.is_running() or p.status() == "zombie" for p in family), 30)


@pytest.mark.slow
def test_a_machine_lends_its_cpus_and_gpus_over_tls_and_rejoins(serve, tmp_path):
    ca, stranger = trustme.CA(), trustme.CA()
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    for name, issuer in (("ours", ca), ("theirs", stranger)):
        issuer.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / name)

    def files(name, flags=("--cluster-ca", "--cluster-cert", "--cluster-key")):
        paths = tmp_path / "ca.pem", tmp_path / name, tmp_path / name
        return [f"{flag}={path}" for flag, path in zip(flags, paths, strict=True)]

    tls = files("ours", ("--tls-ca-file", "--tls-cert", "--tls-key"))
    with Cluster(tmp_path, *tls) as cluster:
        assert cluster.address.startswith("tls://")
        machine = cluster.add_machine(*files("ours"), env=fake_gpus(tmp_path, 2))
        server = serve(f"--cluster={cluster.address}", "--local-work=0", *files("ours"))
        assert sorted(w.device for w in await_members(server, 3)) == ["cpu", "cuda:0", "cuda:1"]
        assert listening(psutil.Process(machine.pid)) == {"127.0.0.1"}
        held = server.client.put(np.ones(3), device="cuda:1")
        assert server.worker("cuda:1").memory_used_bytes > 0
        outsider = serve(f"--cluster={cluster.address}", *files("theirs"))
        assert (members(outsider), "cannot reach the scheduler" in outsider.log) == ([], True)
        cluster.scheduler.kill()
        await_members(server, 0)
        cluster.start_scheduler(f"--port={cluster.address.rpartition(':')[2]}", *tls)
        assert (held + 1).tolist() == [2, 2, 2]
        await_members(server, 3)
        machine.send_signal(signal.SIGTERM)
        assert machine.wait(30) == 0
        await_members(server, 0)


def test_a_worker_of_another_version_gets_no_work(start):
    cluster, server = start(1)
    rigged = SCRIPTS / "rigged_worker.py"
    (old,) = cluster.add(program=rigged, env={"RIGGED_VERSION": "0.0.1"})
    line = f"it has ndwire '0.0.1', and the server has '{ndwire.__version__}'"
    eventually(lambda: f"worker {old.address} gets no work: {line}" in server.log)
    eventually(lambda: line in old.log())
    assert [w.fault for w in server.client.info().workers if w.name == old.address] == [line]
    items = np.arange(1.0, 801.0).reshape(200, 2, 2)
    job = server.client.jobs.submit("spectral_norm", items, attrs={"power_iters": 30})
    assert job.wait().state == "succeeded"
    done = {each.name: each.completed for each in server.client.info().workers}
    assert done[old.address] == 0 < done[cluster.workers[0].address]
    cluster.kill(cluster.workers[0].address)
    with pytest.raises(ndwire.DeadlineExceeded, match="no worker"):
        server.client.call("negative", 1, timeout=2.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serve", "--cluster=127.0.0.1:8786"], "tcp://HOST:PORT or tls://"),
        (["serve", "--cluster=tls://127.0.0.1:1"], "needs --cluster-ca"),
        (["serve", "--cluster=tcp://127.0.0.1:1", "--devices=cuda:0"], "belong to workers"),
        (["serve", "--cluster=local", "--devices=cuda:0"], "CuPy is not installed"),
        (["serve", "--cluster=local", "--local-work=soon"], "--local-work takes"),
        (["worker", "tcp://127.0.0.1"], "HOST:PORT"),
        (["worker", "tcp://127.0.0.1:1", "--memory-limit=10MB"], "but needs 256 MiB"),
        (["worker", "tcp://127.0.0.1:1", "--processes=0"], "no worker to start"),
        (["worker", "tcp://127.0.0.1:1", f"--cluster-ca={__file__}"], "must be tls://"),
        (
            [
                "worker",
                "tls://127.0.0.1:1",
                f"--cluster-ca={__file__}",
                f"--cluster-cert={__file__}",
            ],
            "certificates cannot be used",
        ),
    ],
)
def test_bad_flags(arguments, message, tmp_path):
    result = command(
        *arguments, env={"NDWIRE_LISTEN": "127.0.0.1:0", "NDWIRE_DATA_DIR": str(tmp_path)}
    )
    assert (result.returncode, message in result.stderr.splitlines()[-1]) == (1, True), (
        result.stderr
    )
    assert "Traceback" not in result.stderr
