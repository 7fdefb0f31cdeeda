"""An admin lists and deletes what fills a tenant's disk."""

import json
import random

import numpy as np
import pytest

import ndwire
from support.servers import Server, command, eventually
from support.tenants import as_tenant

MIB = 1 << 20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("disk")
    (folder / "tokens").write_text("ada:ada-secret\nbob:bob-secret\nroot:root-secret:admin\n")
    with Server(folder, f"--tokens={folder / 'tokens'}", token="root-secret") as server:
        yield server


@pytest.fixture
def admin(server):
    admin = server.client.admin
    yield admin
    for tenant in ("ada", "bob"):
        for item in admin.disk(tenant, limit=1000).items:
            admin.delete(tenant, item.kind, item.name, version=item.version)
        assert admin.disk(tenant).used_bytes == 0


@pytest.fixture
def ada(server, admin):
    with as_tenant(server, "ada") as client:
        yield client


@pytest.fixture
def bob(server, admin):
    with as_tenant(server, "bob") as client:
        yield client


def block(mib, value=1):
    return np.full(mib * MIB, value, "i1")


def sizes(admin, tenant="ada"):
    """Each item's size and own size in MiB, after a check that the sizes add up."""
    page = admin.disk(tenant)
    (used,) = [each.disk_bytes for each in admin.usage(days=1) if each.name == tenant]
    assert sum(each.size_bytes for each in page.items) == page.used_bytes == used
    return {
        (each.kind, each.version or each.label or each.name): (
            each.size_bytes // MIB,
            each.own_bytes // MIB,
        )
        for each in page.items
    }


def test_shared_bytes_are_divided_and_freed_with_their_last_holder(admin, ada, bob):
    ada.tensors.put("w", block(3))
    bob.tensors.put("w", block(1))
    w = ada.tensors.get("w")
    for scale in (1, 2):
        ada.functions.publish("f", lambda x, scale=scale: x * w * scale, (np.int8(1),))
    job = ada.jobs.submit("negative", [block(2)], name="mine").wait(progress=False)
    assert sizes(admin) == {
        ("job", "mine"): (2, 2),
        ("tensor", "w"): (1, 0),
        ("function", 1): (1, 0),
        ("function", 2): (1, 0),
    }
    admin.delete("ada", "function", "f", version=1)
    admin.delete("ada", "job", job.id)
    assert sizes(admin) == {("tensor", "w"): (1, 0), ("function", 2): (1, 0)}
    admin.delete("ada", "function", "f")
    assert sizes(admin) == {("tensor", "w"): (3, 3)}
    admin.delete("ada", "tensor", "w")
    assert sizes(admin) == {("session", "ada"): (3, 3)}
    admin.delete("ada", "session", admin.disk("ada").items[0].name)
    assert (sizes(admin), sizes(admin, "bob")) == ({}, {("tensor", "w"): (1, 1)})
    assert (ada.tensors.list(), ada.functions.list(), ada.jobs.list()) == ([], [], [])


def test_appended_rows_count_once(admin, ada):
    ada.tensors.put("old", block(2))
    held = ada.tensors.get("old")
    ada.tensors.put("new", held)
    ada.tensors.append("new", block(3))
    assert sizes(admin) == {("tensor", "new"): (4, 3), ("tensor", "old"): (1, 0)}
    admin.delete("ada", "tensor", "old")
    assert sizes(admin) == {("tensor", "new"): (5, 5)}
    admin.delete("ada", "tensor", "new")
    assert sizes(admin) == {("session", "ada"): (2, 2)}
    del held
    eventually(lambda: not admin.disk("ada").items)


def test_a_reader_holds_an_old_value_until_the_admin_deletes_the_name(admin, ada, bob, server):
    ada.tensors.put("a b\n", block(2))
    ada.tensors.share("a b\n", "bob")
    held = bob.tensors.get("ada/a b\n")
    ada.tensors.put("a b\n", block(1, 2))
    assert sizes(admin) == {("session", "bob"): (2, 2), ("tensor", "a b\n"): (1, 1)}
    with pytest.raises(ndwire.NotFound, match="'bob' has no tensor"):
        admin.delete("bob", "tensor", "ada/a b\n")
    session = admin.disk("ada").items[0].name
    with pytest.raises(ndwire.NotFound, match="'root' has no session"):
        admin.delete("root", "session", session)
    admin.delete("ada", "tensor", "a b\n")
    assert sizes(admin) == {}
    with pytest.raises(ndwire.NotFound, match="no longer shares"):
        held.numpy()
    assert 'name=root of=ada tensor="a b\\n"' in server.log


def test_pages_come_largest_first_and_skip_nothing_as_items_are_deleted(admin, ada):
    rng = random.Random(0)
    expected = sorted((-rng.randrange(5), f"t{index}") for index in range(20))
    for size, name in rng.sample(expected, len(expected)):
        ada.tensors.put(name, np.ones(-size, "i1"))
    found, token = [], None
    for later in (13, 6, 0):
        page = admin.disk("ada", limit=7, page=token)
        found += [(-each.size_bytes, each.name) for each in page.items]
        rest = -sum(size for size, _ in expected[len(found) :])
        assert (page.later_items, page.later_bytes) == (later, rest)
        admin.delete("ada", "tensor", page.items[-1].name)
        token = page.next_page
    assert (found, token) == (expected, None)


def test_only_an_admin_may_and_bad_input_deletes_nothing(admin, ada):
    ada.tensors.put("w", [1])
    ada.functions.publish("f", lambda x: -x, (1.0,))
    job = ada.jobs.submit("negative", [1]).wait(progress=False)
    for action in (
        lambda: ada.admin.usage(days=1),
        lambda: ada.admin.disk("ada"),
        lambda: ada.admin.delete("ada", "tensor", "w"),
    ):
        with pytest.raises(ndwire.PermissionDenied):
            action()
    for item, version, failure in (
        (("bob", "job", job.id), None, "no job"),
        (("ada", "function", "f"), 2, "no function 'f' of version 2"),
        (("bob", "function", "ada/f"), None, "no function"),
        (("ada", "session", "x"), None, "no session"),
        (("ada", "tensor", "w"), 1, "has no versions"),
        (("ada", "tensors", "w"), None, "unknown kind"),
        (("ada", "other", ""), None, "work under way"),
        (("", "job", job.id), None, "a tenant's name"),
    ):
        with pytest.raises(ndwire.Error, match=failure):
            admin.delete(*item, version=version)
    for token in ("x", "é", "WzFd"):
        with pytest.raises(ndwire.InvalidArgument, match="page token"):
            admin.disk("ada", page=token)
    assert len(sizes(admin)) == 3


def test_the_commands_list_and_delete(server, ada):
    flags = f"--address={server.address}", "--token=root-secret"
    ada.tensors.put("small", [1])
    ada.tensors.put("large\x1b", block(1))
    _, row, _, _, more = command("admin", "disk", "ada", "--limit=1", *flags).stdout.splitlines()
    assert row.split()[:6] == ["1", "MiB", "1", "MiB", "tensor", "large\\x1b"]
    assert more.startswith("For 1 more, of 8 B, add --page ")
    rest = json.loads(command("admin", "disk", "ada", *more.split()[-2:], "--json", *flags).stdout)
    assert [each["name"] for each in rest["items"]] == ["small"]
    assert command("admin", "delete", "ada", "tensor", "large\x1b", *flags).returncode == 0
    assert [each.name for each in ada.tensors.list()] == ["small"]
