"""The dashboard's card of usage, on a server whose work goes to a cluster with a fake GPU."""

import json
import re
import urllib.request

import numpy as np
import pytest

from support.browsers import MARKUP, excuse, expect, overflow, sign_in
from support.servers import eventually
from support.sites import Site

pytestmark = pytest.mark.system

MIB = 1 << 20


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Its own, since these tests need to know all that each tenant has done."""
    folder = tmp_path_factory.mktemp("usage")
    (folder / "quotas").write_text('[tenants.ada]\nweight = 3\ndisk = "64MiB"\nqueue = 7\n')
    with Site(folder, f"--quotas={folder / 'quotas'}") as site:
        yield site


def row(page, name):
    return page.locator(f'#tenants > [data-key="{name}"]')


def test_each_tenant_gets_its_own_work_on_the_cluster(site, page):
    ada, bob = site.clients["ada"], site.clients["bob"]
    ada.jobs.submit("spectral_norm", [np.eye(2)], attrs={"power_iters": 3000}, device="cpu").wait(
        progress=False
    )
    bob.call("matmul", x := np.ones((512, 512), "f4"), x.T, device="cuda:0")
    used = {each.name: each.total for each in site.client.admin.usage(days=2)}
    assert (used["ada"].cpu_seconds > 0.005, used["ada"].gpu_seconds) == (True, 0)
    assert (used["bob"].gpu_seconds > 0, used["bob"].cpu_seconds) == (True, 0)
    assert [used[x].cpu_seconds + used[x].gpu_seconds for x in ("eve", "root")] == [0, 0]

    page.goto(f"{site.http}/#usage=ada")
    expect(page.locator("#usage")).to_contain_text("Sign in to see your usage.")
    sign_in(page, "root")
    expect(page.locator("#tenants a")).to_have_count(4)
    expect(row(page, "ada")).to_contain_text("weight 3 · queue of 7")
    expect(row(page, "ada").locator(".disk")).to_contain_text("of 64 MiB")
    expect(row(page, "ada").locator(".gpu_seconds")).to_have_text("0 s")
    expect(row(page, "bob").locator(".gpu_seconds")).not_to_have_text("0 s")
    expect(row(page, "bob").locator(".received_bytes")).to_have_text("2 MiB")
    expect(page.locator("#days .cpu_seconds").last).not_to_have_text("0 s")
    page.get_by_label("Days of usage").select_option("7")
    page.reload()
    expect(page.get_by_label("Days of usage")).to_have_value("7")

    page.get_by_role("button", name="Sign out").click()
    sign_in(page, "bob")
    expect(page.locator("#tenants a")).to_have_text(["bob"])
    assert "ada" not in page.locator("#usage").text_content()
    row(page, "bob").get_by_role("link").click()
    expect(page.locator("#days .sent_bytes").last).to_have_text("1 MiB")
    expect(page.locator("#disk")).to_be_hidden()


def test_an_admin_pages_through_a_disk_and_deletes(site, page):
    eve, name = site.clients["eve"], MARKUP * 3
    eve.tensors.put(name, np.ones(3 * MIB, "i1"))
    for index in range(9):
        eve.tensors.put(f"t{index}", np.ones(9 - index))
    # The upload stays on the disk, in case the cluster loses what was computed from it.
    held = -eve.put(np.ones(2 * MIB, "i1"))
    assert int(held[0]) == -1
    page.set_viewport_size({"width": 320, "height": 700})
    page.goto(f"{site.http}/#usage=eve")
    sign_in(page, "root")
    items = page.locator("#disk li")
    expect(items.first.locator(".name")).to_have_text(name)
    expect(items.nth(1)).to_contain_text(re.compile("session of eve.*2 MiB", re.DOTALL))
    expect(page.locator("#disk-rest")).to_have_text("1 more, of 8 B")
    assert (overflow(page), page.evaluate("window.ran")) == (0, None)

    page.once("dialog", lambda dialog: dialog.dismiss())
    items.first.get_by_role("button").click()
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Smaller").click()
    page.get_by_role("button", name="Delete t8").click()
    expect(items).to_have_count(10)
    assert [each.name for each in eve.tensors.list()] == [name, *(f"t{n}" for n in range(8))]
    eve.tensors.delete("t0")
    page.get_by_role("button", name="Delete t0").click()
    expect(page.locator("#disk .problem")).to_contain_text("has no tensor 't0'")
    excuse(page, "404")
    items.nth(1).get_by_role("button", name="End").click()
    eventually(lambda: site.client.admin.disk("eve").used_bytes // MIB == 3)
    items.first.get_by_role("button").click()
    expect(row(page, "eve").locator(".disk")).to_contain_text("280 B")


def test_the_routes_keep_to_their_viewers(site):
    site.clients["ada"].tensors.put("kept", [1])
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def delete(name, **headers):
        url = f"{site.http}/_dashboard/disk/delete?tenant=ada&kind=tensor&name=kept"
        headers["Authorization"] = f"Bearer {name}-secret"
        with pytest.raises(urllib.error.HTTPError) as refusal:
            opener.open(urllib.request.Request(url, b"", headers), timeout=30)
        with refusal.value:
            return refusal.value.status

    assert (delete("bob", **{"Ndwire-Page": "1"}), delete("root")) == (403, 403)
    assert "kept" in [each.name for each in site.clients["ada"].tensors.list()]
    bob = {"Authorization": "Bearer bob-secret"}
    found = json.loads(site.get("/_dashboard/usage?days=2&tenant=ada", **bob)[1])
    assert ([each["name"] for each in found["tenants"]], found["days"]) == (["bob"], [])
    assert site.get("/_dashboard/disk?tenant=ada", **bob)[0] == 403
    assert site.get("/_dashboard/usage?days=9999999999", **bob)[0] == 400
    assert site.get("/_dashboard/usage")[0] == 401
