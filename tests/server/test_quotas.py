"""What one tenant may take of the queue, the sessions, the memory and the disk."""

import numpy as np
import pytest

import ndwire
from ndwire_server.base.quotas import Quota, Quotas
from support.servers import Raw, command, eventually, fails
from support.tenants import as_tenant, endless_calls, token_flag

FILE = """\
[default]
memory = "64MiB"
sessions = 2

[tenants.ada]
weight = 3
memory = "8MiB"
disk = "1MiB"
queue = 1
"""


@pytest.fixture
def quotas(tmp_path):
    (path := tmp_path / "quotas.toml").write_text(FILE)
    return path


@pytest.fixture
def server(serve, tmp_path, quotas):
    return serve(token_flag(tmp_path), f"--quotas={quotas}", token="bob-secret")


def raw(server, name):
    return Raw(server.address, f"{name}-secret")


def open_until_refused(caller):
    opened = []
    with fails("RESOURCE_EXHAUSTED", "SERVER_BUSY", "sessions are open"):
        for _ in range(100):
            opened.append(caller.open())
    return opened


def test_each_limit_binds_its_own_tenant_alone(server):
    large = np.ones(2 << 20)
    with as_tenant(server, "ada") as ada:
        assert ada.info().limits["memory_per_name_bytes"] == 8 << 20
        with pytest.raises(ndwire.ResourceExhausted, match="--quotas"):
            ada.call("negative", large)
        with pytest.raises(ndwire.ResourceExhausted, match="disk"):
            ada.tensors.put("w", large[: 1 << 18])
    assert server.client.call("negative", large).sum() == -large.size
    server.client.tensors.put("w", large[: 1 << 18])
    with endless_calls(server, "ada", 1):
        eventually(lambda: server.worker().active == 1)
        with fails("RESOURCE_EXHAUSTED", "SERVER_BUSY", "1 of this tenant's"):
            raw(server, "ada").call("negative", {"x": 1})
        assert server.raw.call("negative", {"x": 1}).outputs


def test_a_change_takes_effect_and_a_faulty_one_does_not(server, quotas):
    assert len(open_until_refused(ada := raw(server, "ada"))) == 2
    quotas.write_text(FILE + "sessions = 5\n[tenants.bbo]\n")
    eventually(lambda: "names the tenant 'bbo', which has no token" in server.log)
    assert len(open_until_refused(ada)) == 3
    quotas.write_text(FILE + "sesions = 50\n")
    eventually(lambda: "the last quotas stay in force" in server.log)
    assert open_until_refused(ada) == []
    assert len(open_until_refused(server.raw)) == 2


def test_with_no_file_a_tenant_leaves_room_for_the_next(serve, tmp_path):
    flags = token_flag(tmp_path, ["ada", "bob", "eve"]), "--max-sessions=16", "--queue-depth=8"
    server = serve(*flags, token="bob-secret")
    ada = raw(server, "ada")
    first = open_until_refused(ada)
    assert [len(first), len(open_until_refused(raw(server, "eve")))] == [12, 3]
    assert server.raw.open()
    ada.close(first.pop())
    assert len(open_until_refused(server.raw)) == 0
    with endless_calls(server, "ada", 12):
        eventually(lambda: server.worker().active == 6)
        with fails("RESOURCE_EXHAUSTED", "SERVER_BUSY"):
            ada.call("negative", {"x": 1})
        assert server.raw.call("negative", {"x": 1}).outputs


def test_the_only_tenant_may_take_everything(serve, tmp_path):
    flags = token_flag(tmp_path, ["ada"]), "--max-sessions=16", "--queue-depth=8"
    server = serve(*flags, token="ada-secret")
    with endless_calls(server, "ada", 8):
        eventually(lambda: server.worker().active == 8)
    assert len(open_until_refused(server.raw)) == 16
    # A tenant that is added later is not locked out by that.
    token_flag(tmp_path, ["ada", "bob"])
    eventually(lambda: "and has 2 tokens" in server.log)
    assert raw(server, "bob").open()


@pytest.mark.parametrize(
    "saved", [FILE, "\ufeff" + FILE, FILE.replace("\n", "\r\n"), FILE.replace("\n", "  # why\n")]
)
def test_a_tenant_takes_the_default_for_what_it_leaves_out(quotas, saved):
    quotas.write_bytes(saved.encode())
    read = Quotas(quotas, memory=5)
    assert read.of("ada") == Quota(weight=3, memory=8 << 20, disk=1 << 20, sessions=2, queue=1)
    assert read.of("bob") == Quota(memory=64 << 20, sessions=2)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("weight = 2", r"'weight' belongs under \[default\]"),
        ("[ada]\nweight = 2", r"'ada' belongs under .* \[tenants.NAME\]"),
        ("[tenants]\nada = 2", "tenant 'ada': it must be a table"),
        ("[default]\nwieght = 2", "'wieght'.*weight"),
        ("[default]\nweight = 0", "weight must be a number"),
        ("[default]\nweight = nan", "weight must be a number"),
        ("[default]\nsessions = true", "sessions must be a whole number"),
        ("[default]\nmemory = 8GiB", "a size has quotes"),
        ('[default]\ndisk = "lots"', "disk"),
    ],
)
def test_a_faulty_file_names_the_fault(quotas, text, why):
    quotas.write_text(text)
    with pytest.raises(ndwire.InvalidArgument, match=why):
        Quotas(quotas)


def test_a_faulty_file_stops_the_server_from_starting(quotas, tmp_path):
    quotas.write_text(FILE, "utf-16")
    done = command("serve", "--listen=127.0.0.1:0", f"--data-dir={tmp_path}", f"--quotas={quotas}")
    assert done.returncode
    assert "it is not UTF-8" in done.stderr
