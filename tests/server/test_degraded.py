"""A server says why it is degraded, alike in each place, until the cause has ended."""

import json
import resource
import sys
from datetime import UTC, datetime, timedelta

import numpy as np
import psutil
import pytest
import trustme

import ndwire
from support.servers import command, eventually

MIB = 1 << 20


def shown(server, **headers):
    return json.loads(server.get("/_dashboard/snapshot", **headers)[1])["problems"]


def gauged(server):
    return {key[1] for key, value in server.metrics().items() if key[0] == "degraded" and value}


def await_causes(server, *causes):
    eventually(lambda: set(server.client.info().problems) == set(causes))
    assert gauged(server) == set(causes)
    assert len(shown(server)) == len(causes)
    assert server.get("/healthz") == (200, "ok\n")


def test_limits_that_are_reached(serve, tmp_path):
    (tmp_path / "tokens").write_text("ada:ada-secret\n")
    (quotas := tmp_path / "quotas").write_text("")
    flags = "--disk-limit=4MiB", "--memory-limit=16MiB", "--max-sessions=2", f"--quotas={quotas}"
    server = serve(*flags, f"--tokens={tmp_path / 'tokens'}", token="ada-secret")
    client = server.client
    await_causes(server)

    client.tensors.put("w", np.ones(4 * MIB - 1000, "uint8"))
    await_causes(server, "disk_limit")
    status = command("status", f"--address={server.address}", "--token=ada-secret")
    assert status.returncode == 0
    assert "degraded: disk_limit" in status.stdout
    assert "of 4 MiB is in use" in status.stdout
    assert shown(server)[0]["detail"] is None
    assert "of 4 MiB" in shown(server, Authorization="Bearer ada-secret")[0]["detail"]
    client.tensors.delete("w")
    await_causes(server)

    client.tensors.put("w", np.ones(MIB, "uint8"))
    quotas.write_text('[tenants.ada]\ndisk = "1MiB"\n')
    await_causes(server, "tenant_disk_limit")
    assert "ada" not in json.dumps(shown(server)) + str(client.info().problems)
    quotas.write_text('[tenants.ada]\ndisk = "2MiB"\n')
    await_causes(server)

    job = client.jobs.submit("broadcast_to", [np.ones(1)], attrs={"shape": [MIB // 4]})
    await_causes(server, "jobs_held_up")
    assert "DISK_LIMIT" in client.info().problems["jobs_held_up"]
    job.cancel()
    await_causes(server)

    sessions = [server.raw.open() for _ in range(2 - client.info().sessions)]
    await_causes(server, "sessions_full")
    server.raw.upload(sessions[0], np.ones(16 * MIB - 1000, "uint8"))
    await_causes(server, "sessions_full", "memory_full")
    server.raw.close(sessions[0])
    await_causes(server)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_data_directory_that_cannot_be_written(serve):
    server = serve()
    client, process = server.client, psutil.Process(server.process.pid)
    client.tensors.put("w", [1])
    process.rlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
    with pytest.raises(ndwire.Error, match="data directory"):
        client.tensors.put("w", [2])
    await_causes(server, "disk_failed")
    process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    await_causes(server)

    (server.data / "blobs").rename(server.data / "aside")
    await_causes(server, "disk_failed")
    (server.data / "aside").rename(server.data / "blobs")
    await_causes(server)
    assert client.tensors.get("w").tolist() == [1]
    assert not list((server.data / "blobs").iterdir())


def test_a_certificate_that_has_expired(serve, tmp_path):
    ca, pem, now = trustme.CA(), tmp_path / "server.pem", datetime.now(UTC)

    def issue(days):
        times = {"not_before": now - timedelta(9), "not_after": now + timedelta(days)}
        ca.issue_cert("127.0.0.1", **times).private_key_and_cert_chain_pem.write_to_path(pem)

    issue(-1)
    server = serve(f"--tls-cert={pem}", f"--tls-key={pem}")
    assert gauged(server) == {"certificate_expired"}
    issue(1)
    eventually(lambda: not gauged(server))
