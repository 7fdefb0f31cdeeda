"""The dashboard's figures against what was really sent, on a live cluster with a fake GPU."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ndwire
from support.browsers import expect, overflow, poll, sign_in
from support.servers import eventually

pytestmark = pytest.mark.system

FROM_THE_START = re.compile(r"since=0\b")
UNITS = {"µs": 1e-6, "ms": 1e-3, "s": 1}


def snapshot_of(server, since=0):
    return json.loads(server.get(f"/_dashboard/snapshot?since={since}")[1])


def hide_the_past(page, site):
    """Has the page ask only for the samples that begin after now, and returns the metrics."""
    now = time.time()
    eventually(lambda: snapshot_of(site, now)["samples"])
    since = snapshot_of(site, now)["samples"][-1]["time"]

    def skip(route):
        route.continue_(url=FROM_THE_START.sub(f"since={since}", route.request.url))

    page.route(FROM_THE_START, skip)
    return site.metrics()


def rise(site, before, *key):
    return site.metrics().get(key, 0) - before.get(key, 0)


def total(page, label):
    return page.locator(f"#totals [data-key='{label}'] dd")


def seconds(text):
    value, unit = text.split()[:2]
    return float(value) * UNITS[unit]


def test_a_job_counts_as_its_items_and_one_call_is_its_own_percentiles(site, page):
    before, ada = hide_the_past(page, site), site.clients["ada"]
    pairs = [(np.eye(3), np.eye(3))] * 1021 + [(np.eye(3), np.eye(4))] * 10
    ada.jobs.submit("matmul", pairs, device="cpu").wait(progress=False)
    # These fail as they run, so their stack is halved again and again.
    matrices = [np.eye(2) * (-1 if index % 20 == 7 else 1) for index in range(60)]
    ada.jobs.submit("cholesky", matrices, device="cuda:0").wait(progress=False)
    ada.call("spectral_norm", np.eye(8), power_iters=5000, device="cpu")
    with pytest.raises(ndwire.NotFound):
        ada.tensors.get("never stored")
    with pytest.raises(ndwire.PermissionDenied) as refused:
        ada.admin.usage()

    page.goto(f"{site.http}/#range=900")
    expect(total(page, "Job items")).to_have_text("1,091 13 failed")
    expect(total(page, "Errors")).to_contain_text("14 ")
    expect(total(page, "Requests")).to_contain_text(" 1 refused")
    expect(page.locator("#totals header p")).to_have_text("in the last 15 min")
    expect(page.locator("#errors .quiet")).to_be_hidden()
    reasons = {
        ("item", "BAD_ARGUMENT"): 10,
        ("item", "BAD_VALUE"): 3,
        ("request", "NO_SUCH_TENSOR"): 1,
        ("refusal", refused.value.reason): 1,
    }
    expect(page.locator("#reasons tbody tr")).to_have_count(len(reasons))
    for (source, reason), count in reasons.items():
        row = page.locator(f"#reasons [data-key='{source} {reason}']")
        expect(row.locator(".count")).to_have_text(str(count))
        key = (
            ("refusals_total", reason) if source == "refusal" else ("errors_total", reason, source)
        )
        assert rise(site, before, *key) == count

    assert rise(site, before, "ops_total", "cuda", "cholesky") == 60
    runs = site.metrics()["ops_total", "cpu", "spectral_norm"]
    expect(page.locator("#ops [data-key='spectral_norm cpu'] .runs")).to_have_text(f"{runs:,.0f}")
    assert rise(site, before, "ops_total", "cpu", "matmul") == 1021

    took = rise(site, before, "request_duration_seconds_sum", "Call")
    median, tail = total(page, "Latency").inner_text().split("p50, and p99")
    assert [seconds(median), seconds(tail)] == pytest.approx([took, took], rel=0.01)


def test_a_long_range_joins_its_seconds_truly(site, page):
    eventually(lambda: snapshot_of(site)["samples"])
    snapshot = snapshot_of(site)
    # Waiting for a real quarter of an hour would take too long.
    now = snapshot["time"] // 10 * 10 + 1.5
    quiet = {**snapshot["samples"][0], "seconds": 1, "requests": 0, "durations": []}
    # Every tenth second has 98 quick calls, and the next two slow ones. The newest slot has begun.
    busy = {0: {"requests": 98, "durations": [[-177, 98, 98_000]]}}
    busy[1] = {"requests": 2, "durations": [[42, 2, 10_600_000]]}
    moments = [now - age for age in range(599, -1, -1)]
    samples = [quiet | {"time": at} | busy.get(int(at) % 10, {}) for at in moments]

    def answer(route):
        new = samples if FROM_THE_START.search(route.request.url) else []
        route.fulfill(json=snapshot | {"time": now, "samples": new})

    page.route("**/snapshot?*", answer)
    page.goto(f"{site.http}/#range=900")
    expect(total(page, "Requests")).to_contain_text("6,000 ")
    expect(total(page, "Latency")).to_have_text("1 ms p50, and p99 5.3 s")
    expect(page.locator("#throughput .legend [data-key=requests] b")).to_have_text("10/s")
    for chart, text in (
        ("#throughput", "mean of 10 sRequests10/s"),
        ("#latency", "all calls of 10 sp501 msp951 msp995.3 s"),
    ):
        for _ in ("the newest point", "the one before"):
            page.locator(f"{chart} svg").press("ArrowLeft")
            expect(page.locator(f"{chart} .readout")).to_contain_text(text)
    points = page.locator("#throughput [data-key=requests] polyline").get_attribute("points")
    assert len({point.split(",")[1] for point in points.split()}) == 1

    page.get_by_label("5 min", exact=True).check()
    expect(total(page, "Requests")).to_contain_text("3,000 ")


def test_functions_have_rows_for_those_who_may_call_them(site, page):
    ada, bob, before = site.clients["ada"], site.clients["bob"], site.metrics()
    long_name = "private-" + "w" * 120
    factor = ada.functions.publish(
        "factor", lambda x: ndwire.op("cholesky", x), (np.eye(2),), batched=True
    )
    private = ada.functions.publish(long_name, lambda x: -x, (np.ones(2),))
    ada.functions.share("factor", ["bob"])
    shared = bob.functions.get("ada/factor")
    stacks = [np.stack([np.eye(2)] * rows) for rows in (1, 3, 5, 7) * 3]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(shared, stacks))
    runs = sum(rise(site, before, "ops_total", kind, "cholesky") for kind in ("cpu", "cuda"))
    assert runs == 48 == rise(site, before, "function_rows_total")
    computed = rise(site, before, "function_compute_seconds_total")
    assert computed == pytest.approx(rise(site, before, "phase_seconds_total", "compute"), rel=0.01)
    with pytest.raises(ndwire.Error, match="positive"):
        factor(-stacks[0])
    computed = rise(site, before, "function_compute_seconds_total")
    private(np.ones(2))

    def names():
        return page.locator("#functions .name").filter(has_text=re.compile("factor|private-"))

    def become(name):
        page.get_by_role("button", name="Sign out").click()
        expect(page.locator("#functions")).to_be_hidden()
        sign_in(page, name)

    page.set_viewport_size({"width": 360, "height": 800})
    page.goto(site.http)
    sign_in(page, "bob")
    expect(names()).to_have_text(["ada/factor"])
    cells = page.locator("#functions [data-key='ada/factor'] td").all_inner_texts()
    assert cells[:3] == ["13", "48", "1"]
    assert 0 < seconds(cells[3]) <= seconds(cells[4])
    assert seconds(cells[4]) <= rise(site, before, "request_duration_seconds_sum", "CallFunction")
    assert seconds(cells[5]) == pytest.approx(computed, rel=0.01)
    ada.functions.share("factor", [])
    poll(page)
    expect(names()).to_have_count(0)

    become("ada")
    expect(names()).to_have_count(2)
    assert set(names().all_inner_texts()) == {"factor", long_name}
    assert overflow(page) == 0
    become("root")
    expect(names()).to_have_count(2)
    ada.functions.delete(long_name)
    poll(page)
    expect(names()).to_have_text(["ada/factor"])
    ada.functions.delete("factor")

    assert site.get("/_dashboard/functions")[0] == 401
    public = site.get("/metrics")[1] + site.get("/_dashboard/snapshot")[1]
    assert "private-" not in public
