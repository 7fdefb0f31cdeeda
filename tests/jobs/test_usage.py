"""Usage by tenant and day: what is counted, what lasts, and how it is shown."""

import json
import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pytest

import ndwire
from ndwire.v1 import admin_service_pb2_grpc, usage_pb2
from ndwire_server.base.ledger import Ledger, Usage
from ndwire_server.storage import daily_usage
from ndwire_server.storage.daily_usage import DailyUsage
from ndwire_server.storage.usage_table import TenantDay
from support.servers import SCRIPTS, Server, command, eventually, fails
from support.stores import Store, contents
from support.tenants import as_tenant

MIB = 1 << 20
DAY, NEXT_DAY = date(2020, 2, 28), date(2020, 2, 29)
TOKENS = "ada:ada-secret\nbob:bob-secret\neve:eve-secret\nroot:root-secret:admin\n"
QUOTAS = '[tenants.ada]\nweight = 3\nmemory = "1GiB"\ndisk = "64MiB"\nsessions = 5\nqueue = 7\n'
EARLIER = {
    TenantDay(DAY, "ada"): Usage(1.5, 20, 300, 4000, 5),
    TenantDay(DAY, "gone/\x1b"): Usage(0, 0, 1, 1, 1),
    TenantDay(NEXT_DAY, "ada"): Usage(2, 0.25, 1, 2, 3),
}


def start(folder, data, **options):
    (folder / "tokens").write_text(TOKENS)
    (folder / "quotas").write_text(QUOTAS)
    flags = f"--tokens={folder / 'tokens'}", f"--quotas={folder / 'quotas'}", "--http=off"
    return Server(folder, *flags, data=data, token="root-secret", **options)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("usage")
    with Store(folder / "data") as store, store.database.transaction():
        for key, usage in EARLIER.items():
            store.database.usage.add(key, usage)
    with start(folder, folder / "data") as server:
        yield server


def totals(server):
    return {each.name: each.total for each in server.client.admin.usage(days=2)}


def admin_usage(server, *flags):
    return command("admin", "usage", f"--address={server.address}", "--token=root-secret", *flags)


def test_work_is_counted_for_its_tenant_and_outlasts_a_stop_and_a_kill(tmp_path):
    with start(tmp_path, tmp_path / "data") as server:
        with as_tenant(server, "ada") as ada, as_tenant(server, "bob") as bob:
            ada.call("spectral_norm", np.eye(2), power_iters=1000)
            first = totals(server)
            bob.call("sum", np.ones(MIB, "i1"))
            bob.call("tile", np.ones(1, "i1"), repetitions=[2 * MIB])
        before = totals(server)
        assert before["ada"].cpu_seconds == first["ada"].cpu_seconds > 0.001
        assert before["bob"].cpu_seconds > first["bob"].cpu_seconds == 0
        assert (before["bob"].received_bytes // MIB, before["bob"].sent_bytes // MIB) == (1, 2)
        assert (before["ada"].received_bytes < 1000, before["ada"].gpu_seconds) == (True, 0)
        with as_tenant(server, "eve") as eve:
            for _ in range(10):
                eve.info()
        server.process.terminate()
        server.process.wait()
    with start(tmp_path, server.data, program=SCRIPTS / "quick_usage.py") as server:
        log = server.data / "ndwire.db-wal"
        with as_tenant(server, "bob") as bob:
            bob.call("tile", np.ones(1, "i1"), repetitions=[MIB])
        after, size = totals(server), log.stat().st_size
        server.client.info()
        eventually(lambda: log.stat().st_size > size)
        # This waits for the lock, and so for the write to end.
        totals(server)
    with Store(server.data) as killed:
        assert killed.database.usage.totals(DAY, date.max)["bob"].sent_bytes // MIB == 3
    assert (before["eve"].requests, after["eve"].requests // 10) == (0, 1)
    assert after["ada"].cpu_seconds == pytest.approx(before["ada"].cpu_seconds)
    assert after["bob"].sent_bytes // MIB == 3


@pytest.mark.parametrize(
    ("days", "expected"),
    [
        ({"since": DAY, "until": NEXT_DAY}, [DAY, NEXT_DAY]),
        ({"since": "2020-02-29"}, [NEXT_DAY]),
        ({"until": DAY}, [DAY]),
        ({"days": 1, "until": NEXT_DAY}, [NEXT_DAY]),
        ({"days": 3_000_000}, [DAY, NEXT_DAY]),
        ({"days": 30}, []),
    ],
)
def test_a_range_of_days_is_added_up(server, days, expected):
    names = {each.name: each for each in server.client.admin.usage(**days)}
    assert names.keys() == {"ada", "bob", "eve", "root", *["gone/\x1b"] * (DAY in expected)}
    assert [each.day for each in names["ada"].days] == expected
    total = sum((EARLIER[TenantDay(day, "ada")] for day in expected), Usage())
    assert Usage(**vars(names["ada"].total)) == total
    limits = {"memory_bytes": 1 << 30, "disk_bytes": 64 * MIB, "sessions": 5, "queue": 7}
    assert names["ada"].quota == ndwire.Quota(weight=3, disk_free_bytes=64 * MIB, **limits)
    assert (names["bob"].quota.weight, names["bob"].quota.disk_bytes) == (1, None)
    assert server.client.admin.usage() == []


def test_the_command_shows_totals_quotas_and_days(server):
    shown = admin_usage(server, "--days=2", f"--until={NEXT_DAY}", "--by-day").stdout
    lines = [" ".join(line.split()) for line in shown.splitlines()]
    assert lines[:2] == ["name memory disk sessions jobs", ""]
    assert "ada 3.500 20.250 301 B 3.908 KiB 8 3 1 GiB 64 MiB 64 MiB 5 7" in lines
    assert lines[-1] == "2020-02-29 ada 2.000 0.250 1 B 2 B 3"
    assert "\x1b" not in shown
    names = {each["name"]: each for each in json.loads(admin_usage(server, "--json").stdout)}
    assert (names["ada"]["days"], names["ada"]["quota"]["queue"]) == ([], 7)
    last = date.fromisoformat(names["root"]["days"][-1]["day"])
    assert datetime.now(UTC).date() - last <= timedelta(1)


@pytest.mark.parametrize(
    ("days", "problem"),
    [
        ({"days": 0}, "days"),
        ({"days": 1, "since": DAY}, "not both"),
        ({"since": "yesterday"}, "since must be a day"),
        ({"until": datetime.now(UTC)}, "until must be a day"),
        ({"since": NEXT_DAY, "until": DAY}, "is after the last"),
    ],
)
def test_a_bad_range_is_refused(server, days, problem):
    with pytest.raises(ndwire.InvalidArgument, match=problem):
        server.client.admin.usage(**days)


def test_pages_of_days_miss_and_repeat_nothing(server):
    stub = admin_service_pb2_grpc.AdminServiceStub(server.raw.channel)
    request, found = usage_pb2.ListDailyUsageRequest(page_size=1, last_day=str(NEXT_DAY)), []
    for _ in EARLIER:
        page = stub.ListDailyUsage(request)
        found += [(date.fromisoformat(each.day), each.tenant) for each in page.days]
        request.page_token = page.next_page_token
    assert (found, request.page_token) == (list(EARLIER), "")
    with fails("INVALID_ARGUMENT", "BAD_ARGUMENT", "page_token"):
        stub.ListDailyUsage(usage_pb2.ListDailyUsageRequest(page_token="x"))


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(daily_usage, "_WRITE_SECONDS", -1)
    monkeypatch.setattr(daily_usage, "today", lambda: DAY)
    with Store(tmp_path / "data") as store:
        store.ledger = Ledger()
        store.usage = DailyUsage(store.database, store.ledger)
        yield store


def rows(usage):
    return dict(usage.page(TenantDay(date.min, ""), date.max, 1000))


def test_what_was_written_outlasts_a_kill_and_a_recovery(store, tmp_path):
    other_server = DailyUsage(store.database, other_ledger := Ledger())
    for ledger, usage in [(store.ledger, store.usage), (other_ledger, other_server)] * 2:
        ledger.charge("ada", "cuda:0", 2)
        usage.tick()
    before = contents(store.database.path)
    store.usage.tick()
    assert contents(store.database.path) == before
    with Store(data := store.copy(tmp_path / "killed")) as killed:
        assert killed.database.usage.totals(DAY, DAY) == {"ada": Usage(0, 8)}
    with closing(sqlite3.connect(data / "ndwire.db", isolation_level=None)) as db:
        db.execute("INSERT INTO usage VALUES ('2020-02-28', 'bob', 'x', 0, 0, 0, 0)")
    with Store(data, recover=True) as recovered:
        assert recovered.database.usage.totals(DAY, DAY) == {"ada": Usage(0, 8)}


def test_a_full_disk_loses_nothing_and_midnight_starts_a_row(store, monkeypatch):
    store.ledger.charge("0", "cpu", 1)
    store.usage.tick()
    store.database.query("PRAGMA max_page_count = 1")
    tenants = ["0", *(f"{index:0200}" for index in range(100))]
    for tenant in tenants:
        store.ledger.charge(tenant, "cpu", 1)
    monkeypatch.setattr(daily_usage, "today", lambda: NEXT_DAY)
    store.usage.tick()
    store.ledger.charge("0", "cpu", 4)
    store.usage.tick()
    expected = {TenantDay(DAY, tenant): Usage(1) for tenant in tenants}
    expected |= {TenantDay(DAY, "0"): Usage(2), TenantDay(NEXT_DAY, "0"): Usage(4)}
    assert store.database.usage.totals(DAY, NEXT_DAY) == {"0": Usage(1)}
    assert (rows(store.usage), store.usage.totals(DAY, NEXT_DAY)["0"]) == (expected, Usage(6))
    store.database.query("PRAGMA max_page_count = 1000")
    store.usage.tick()
    assert rows(store.usage) == rows(DailyUsage(store.database, Ledger())) == expected
