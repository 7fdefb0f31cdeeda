"""Searching and paging jobs, their failures by reason, and what an admin may do with them."""

import json
import urllib.error
import urllib.request
from collections import Counter
from contextlib import suppress
from urllib.parse import urlencode

import numpy as np
import pytest

import ndwire
from ndwire_server.jobs import failure_summary
from ndwire_server.jobs.results import Results
from support.servers import Server, command
from support.sites import TOKENS
from support.stores import Store

NAMES = ["Straße", "100%", "a_b", "axb", 'it\'s \\ "so"', "nul\0ΦΩΣ", "Plain", *"uvwxyz" * 3]
MIXED = {"good": np.eye(2), "secret key": -np.eye(2), "flat": np.ones(3)}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """ada has a job for each of `NAMES`. Only bob may use the mount `out`."""
    folder = tmp_path_factory.mktemp("finding")
    (folder / "tokens").write_text(TOKENS)
    (folder / "out").mkdir()
    flags = f"--tokens={folder}/tokens", f"--mount-rw=out={folder}/out", "--mount-tenants=out=bob"
    with (
        Server(folder, *flags, token="root-secret") as server,
        ndwire.connect(server.address, token="ada-secret") as server.ada,
        ndwire.connect(server.address, token="bob-secret") as server.bob,
    ):
        for name in NAMES:
            server.ada.jobs.submit("exp", [], name=name)
        yield server


@pytest.fixture(scope="module")
def mixed(own):
    return own.bob.jobs.submit("cholesky", MIXED, output="out/mixed").wait(progress=False)


def ask(server, name, route, **query):
    """Asks as the page does, and returns the status with the JSON or the text."""
    request = urllib.request.Request(
        f"{server.http}/_dashboard/{route}?{urlencode(query)}",
        headers={"Authorization": f"Bearer {name}-secret", "Ndwire-Page": "1"},
        method="POST" if "/" in route else "GET",
    )
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return 200, json.load(reply)
    except urllib.error.HTTPError as refusal:
        with refusal:
            return refusal.status, refusal.read().decode()


def ended(server, name, **query):
    return ask(server, name, "jobs", **query)[1]["ended"]


@pytest.mark.parametrize("text", ["STRASSE", "%", "_", "'s \\ \"", "φως", "\0", "pLAI", "*"])
def test_a_search_is_literal_and_ignores_case(own, text):
    expected = [name for name in NAMES[::-1] if text.casefold() in name.casefold()]
    assert [job.name for job in own.client.admin.jobs(search=text)] == expected
    assert [job["name"] for job in ended(own, "ada", search=text)["jobs"]] == expected
    assert ended(own, "eve", search=text, tenant="ada")["jobs"] == []


def test_pages_cover_each_job_once_in_both_directions(own):
    pages = [ended(own, "ada")]
    while cursor := pages[-1]["next"]:
        pages.append(ended(own, "ada", ended=cursor))
    assert [job["name"] for page in pages for job in page["jobs"]] == NAMES[::-1]
    assert [ended(own, "ada", ended=page["previous"]) for page in pages[1:]] == pages[:-1]
    assert (len(pages), pages[0]["previous"]) == (3, None)
    for bad in ("x", "nan_1", f"1_{2**63}", "1_-1"):
        assert ask(own, "ada", "jobs", ended=bad)[0] == 400
    assert ask(own, "ada", "jobs", state="done")[0] == 400


def test_an_admin_lists_every_tenants_jobs(own, mixed):
    admin = own.client.admin
    everyone = [job.info for client in (own.bob, own.ada) for job in client.jobs.list()]
    assert (admin.jobs(), admin.jobs(limit=2)) == (everyone, everyone[:2])
    assert [job.name for job in admin.jobs("succeeded", tenant="ada")] == NAMES[::-1]
    assert admin.jobs("cancelled") == admin.jobs(tenant="eve") == []
    info = mixed.info
    assert (info.tenant, info.created < info.started < info.finished) == ("bob", True)
    with pytest.raises(ndwire.PermissionDenied):
        own.bob.admin.jobs()
    flags = f"--address={own.address}", "--token=root-secret", "--state=completed_with_failures"
    _, line = command("admin", "jobs", f"--search={mixed.id[:9]}", *flags).stdout.splitlines()
    assert line.split()[:5] == [mixed.id, "bob", "completed_with_failures", "3/3", "2"]


@pytest.mark.parametrize("route", ["job", "job/cancel", "job/retry"])
def test_another_tenants_job_is_like_one_that_does_not_exist(own, mixed, route):
    status, text = ask(own, "ada", route, id="0" * 16, key="k")
    theirs = ask(own, "ada", route, id=mixed.id, key="k")
    assert (status, theirs) == (404, (404, text.replace("0" * 16, mixed.id)))


@pytest.mark.parametrize("viewer", ["bob", "root"])
def test_the_owner_and_an_admin_see_why_items_failed(own, mixed, viewer):
    reasons = ask(own, viewer, "job", id=mixed.id)[1]["reasons"]
    assert {each["reason"]: each["messages"] for each in reasons} == {
        item.error.reason: [{"text": str(item.error), "count": 1, "keys": [item.key]}]
        for item in mixed.results(failed=True)
    }


def test_an_admins_retry_is_the_owners_and_is_made_once(own, mixed):
    """The admin has no right to the job's output folder."""
    (_, first), (_, again) = (ask(own, "root", "job/retry", id=mixed.id, key="k") for _ in "12")
    info = own.bob.jobs.get(first["id"]).wait(progress=False).info
    assert (again, info.retry_of, info.output, info.items) == (first, mixed.id, "out/mixed", 2)
    assert own.client.jobs.list() == []


def claim_hundreds(store, count):
    store.queue.set_concurrency(count)
    units = []
    for _ in range(count):
        units.append(store.queue.claim())
        store.queue.shorten(units[-1], 100)
    return units


def fail(store, unit):
    results = Results(store.blobs, unit.job.tenant, unit.first, ["key"] * 100)
    for n in range(100):
        failure = results.message.failures.add(position=n).failure
        failure.reason, failure.message = f"R{n % 25}", f"item {unit.first + n}"
    blob = store.blobs.write(results.message.SerializeToString(), unit.job.tenant)
    store.queue.complete(unit, blob, {}, [x.failure.reason for x in results.message.failures])


def test_failures_show_while_an_earlier_item_runs_and_are_counted_once(tmp_path, monkeypatch):
    monkeypatch.setattr(failure_summary, "_READ_SECONDS", 60)
    with Store(tmp_path) as store:
        job, counts = store.submit("r", items=300), []
        summaries = failure_summary.FailureSummaries(store.job_store)
        first, second, third = claim_hundreds(store, 3)
        for unit in (third, first, second):
            fail(store, unit)
            counts.append(summaries.of(store.job_store.get(None, job.id)).parts["R1"].count)
    assert counts == [4, 8, 12]


def test_failures_are_read_a_little_at_a_time_and_their_groups_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(failure_summary, "_READ_SECONDS", 0)
    with Store(tmp_path) as store:
        job = store.submit("r", items=300)
        for unit in claim_hundreds(store, 3):
            fail(store, unit)
        summaries = failure_summary.FailureSummaries(store.job_store)
        found = [summaries.of(store.job_store.get(None, job.id)) for _ in range(4)]
    assert [each.count for each in found] == [100, 200, 300, 300]
    reasons = found[-1].parts
    assert {name: each.count for name, each in reasons.items()} == {f"R{n}": 12 for n in range(20)}
    assert list(reasons["R1"].parts) == ["item 1", "item 26", "item 51", "item 76"]


def test_counts_follow_every_change_that_is_committed(tmp_path):
    def counts(store, tenant):
        return {each.state: each.jobs for each in store.database.jobs.totals(tenant)}

    with Store(tmp_path) as store:
        jobs = [store.submit(str(n), tenant="ab"[n % 2]) for n in range(6)]
        store.complete(store.queue.claim())
        store.job_store.cancel("a", jobs[2].id)
        store.job_store.delete("b", jobs[5].id)
        with suppress(InterruptedError), store.job_store.transaction():
            store.database.jobs.delete(jobs[1].seq)
            raise InterruptedError
        expected = [Counter(succeeded=1, cancelled=1, queued=1), Counter(queued=2)]
        assert [counts(store, tenant) for tenant in "ab"] == expected
    with Store(tmp_path) as store:
        assert counts(store, None) == expected[0] + expected[1]
