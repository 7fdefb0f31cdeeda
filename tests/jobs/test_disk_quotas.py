"""Each tenant's limit on the disk, and the count of its use that the limit goes by."""

import numpy as np
import pytest

import ndwire
from ndwire.ops.spec import Spec
from ndwire_server.base.quotas import Quotas
from ndwire_server.jobs import store as job_store
from ndwire_server.storage.blob_files import BlobFiles
from ndwire_server.storage.disk import HEADROOM
from support.stores import BATCH, LARGE, Store


@pytest.fixture
def limited(tmp_path):
    """A store in which ada may have 1000 bytes."""
    (tmp_path / "quotas.toml").write_text("[tenants.ada]\ndisk = 1000\n")
    with Store(tmp_path / "data", quotas=Quotas(tmp_path / "quotas.toml")) as store:
        yield store


def refusal(action, *arguments):
    with pytest.raises(ndwire.ResourceExhausted) as caught:
        action(*arguments)
    return f"{caught.value.reason}: {caught.value}"


def assert_use(store, **expected):
    assert (store.blobs.used_by_tenant(), store.blobs.used) == (expected, sum(expected.values()))


def test_a_tenants_limit_refuses_only_its_own_writes(limited):
    limited.put("w", bytes(1000), "ada")
    one = np.ones(1, "i1")
    for write in (
        lambda: limited.put("v", b"1", "ada"),
        lambda: limited.submit("job", tenant="ada"),
        lambda: limited.blobs.spool(one, "ada"),
        lambda: limited.blobs.spool_pieces(Spec(one.dtype, one.shape), [one], "ada"),
    ):
        words = "DISK_LIMIT", "tenant 'ada', 1000 B", "delete jobs or tensors", "--quotas"
        assert all(each in refusal(write) for each in words)
    limited.put("w", bytes(LARGE), "bob")
    assert_use(limited, ada=1000, bob=LARGE)
    assert limited.names.delete("ada", "w")
    limited.put("v", bytes(1000), "ada")


@pytest.mark.parametrize("bound", ["--disk-limit", "the disk"])
@pytest.mark.parametrize("tenants", [["ada"], ["ada", "bob"]])
def test_with_no_limit_set_only_a_shared_server_keeps_room_for_others(
    tmp_path, monkeypatch, bound, tenants
):
    (quotas := Quotas()).set_tenants(tenants)
    with Store(tmp_path, limit=1600 if bound == "--disk-limit" else None, quotas=quotas) as store:
        if bound == "the disk":
            free = HEADROOM - store.database.reserved_bytes + 1600
            monkeypatch.setattr(BlobFiles, "free_bytes", lambda _: free - store.blobs.used)
        if len(tenants) == 1:
            store.put("w", bytes(1600), "ada")
            assert "tenant" not in refusal(store.put, "v", b"1", "ada")
        else:
            store.put("w", bytes(1000), "ada")
            store.put("v", bytes(200), "ada")
            assert "left for other tenants" in refusal(store.put, "u", b"1", "ada")
            assert "tenant 'bob', 300 B" in refusal(store.put, "w", bytes(301), "bob")
            store.put("w", bytes(300), "bob")


def test_a_tenant_over_a_lowered_limit_can_still_cancel_and_delete(tmp_path):
    (path := tmp_path / "quotas.toml").write_text("")
    with Store(tmp_path / "data", quotas=(quotas := Quotas(path))) as store:
        store.put("w", bytes(LARGE), "ada")
        job = store.submit("job", [bytes(LARGE)], tenant="ada")
        path.write_text("[default]\ndisk = 1\n")
        quotas.refresh(even_if_unchanged=True)
        assert "DISK_LIMIT" in refusal(store.put, "v", b"1", "ada")
        store.job_store.cancel("ada", job.id)
        store.job_store.delete("ada", job.id)
        store.names.delete("ada", "w")
        assert_use(store)


def test_use_follows_names_jobs_and_blobs_with_no_row(tmp_path):
    with Store(tmp_path) as store:
        store.put("w", bytes(LARGE), "ada")
        store.put("w", bytes(7), "bob")
        held = store.names.find("ada", "w")[1]
        store.put("w", bytes(5), "ada")
        assert_use(store, ada=LARGE + 5, bob=7)
        store.names.save("ada", "back", held)
        store.names.save("ada", "twice", held)
        job = store.submit("job", [held, bytes(20)], tenant="ada")
        del held
        unsaved = store.blobs.write(bytes(100), "bob")
        assert_use(store, ada=LARGE + 25 + len(BATCH), bob=107)
        del unsaved
        assert_use(store, ada=LARGE + 25 + len(BATCH), bob=7)
    with Store(tmp_path) as store:
        assert_use(store, ada=LARGE + 25 + len(BATCH), bob=7)
        store.names.delete("ada", "back")
        store.names.delete("ada", "twice")
        store.complete(store.queue.claim(), bytes(30))
        assert_use(store, ada=35, bob=7)
        store.job_store.delete("ada", job.id)
        assert_use(store, ada=5, bob=7)


def test_a_write_that_fails_gives_its_claim_back_at_once(limited):
    def parts():
        yield np.ones(1, "u1")
        raise ndwire.Cancelled("it was cancelled")

    with pytest.raises(ndwire.Cancelled) as caught:
        limited.blobs.spool_pieces(Spec(np.dtype("u1"), (900,)), parts(), "ada")
    assert caught.traceback
    assert_use(limited)
    assert not limited.database.blob_store.keys()


def test_a_spooled_blob_counts_against_the_tenant_that_saves_it(limited):
    blobs = limited.blobs
    first, second = (blobs.sync(blobs.spool(np.ones(600, "i1"), "")) for _ in range(2))
    limited.names.save("ada", "w", first)
    assert "tenant 'ada'" in refusal(limited.names.save, "ada", "v", second)
    assert (blobs.used_by_tenant(), blobs.used) == ({"ada": 600}, 1200)
    limited.names.delete("ada", "w")
    del first
    limited.names.save("ada", "v", second)
    assert_use(limited, ada=600)


@pytest.mark.parametrize("end", ["cancel", "delete"])
@pytest.mark.parametrize("purges_first", [False, True])
def test_use_stays_right_when_a_crash_interrupts_a_purge(tmp_path, monkeypatch, end, purges_first):
    monkeypatch.setattr(job_store, "_PURGE_BLOBS", 1)
    with Store(tmp_path) as store:
        store.put("stays", bytes(3), "ada")
        store.put("w", bytes(100), "ada")
        inputs = [bytes(10), bytes(20), store.names.find("ada", "w")[1]]
        job = store.submit("job", inputs, tenant="ada")
        monkeypatch.setattr(store.job_store, "_purge", lambda: None)
        getattr(store.job_store, end)("ada", job.id)
    with Store(tmp_path) as store:
        assert store.blobs.used > 103
        steps = [lambda: store.names.delete("ada", "w"), lambda: store.job_store.expire(1e9, 1e9)]
        for step in reversed(steps) if purges_first else steps:
            step()
        assert_use(store, ada=3)


def test_a_job_at_its_tenants_limit_is_held_up_while_others_go_on(limited):
    queue = limited.queue
    limited.put("w", bytes(900), "ada")
    job = limited.submit("held", tenant="ada")
    unit = queue.claim()
    with pytest.raises(ndwire.ResourceExhausted) as caught:
        limited.complete(unit, bytes(200))
    queue.put_back(unit, caught.value)
    other = limited.submit("other", tenant="bob")
    limited.complete(queue.claim(), bytes(200))
    assert limited.job_store.get("bob", other.id).state == "succeeded"
    assert queue.status(job).obstacle.reason == "DISK_LIMIT"
    limited.names.delete("ada", "w")
    queue.retry_now()
    limited.complete(queue.claim(), bytes(200))
    assert limited.job_store.get("ada", job.id).state == "succeeded"
