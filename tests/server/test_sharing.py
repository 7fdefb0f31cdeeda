"""Functions and named tensors that one tenant shares with others."""

import asyncio
import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ndwire
from ndwire.v1 import store_pb2
from support.raw_functions import RawFunctions
from support.servers import Server, array, command, eventually, fails
from support.tenants import as_tenant, token_flag

W, X = np.arange(6, dtype="f4").reshape(3, 2), np.float32([1, 0, 2])
LARGE = np.ones((3, 100_000), "f4")
NO_FUNCTION, NO_TENSOR = ("NOT_FOUND", "NO_SUCH_FUNCTION"), ("NOT_FOUND", "NO_SUCH_TENSOR")
REVOKED = "NOT_FOUND", "NO_SUCH_HANDLE", "no longer shares"
NAMES = "ada", "bob", "eve"


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharing")
    with Server(folder, token_flag(folder, NAMES), token="ada-secret") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def tenants(shared_server):
    everyone = [RawFunctions(shared_server, name) for name in NAMES]
    yield everyone
    for each in everyone:
        for name in each.names():
            each.delete(name)
        for name in tensor_names(each):
            each.delete_tensor(name)
        each.raw.channel.close()
    # Nothing that a reader still holds takes up the owner's space.
    eventually(lambda: disk_used(shared_server) == 0)


def tensor_names(tenant, **fields):
    listed = tenant.store.ListTensors(store_pb2.ListTensorsRequest(**fields))
    return [each.name for each in listed.tensors]


def disk_used(server):
    return server.client.info().disk_used_bytes


def test_a_function_is_shared_with_some_or_all_and_revoked_at_once(tenants):
    ada, bob, eve = tenants
    uses = (
        lambda x, **version: x.y("ada/f", X, **version),
        lambda x, **version: x.get("ada/f", **version),
        lambda x, **version: x.expand("ada/f", {"x": X}, session_id=x.raw.open(), **version),
    )

    def assert_hidden(tenant):
        assert tenant.names() == []
        for use in uses:
            for version in (0, 1, 9):
                with fails(*NO_FUNCTION, "no function is published as 'ada/f'"):
                    use(tenant, version=version)

    assert_hidden(bob)
    ada.publish_affine("f", W)
    assert_array_equal(ada.y("ada/f", X), X @ W)
    assert_hidden(bob)
    ada.share("f", "bob")
    for _ in range(3):
        assert_array_equal(bob.y("ada/f", X), X @ W)
    assert_hidden(eve)
    assert (bob.names(), ada.names()) == (["ada/f"], ["f"])
    assert ada.get("f").shared_with.tenants == ["bob"]
    assert not bob.get("ada/f").HasField("shared_with")
    with fails(*NO_FUNCTION):
        bob.y("f", X)

    ada.publish_affine("f", 2 * W)
    ada.share("f", "*")
    assert_array_equal(eve.y("ada/f", X), 2 * X @ W)
    assert_array_equal(eve.y("ada/f", X, version=1), X @ W)
    assert (eve.names(), ada.names()) == (["ada/f"], ["f"])
    ada.share("f")
    assert_hidden(bob)
    assert_hidden(eve)


def test_a_reader_changes_nothing(shared_server, tenants):
    ada, bob, eve = tenants
    ada.publish_affine("f", W)
    ada.save("w", W)
    ada.share("f", "bob")
    ada.share_tensor("w", "bob")
    assert not bob.delete("ada/f")
    assert not bob.delete_tensor("ada/w")
    with as_tenant(shared_server, "bob") as client:
        for remove, name in ((client.functions.delete, "ada/f"), (client.tensors.delete, "ada/w")):
            with pytest.raises(ndwire.NotFound, match=name):
                remove(name)
    with fails(*NO_FUNCTION):
        bob.share("ada/f", "eve")
    with fails(*NO_TENSOR):
        bob.share_tensor("ada/w", "eve")
    with fails("INVALID_ARGUMENT", "BAD_ARGUMENT"):
        bob.publish_affine("ada/f", -W)
    bob.publish_affine("f", -W)
    assert_array_equal(bob.y("ada/f", X), X @ W)
    assert_array_equal(bob.read("ada/w"), W)
    assert eve.names() == tensor_names(eve, shared=True) == []


def test_ones_own_name_wins_over_a_shared_one(tenants):
    ada, bob, _ = tenants
    ada.save("a/w", W)
    ada.share_tensor("a/w", "*")
    assert bob.tensor("ada/a/w").tensor.name == "ada/a/w"
    assert not bob.tensor("ada/a/w").tensor.HasField("shared_with")
    assert (tensor_names(bob), tensor_names(bob, shared=True)) == ([], ["ada/a/w"])
    bob.save("ada/a/w", X)
    assert_array_equal(bob.read("ada/a/w"), X)
    assert_array_equal(ada.read("a/w"), W)
    assert bob.delete_tensor("ada/a/w")
    assert_array_equal(bob.read("ada/a/w"), W)


def test_a_share_follows_new_values_and_ends_with_its_name(tenants):
    ada, bob, _ = tenants
    ada.save("w", W)
    ada.publish_affine("f", W)
    ada.share_tensor("w", "bob")
    ada.share("f", "bob")
    ada.save("w", -W)
    negated = bob.raw.call("negative", inputs={"x": {"stored": "ada/w"}})
    assert_array_equal(array(negated.outputs["out"]), W)
    ada.delete_tensor("w")
    ada.delete("f", ada.get("f").version)
    ada.save("w", W)
    ada.publish_affine("f", W)
    with fails(*NO_TENSOR, "no tensor is stored as 'ada/w'"):
        bob.read("ada/w")
    with fails(*NO_FUNCTION):
        bob.get("ada/f")


@pytest.mark.parametrize("how", ["revoked", "deleted"])
def test_a_readers_handles_end_with_the_sharing(tenants, how):
    ada, bob, eve = tenants
    ada.save("w", LARGE)
    ada.publish_affine("f", "w", size=3)
    ada.share_tensor("w", "*")
    ada.share("f", "*")

    def handles(tenant, prefix):
        session = tenant.raw.open()
        expansion = tenant.expand(f"{prefix}f", {"x": X}, session_id=session)
        named = tenant.tensor(f"{prefix}w", session_id=session)
        return session, [named.handle, expansion.tensors["w"].handle]

    (session, own), (_, lost), (_, kept) = (
        handles(ada, ""),
        handles(bob, "ada/"),
        handles(eve, "ada/"),
    )
    assert_array_equal(bob.raw.download(lost[0]), LARGE)
    if how == "revoked":
        ada.share_tensor("w", "eve")
        ada.share("f", "eve")
    else:
        ada.delete_tensor("w")
        ada.delete("f")
    for handle in lost:
        with fails(*REVOKED):
            bob.raw.download(handle)
        with fails(*REVOKED):
            bob.save("copy", handle)
    for handle in kept * (how == "revoked"):
        assert_array_equal(eve.raw.download(handle), LARGE)
    for handle in own:
        assert_array_equal(ada.raw.download(handle), LARGE)
    ada.raw.close(session)


def test_a_reader_cannot_keep_a_deleted_version_on_its_owners_disk(shared_server, tenants):
    ada, bob, _ = tenants
    old, new = (ada.publish_affine("f", w) for w in (LARGE, 2 * LARGE))
    ada.share("f", "bob")
    session = bob.raw.open()
    lost, kept = (
        bob.expand("ada/f", {"x": X}, session_id=session, version=x.version).tensors["w"].handle
        for x in (old, new)
    )
    ada.delete("f", old.version)
    with fails(*REVOKED):
        bob.raw.download(lost)
    assert_array_equal(bob.raw.download(kept), 2 * LARGE)
    eventually(lambda: disk_used(shared_server) == new.size_bytes)


def test_publishing_the_same_function_again_takes_space_for_its_graph(shared_server, tenants):
    used = []
    for _ in range(2):
        size = tenants[0].publish_affine("f", LARGE).size_bytes
        used.append(disk_used(shared_server))
    assert used == [size, 2 * size - LARGE.nbytes]


def test_a_function_names_the_cause_when_given_another_tenants_array(shared_server, tenants):
    tenants[0].publish_affine("f", W)
    with as_tenant(shared_server, "bob") as bob:
        x = bob.put(X)
        with pytest.raises(ndwire.InvalidArgument, match="different clients"):
            shared_server.client.functions.get("f")(x)
        assert_array_equal(x.numpy(), X)


def test_what_a_reader_keeps_is_its_own_copy(shared_server, tenants):
    ada, bob, _ = tenants
    ada.save("w", LARGE)
    ada.share_tensor("w", "bob")
    bob.save("mine", "ada/w")
    assert disk_used(shared_server) == 2 * LARGE.nbytes
    size = bob.publish_affine("f", "ada/w", size=3).size_bytes
    ada.delete_tensor("w")
    eventually(lambda: disk_used(shared_server) == LARGE.nbytes + size)
    assert_array_equal(bob.read("mine"), LARGE)
    assert_array_equal(bob.y("f", X), X @ LARGE)


def test_lists_of_shared_things_come_in_pages(tenants):
    ada, bob, eve = tenants
    for owner, name, reader in (
        (ada, "b", "*"),
        (eve, "a", "bob"),
        (ada, "c", "bob"),
        (bob, "b", "*"),
    ):
        owner.publish_affine(name, W)
        owner.save(name, W)
        owner.share(name, reader, "bob")
        owner.share_tensor(name, reader, "bob")
    functions, tensors = [""], [""]
    for _ in range(4):
        functions += [x.name for x in bob.list(page_size=1, page_token=functions[-1]).functions]
        tensors += tensor_names(bob, shared=True, page_size=1, page_token=tensors[-1])
    assert functions[1:] == ["ada/b", "ada/c", "b", "eve/a"]
    assert tensors[1:] == ["ada/b", "ada/c", "eve/a"]
    assert tensor_names(bob, shared=True, prefix="e") == ["eve/a"]


@pytest.mark.parametrize("audience", [[""], ["x" * 1025], map(str, range(1001)), ["x" * 999] * 40])
def test_a_bad_audience_leaves_the_old_one(tenants, audience):
    ada, bob, _ = tenants
    ada.save("w", W)
    ada.share_tensor("w", "bob")
    with fails("INVALID_ARGUMENT", "BAD_ARGUMENT"):
        ada.share_tensor("w", *audience)
    assert_array_equal(bob.read("ada/w"), W)


@pytest.mark.usefixtures("tenants")
def test_the_sdk_and_the_command_share_tensors(shared_server):
    server, tensors = shared_server, shared_server.client.tensors
    flags = {name: (f"--address={server.address}", f"--token={name}-secret") for name in NAMES}

    async def share():
        async with ndwire.aio.connect(server.address, token="ada-secret") as client:
            await client.tensors.share("w", ["eve", "bob"])

    tensors.put("w", W)
    with pytest.raises(ndwire.NotFound):
        tensors.share("nothing", "bob")
    with as_tenant(server, "bob") as bob:
        tensors.share("w", "bob")
        w = bob.tensors.get("ada/w")
        doubled = (w + w).wait()
        job = bob.jobs.submit("matmul", [X], shared={"y": "ada/w"}).wait(progress=False)
        tensors.share("w", [])
        with pytest.raises(ndwire.NotFound, match="no longer shares"):
            (w * 3).numpy()
        assert_array_equal(doubled.numpy(), 2 * W)
        assert_array_equal(next(iter(job.results())).value, X @ W)
        job.delete()
        assert bob.tensors.list(shared=True) == []
    asyncio.run(share())
    assert tensors.put("w", W).shared_with == ("bob", "eve")
    assert command("tensor", "share", "w", "*", *flags["ada"]).returncode == 0
    assert command("tensor", "list", *flags["ada"]).stdout.split()[-1] == "*"
    (listed,) = json.loads(command("tensor", "list", "--shared", "--json", *flags["eve"]).stdout)
    assert listed["name"] == "ada/w"
    assert command("tensor", "share", "w", *flags["ada"]).returncode == 0
    assert tensors.list()[0].shared_with == ()
