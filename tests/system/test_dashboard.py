"""The built-in dashboard, in headless Chromium."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import pytest
from load import HELD_BYTES, mixed_load

import ndwire
from support.browsers import MARKUP, excuse, expect, from_afar, overflow, poll
from support.servers import Server, eventually, fake_gpus

pytestmark = pytest.mark.system

ENDLESS = {"power_iters": 2**62}


@pytest.fixture(scope="module")
def idle(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("idle")) as server:
        yield server


def legend(page, key):
    return page.locator(f".legend [data-key={key}] b")


def curves(page, key):
    return page.locator(f".curves [data-key={key}] polyline")


def job_row(page, job):
    return page.locator(f"#jobs li[data-key='{job.id}']")


def test_an_idle_server_in_light_and_dark(idle, page):
    page.goto(idle.http)
    expect(page.locator("#status")).to_have_text("Serving")
    expect(page.locator("#errors .quiet")).to_have_text("No errors")
    expect(page.locator("#workers li")).to_contain_text(["local/cpu"])
    expect(page.get_by_text("No op has run yet")).to_be_visible()
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    expect(page.get_by_label("Token")).to_be_hidden()
    expect(legend(page, "p50")).to_have_text("\N{EN DASH}")
    expect(curves(page, "p50")).to_have_count(0)

    def brightness(scheme, part):
        page.emulate_media(color_scheme=scheme)
        colour = page.evaluate(f"getComputedStyle(document.body).{part}")
        return np.mean([int(each) for each in re.findall(r"\d+", colour)])

    assert brightness("light", "backgroundColor") > 200 > 60 > brightness("light", "color")
    assert brightness("dark", "color") > 200 > 60 > brightness("dark", "backgroundColor")


def test_charts_and_ops_match_the_load(serve, page):
    server = serve("--memory-limit=64MiB")
    with mixed_load(server.client):
        page.goto(server.http)
        for key in ("requests", "ops", "errors", "p50", "p95", "p99", "compute", "received"):
            expect(legend(page, key)).to_have_text(re.compile("^[1-9]"))
            expect(curves(page, key).first).to_be_attached()
        expect(legend(page, "refusals")).to_have_text("0/s")
        expect(legend(page, "used")).to_have_text(re.compile(r"^\d\d(\.\d)? MiB$"))
        assert HELD_BYTES <= float(legend(page, "used").inner_text().split()[0]) * 2**20 < 2**26
        expect(page.locator("#memory .limit")).to_be_attached()

    plot = page.locator("#throughput svg")
    plot.hover(position={"x": plot.bounding_box()["width"] - 5, "y": 40})
    readout = page.locator("#throughput .readout")
    expect(readout).to_be_visible()
    moment, shown = re.match(r"(\S+)\s+Requests\s+(\S+)/s", readout.inner_text()).groups()
    samples = json.loads(server.get("/_dashboard/snapshot")[1])["samples"]
    rates = {time.strftime("%H:%M:%S", time.localtime(s["time"])): s["requests"] for s in samples}
    rate = float(shown.replace("k", "e3"))
    assert rate == pytest.approx(rates[moment], rel=0.01, abs=0.1)

    runs = server.metrics()["ops_total", "cpu", "matrix_rank"]
    row = page.locator("#ops tbody tr", has_text="matrix_rank")
    expect(row.locator(".runs")).to_have_text(f"{runs:,.0f}")
    expect(page.locator("#workers .memory")).to_contain_text("of 64 MiB")
    for width in (360, 800, 1240):
        page.set_viewport_size({"width": width, "height": 800})
        eventually(lambda: overflow(page) == 0, 5)


def test_ranges_gaps_and_the_keyboard_behind_a_path_prefix(idle, page):
    server = idle
    eventually(lambda: json.loads(server.get("/_dashboard/snapshot")[1])["samples"])
    snapshot = json.loads(server.get("/_dashboard/snapshot")[1])
    # Waiting for a real quarter of an hour would take too long.
    old = {**snapshot["samples"][0], "seconds": 1, "requests": 1500, "durations": [[0, 1, 250]]}
    new = {**old, "requests": 30, "durations": []}
    ages = [*range(800, 400, -1), *range(200, 0, -1)]
    samples = [{**(old if age > 400 else new), "time": snapshot["time"] - age} for age in ages]

    def proxy(route):
        if "snapshot" in (url := route.request.url):
            route.fulfill(json={**snapshot, "samples": samples if "since=0" in url else []})
        else:
            route.continue_(url=url.replace("/prefix/", "/"))

    page.route("**/prefix/**", proxy)
    page.goto(f"{server.http}/prefix/#range=nonsense")
    expect(page.get_by_label("1 min", exact=True)).to_be_checked()
    axis = page.locator("#throughput .axes .value")
    expect(axis).to_have_text(["0", "10", "20", "30"])
    expect(curves(page, "requests")).to_have_count(1)
    expect(curves(page, "p50")).to_have_count(0)

    page.get_by_label("15 min").check()
    expect(axis.last).to_have_text("1.5k")
    page.reload()
    expect(page.get_by_label("15 min")).to_be_checked()
    expect(axis).to_have_text(["0", "500", "1k", "1.5k"])
    expect(curves(page, "requests")).to_have_count(2)
    expect(curves(page, "p50")).to_have_count(1)
    page.locator("#throughput svg").press("ArrowLeft")
    expect(page.locator("#throughput .readout")).to_contain_text("mean of 10 sRequests30/s")

    page.locator("#throughput").get_by_role("button", name="Requests").click()
    expect(curves(page, "requests")).to_have_count(0)


def test_jobs_show_progress_and_their_names_as_text(serve, page):
    server = serve()
    jobs = server.client.jobs
    items = [np.eye(2), np.eye(2), np.eye(2), -np.eye(2)]
    mixed = jobs.submit("cholesky", items, name=MARKUP).wait(progress=False)
    endless = jobs.submit("spectral_norm", [np.eye(8)], attrs=ENDLESS, name="w" * 1024)
    page.set_viewport_size({"width": 360, "height": 800})
    page.goto(server.http)

    row = job_row(page, mixed)
    expect(row.locator(".name")).to_have_text(MARKUP)
    expect(row.locator(".items")).to_have_text("4 of 4 items · 1 failed")
    expect(row.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "100")
    widths = row.locator(".bar i").evaluate_all("(all) => all.map((each) => each.style.width)")
    assert widths == ["75%", "25%"]
    expect(page.locator("main script, main img")).to_have_count(0)
    assert page.evaluate("window.ran") is None

    row = job_row(page, endless)
    expect(row.locator(".badge")).to_have_text("Running")
    expect(row.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "0")
    expect(page.locator("#job-counts li")).to_have_text(["1 running", "1 with failures"])
    assert overflow(page) == 0

    endless.delete()
    # It must outlast several polls, on a fast machine too.
    slow = jobs.submit("spectral_norm", [np.eye(8)] * 1500, attrs={"power_iters": 2000})
    bar = job_row(page, slow).get_by_role("progressbar")
    expect(bar).to_have_attribute("aria-valuenow", re.compile(r"^[1-9]\d?$"))
    expect(job_row(page, slow)).to_contain_text("left")
    expect(row).to_have_count(0)

    slow.delete()
    page.goto(from_afar(server))
    expect(page.locator("#job-counts")).to_have_text("1 with failures")
    expect(page.get_by_text("jobs are only counted")).to_be_visible()
    expect(page.get_by_label("Token")).to_be_hidden()
    assert mixed.id not in page.content()


def test_a_failed_gpu_and_the_job_that_it_holds_up(serve, page, tmp_path):
    server = serve("--devices=auto", env=fake_gpus(tmp_path))
    (tmp_path / "poison-0").touch()
    job = server.client.jobs.submit("exp", [np.eye(2)], device="cuda:0")
    page.goto(server.http)
    expect(page.locator("#status")).to_have_text("Degraded")
    expect(page.locator("#workers .name")).to_have_text(["local/cuda:0", "local/cpu"])
    expect(page.locator("#workers .problem").first).to_have_text(server.worker("cuda:0").fault)
    expect(job_row(page, job).locator(".badge")).to_have_text("Held up")
    expect(job_row(page, job).locator(".problem")).to_contain_text("cuda:0 has failed")


def test_stopping_then_unreachable_then_back(serve, page):
    server = serve()
    notices = page.locator("#notices")
    with ThreadPoolExecutor(1) as pool:
        # A drain lasts only while there is work.
        pool.submit(server.client.call, "spectral_norm", np.eye(8), **ENDLESS)
        try:
            eventually(lambda: server.worker().active)
            page.goto(server.http)
            expect(page.locator("#status")).to_have_text("Serving")
            server.process.terminate()
            expect(notices).to_contain_text("The server is stopping")
        finally:
            server.process.kill()
            server.client.close()
    poll(page)
    expect(notices).to_contain_text("The server is unreachable")
    expect(page).to_have_title("Unreachable · ndwire")
    expect(page.locator("#workers li")).to_be_visible()
    assert notices.bounding_box()["y"] < page.locator("#facts").bounding_box()["y"]
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    expect(notices).to_be_in_viewport()

    again = serve(f"--http={urlsplit(server.http).netloc}")
    again.client.call("tanh", np.eye(2))
    expect(notices).to_have_text(re.compile("^The server restarted at"))
    expect(page.locator("#status")).to_have_text("Serving")
    expect(page.locator("#ops tbody .name")).to_have_text(["tanh"])
    excuse(page, "net::ERR_")


def test_a_token_shows_its_owners_jobs(serve, page, tmp_path):
    tokens = tmp_path / "tokens"
    tokens.write_text("ada:secret-a\nbob:secret-b\neve:secret-e\nroot:secret-r:admin\n")
    server = serve(f"--tokens={tokens}", token="secret-a")
    server.client.jobs.submit("exp", [np.eye(2)], name="of ada").wait(progress=False)
    with ndwire.connect(server.address, token="secret-b") as bob:
        bob.jobs.submit("exp", [np.eye(2)], name="of bob").wait(progress=False)
    names, field = page.locator("#jobs .name"), page.get_by_label("Token")

    def enter(token):
        field.fill(token)
        page.get_by_role("button", name="Sign in").click()

    def forget():
        page.get_by_role("button", name="Sign out").click()
        expect(names).to_have_count(0)
        assert page.evaluate("sessionStorage.length") == 0

    page.goto(server.http)
    expect(page.locator("#job-counts")).to_have_text("2 succeeded")
    expect(names).to_have_count(0)
    expect(page.locator("#token-warning")).to_be_hidden()
    for token, problem in (("wrong", "does not know this token"), ("t€ken", "printable ASCII")):
        enter(token)
        expect(page.locator("#token-error")).to_contain_text(problem)
        expect(page.locator("#status")).to_have_text("Serving")

    enter("secret-a")
    expect(names).to_have_text(["of ada"])
    page.reload()
    expect(names).to_have_text(["of ada"])
    assert page.evaluate("localStorage.length + document.cookie.length") == 0
    forget()
    enter("secret-e")
    expect(page.get_by_text("You have no jobs")).to_be_visible()
    forget()
    enter("secret-r")
    expect(names).to_have_text(["of bob", "of ada"])

    tokens.write_text("ada:secret-a\n")
    expect(field).to_be_visible()
    expect(names).to_have_count(0)
    assert not any("secret" in url for url in page.urls)

    page.goto(from_afar(server))
    expect(page.locator("#token-warning")).to_be_visible()
    excuse(page, "401")
