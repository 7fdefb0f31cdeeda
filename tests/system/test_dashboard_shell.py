"""The dashboard's frame, in Chromium: its status, signing in and connecting."""

import re

import numpy as np
import pytest

import ndwire
from support.browsers import excuse, expect, from_afar, overflow, poll, sign_in
from support.disks import small_disk
from support.nginx import Nginx
from support.servers import SCRIPTS, eventually, fake_gpus
from support.sites import Site

pytestmark = pytest.mark.system


def expect_status(page, *summaries):
    poll(page)
    expect(page.locator("#notices strong")).to_have_text(list(summaries))
    expect(page.locator("#status")).to_have_text("Degraded" if summaries else "Serving")


def test_a_cluster_that_falls_apart_and_comes_back(page, tmp_path):
    with Site(tmp_path) as site:
        cluster, notices = site.cluster, page.locator("#notices")
        page.goto(site.http)
        expect_status(page)

        (tmp_path / "poison-0").touch()
        job = site.client.jobs.submit("exp", [np.eye(2)], device="cuda:0")
        expect(notices).to_contain_text("The cluster has lost a GPU.")
        job.cancel()

        cluster.kill(cluster.workers[0].address)
        expect_status(page, "The cluster has no worker.")
        expect(page).to_have_title("Degraded · ndwire")

        cluster.scheduler.kill()
        expect_status(page, "The cluster's scheduler cannot be reached.")
        page.reload()
        expect_status(page, "The cluster's scheduler cannot be reached.")
        assert cluster.address not in page.content()
        sign_in(page, "ada")
        expect(notices).to_contain_text(cluster.address)
        assert site.metrics()["degraded", "scheduler_lost"] == 1
        assert site.get("/healthz")[0] == 200

        cluster.start_scheduler()
        (tmp_path / "poison-0").unlink()
        cluster.add(env=fake_gpus(tmp_path) | {"NDWIRE_DEVICES": "auto"})
        expect_status(page)


def test_a_full_disk(serve, page, tmp_path):
    with small_disk(tmp_path) as disk:
        server = serve(data=disk.data, **disk.options)
        disk.fill()
        with pytest.raises(ndwire.ResourceExhausted):
            server.client.tensors.put("w", [1])
        page.goto(server.http)
        expect_status(page, "The disk is full.")
        disk.empty()
        expect_status(page)


def test_a_database_that_cannot_be_read(serve, page):
    server = serve(program=SCRIPTS / "damaged_counts.py")
    page.goto(server.http)
    expect_status(page, "The database is damaged.")
    expect(page.locator("#jobs .empty")).to_have_text("Jobs cannot be read.")
    assert server.metrics()["degraded", "database_damaged"] == 1
    excuse(page, "status of 5")


def test_a_page_acts_behind_a_proxy_but_not_under_a_foreign_name(serve, page, tmp_path):
    """With `--insecure` any name may read, so only the guard stops a name that was rebound."""
    server = serve("--insecure")
    job = server.client.jobs.submit("spectral_norm", [np.eye(8)], attrs={"power_iters": 2**62})
    page.on("dialog", lambda dialog: dialog.accept())
    page.goto(f"{from_afar(server)}/#job={job.id}")
    page.get_by_role("button", name="Cancel job").click()
    expect(page.locator("#job-view")).to_contain_text("open this page as localhost")
    assert job.state != "cancelled"

    route = f"location /tools/ndwire/ {{ proxy_pass {server.http}/; }}"
    with Nginx(tmp_path, f"server {{ listen 127.0.0.1:PORT; {route} }}") as proxy:
        page.goto("about:blank")
        page.urls.clear()
        page.goto(f"http://{proxy.address}/tools/ndwire/#job={job.id}")
        page.get_by_role("button", name="Cancel job").click()
        eventually(lambda: job.state == "cancelled")
        page.close()
    excuse(page, "403")


def test_a_wrong_token_is_logged_and_counted_once(site, page):
    def seen():
        lines = re.findall(r"method=Dashboard .*reason=BAD_TOKEN", site.log)
        return np.array([len(lines), site.metrics()["refusals_total", "BAD_TOKEN"]])

    before = seen()
    page.goto(site.http)
    page.get_by_label("Token").fill("my-guess")
    page.keyboard.press("Enter")
    expect(page.locator("#token-error")).to_contain_text("does not know this token")
    sign_in(page, "ada")
    assert list(seen() - before) == [1, 1]
    assert "my-guess" not in site.log
    excuse(page, "401")


def test_the_line_is_copied_on_plain_http_and_connects(site, page, monkeypatch):
    page.goto(from_afar(site))
    assert page.evaluate("navigator.clipboard") is None
    expect(page.locator("#connect")).to_contain_text("Set NDWIRE_TOKEN")
    page.get_by_role("button", name="Copy").click()
    expect(page.locator("#connect button")).to_have_text("Copied")
    page.get_by_label("Token").press("Control+v")
    monkeypatch.setenv("NDWIRE_TOKEN", "ada-secret")
    exec(page.get_by_label("Token").input_value(), names := {})
    with names["client"] as client:
        assert client.call("add", 1, 2) == 3


def test_long_names_are_whole_on_a_phone(site, page):
    name = "nightly-embeddings-of-the-whole-catalogue_" * 3
    site.clients["eve"].jobs.submit("exp", [np.eye(2)], name=name)
    page.set_viewport_size({"width": 320, "height": 700})
    page.goto(site.http)
    sign_in(page, "eve")
    expect(page.get_by_text(name)).to_be_visible()
    cut = "(all) => all.filter((x) => x.scrollWidth > x.clientWidth).map((x) => x.textContent)"
    assert page.locator("main .name:visible, #connect code").evaluate_all(cut) == []
    assert overflow(page) == 0
