"""Finding, reading, cancelling and retrying jobs on the dashboard, in headless Chromium."""

import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from support.browsers import MARKUP, excuse, expect, overflow, poll, sign_in
from support.servers import eventually

pytestmark = pytest.mark.system

ENDLESS = {"power_iters": 2**62}
ITEMS = {"good": np.eye(2), MARKUP: -np.eye(2), "flat": np.ones(3), "negative": -np.eye(2)}


@pytest.fixture(scope="module")
def failing(site):
    """A job of bob's in which some items failed on the GPU, with 150 jobs after it."""
    jobs = site.clients["bob"].jobs
    job = jobs.submit("cholesky", ITEMS, name="Größe 100%", device="cuda:0").wait(progress=False)
    # Most have no items, which is quicker.
    later = [jobs.submit("exp", [1.0] * (n >= 147), name=f"later {n}") for n in range(150)]
    for each in later[-3:]:
        each.wait(progress=False)
    yield job
    for each in (job, *later):
        each.delete()


@pytest.fixture
def submit(site):
    """Submits a job as a tenant. All that the tenant gains during the test is deleted after it."""
    before = {job.id for job in site.client.admin.jobs()}
    yield lambda who, *given, **options: site.clients[who].jobs.submit(*given, **options)
    for job in site.client.admin.jobs():
        if job.id not in before:
            site.client.admin.end_job(job.id, delete=True)


def visit(page, site, name, fragment=""):
    page.goto(f"{site.http}/#{fragment}")
    sign_in(page, name)


def names(page, part="ended"):
    return page.locator(f"#{part}-jobs .name")


def turn(page, label):
    page.locator("#ended-jobs").get_by_role("button", name=label).click()


def detail(page, label):
    return page.locator(f"#job-view dt:text-is('{label}') + dd")


def press(page, label):
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name=label).click()


def test_a_failed_job_is_found_behind_150_others_and_says_why(site, failing, page):
    visit(page, site, "bob")
    expect(names(page)).to_have_count(10)
    page.get_by_label("Search jobs").fill("GRÖSSE 100%")
    expect(names(page)).to_have_text([failing.name])
    page.get_by_label("Search jobs").fill("later _")
    expect(page.get_by_text("No job matches")).to_be_visible()
    page.get_by_label("Search jobs").fill("")
    page.get_by_label("State").select_option("With failures")
    page.get_by_role("link", name=failing.name).click()

    page.reload()
    errors = {item.key: item.error for item in failing.results(failed=True)}
    reasons = page.locator("#job-failures .rows > li")
    expect(reasons.locator(".reason")).to_have_text([errors[x].reason for x in (MARKUP, "flat")])
    expect(reasons.locator(".badge")).to_have_text(["2 items", "1 item"])
    expect(reasons.locator(".message")).to_have_text([str(errors[x]) for x in (MARKUP, "flat")])
    assert reasons.locator(".keys").first.inner_text() == f"Items “{MARKUP}”, “negative”"
    expect(page.locator("main script, main img")).to_have_count(0)
    expect(detail(page, "Device")).to_have_text("cuda:0")
    info = failing.info
    for label, moment in (("Started", info.started), ("Ended", info.finished)):
        expect(detail(page, label)).to_contain_text(f"{moment.astimezone():%H:%M:%S}")
    figure, unit = detail(page, "Ran").inner_text().split()
    ran = (info.finished - info.started).total_seconds()
    assert float(figure) / {"s": 1, "ms": 1000}[unit] == pytest.approx(ran, rel=0.01)
    page.set_viewport_size({"width": 360, "height": 800})
    assert overflow(page) == 0

    page.go_back()
    expect(page.get_by_label("State")).to_have_value("completed_with_failures")
    expect(page.get_by_role("link", name=failing.name)).to_be_visible()
    eventually(lambda: overflow(page) == 0, 5)


def test_pages_hold_still_and_a_long_job_stays_in_sight(site, failing, submit, page):
    long = submit("bob", "spectral_norm", [np.eye(8)], attrs=ENDLESS, name="long")
    visit(page, site, "bob")
    turn(page, "Next")
    second = [f"later {n}" for n in range(139, 129, -1)]
    expect(names(page)).to_have_text(second)
    for n in range(12):
        submit("bob", "exp", [], name=f"new {n}")
    page.reload()
    expect(names(page)).to_have_text(second)
    turn(page, "Previous")
    expect(names(page).last).to_have_text("later 140")
    turn(page, "First")
    expect(names(page).first).to_have_text("new 11")

    expect(names(page, "unfinished")).to_contain_text(["long"])
    long.cancel()
    poll(page)
    expect(names(page).first).to_have_text("long")


def test_each_viewer_sees_and_counts_only_what_is_theirs(site, failing, submit, page):
    own = submit("ada", "exp", [], name="of ada")
    visit(page, site, "ada", f"job={failing.id}")
    expect(page.locator("#job-view .empty")).to_contain_text("You have no job with this id")
    page.get_by_role("link", name="Back to the dashboard").click()
    expect(names(page).first).to_have_text(own.name)
    count = len(site.clients["ada"].jobs.list("succeeded"))
    expect(page.locator("#job-counts [data-key=succeeded]")).to_have_text(f"{count} succeeded")
    assert failing.name not in page.content()

    page.get_by_role("button", name="Sign out").click()
    sign_in(page, "root")
    expect(page.locator("#ended-jobs .tenant")).to_contain_text(["ada", "bob"])
    page.locator("#ended-jobs .tenant").last.click()
    expect(page.locator("#ended-jobs .tenant")).to_have_text(["bob"] * 10)
    page.get_by_label("Search jobs").fill(failing.id[:10].upper())
    page.get_by_role("link", name=failing.name).click()
    expect(page.locator("#job-failures bdi")).to_have_text([MARKUP, "negative", "flat"])
    expect(page.locator("#job-failures .message").first).to_contain_text("positive")
    expect(page.locator("#job-failures .note")).to_contain_text("for the job")

    page.get_by_role("button", name="Sign out").click()
    expect(page.locator("#job-view .empty")).to_contain_text("Sign in")
    assert failing.name not in page.content()
    excuse(page, "404")


@pytest.mark.parametrize("viewer", ["bob", "root"])
def test_an_owner_or_an_admin_cancels_and_retries(site, failing, submit, page, viewer):
    endless = submit("bob", "spectral_norm", [np.eye(8)], attrs=ENDLESS)
    visit(page, site, viewer, f"job={endless.id}")
    expect(detail(page, "Ran")).to_contain_text("so far")
    press(page, "Cancel job")
    expect(page.locator("#job-view .badge")).to_have_text("Cancelled")
    expect(page.locator("#job-view button:visible")).to_have_count(0)
    assert endless.state == "cancelled"

    page.goto(f"{site.http}/#job={failing.id}")
    page.get_by_role("button", name="Retry failed items").click()
    expect(detail(page, "Retry of")).to_have_text(failing.id)
    retry = site.clients["bob"].jobs.get(detail(page, "Id").inner_text())
    assert [item.key for item in retry.results()] == list(ITEMS)[1:]
    detail(page, "Retry of").get_by_role("link").click()
    expect(detail(page, "Retried as")).to_have_text(retry.id)
    for act, job in (("cancelled", endless), ("retried", failing)):
        assert re.search(
            f"was {act} from the dashboard.* name={viewer} of=bob job={job.id}", site.log
        )


def test_a_count_that_is_partial_says_so(site, failing, page):
    """A job that takes the server several requests to read would take too long to run."""

    def enlarge(route):
        route.fulfill(json=route.fetch().json() | {"items": 10**6, "failed": 10**6 - 1})

    visit(page, site, "bob", f"job={failing.id}")
    heading = page.locator("#job-failures header")
    expect(heading).to_have_text("Failures by reason")
    page.route(re.compile(r"/job\?"), enlarge)
    poll(page)
    expect(heading).to_contain_text("3 of 999,999 so far")
    page.unroute_all(behavior="wait")


def test_another_sites_page_cannot_cancel_or_retry(serve, window, page, tmp_path):
    """The server has no tokens, so only the guard stands in the way."""
    server, folder = serve(), tmp_path / "other"
    jobs = server.client.jobs
    failed = jobs.submit("cholesky", ITEMS).wait(progress=False)
    endless = jobs.submit("spectral_norm", [np.eye(8)], attrs=ENDLESS)
    folder.mkdir()
    (folder / "index.html").write_text("<form method=post></form>")
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as other, window.new_page() as foreign:
        threading.Thread(target=other.serve_forever, args=[0.05], daemon=True).start()
        for route in (f"cancel?id={endless.id}", f"retry?id={failed.id}&key=k"):
            url = f"{server.http}/_dashboard/job/{route}"
            foreign.goto(f"http://127.0.0.1:{other.server_port}")
            for options in (
                {"mode": "no-cors"},
                {"method": "POST", "mode": "no-cors"},
                {"method": "POST", "headers": {"Ndwire-Page": "1"}},
            ):
                foreign.evaluate("([url, how]) => fetch(url, how).catch(String)", [url, options])
            with foreign.expect_navigation() as navigation:
                foreign.locator("form").evaluate("(x, url) => { x.action = url; x.submit(); }", url)
            assert navigation.value.status == 403
        other.shutdown()
    assert (len(jobs.list()), endless.refresh().finished) == (2, None)

    page.goto(f"{server.http}/#job={endless.id}")
    press(page, "Cancel job")
    eventually(lambda: endless.state == "cancelled")
