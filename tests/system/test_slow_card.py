"""The dashboard's slow requests, and time on a live cluster with a fake GPU."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.browsers import expect, overflow, sign_in
from support.servers import eventually
from support.tenants import endless_calls
from support.timings import await_seconds, slowest, used

pytestmark = pytest.mark.system

LONG_NAME = "a-function-with-a-long-name-" * 4


def test_a_slow_call_on_a_worker_s_gpu(site, page):
    x, hold = np.ones((7, 9), np.float32), site.folder / "hold-kernels-0"
    function = site.clients["eve"].functions.publish(LONG_NAME, lambda x: x @ x.T, example=(x,))
    before = used(site, "eve")
    with ThreadPoolExecutor(2) as threads:
        hold.touch()
        try:
            first = threads.submit(function, x, device="cuda")
            await_seconds(site, "compute", 0.5)
            assert used(site, "eve").gpu_seconds >= before.gpu_seconds + 0.5
            second = threads.submit(site.clients["eve"].call, "tanh", x, device="cuda")
            await_seconds(site, "queue", 0.5)
        finally:
            hold.unlink()
        first.result(), second.result()
    found = {each["op"]: each for each in slowest(site, "eve")}
    held, queued = found[LONG_NAME], found["tanh"]
    assert held["seconds"] >= held["compute"] >= 0.7
    assert queued["seconds"] >= queued["queue"] >= 0.2
    after = used(site, "eve")
    # The server itself prepared the function.
    spent = after.gpu_seconds + after.cpu_seconds - before.gpu_seconds - before.cpu_seconds
    assert spent == pytest.approx(held["compute"] + queued["compute"], abs=1e-3)

    page.goto(site.http)
    card = page.locator("#slow")
    expect(card).to_contain_text("Sign in to see your slowest requests.")
    sign_in(page, "eve")
    row = card.locator("li", has_text=held["request_id"]).filter(has_text=LONG_NAME)
    expect(row.locator(".shapes")).to_have_text("float32[7, 9]")
    expect(row.locator(".origin")).to_contain_text(f"cuda:0 at {site.cluster.workers[1].address}")
    number, unit = row.locator(".compute").inner_text().split()
    assert float(number) / {"s": 1, "ms": 1000}[unit] == pytest.approx(held["compute"], rel=0.01)
    page.set_viewport_size({"width": 360, "height": 700})
    assert overflow(page) == 0
    page.get_by_role("button", name="Sign out").click()
    assert card.locator("li").count() == 0
    sign_in(page, "bob")
    expect(card.locator("li, .empty:not(:empty)").first).to_be_visible()
    expect(card).not_to_contain_text(re.compile(f"Sign in|{LONG_NAME}"))
    page.get_by_role("button", name="Sign out").click()
    sign_in(page, "root")
    top = slowest(site, "root")[0]
    expect(card.locator(".origin").first).to_contain_text(f"{top['tenant']} · ")


def test_cancelled_work_on_a_worker_counts_for_its_tenant(site):
    before = used(site, "eve").cpu_seconds
    with endless_calls(site, "eve", 1, device="cpu"):
        await_seconds(site, "compute", 0.5)
    eventually(lambda: not any(each.active for each in site.client.info().workers))
    assert used(site, "eve").cpu_seconds >= before + 0.5
    (cancelled,) = (each for each in slowest(site, "eve") if each["op"] == "spectral_norm")
    assert (cancelled["status"], cancelled["device"]) == ("CANCELLED", "cpu")
    assert cancelled["seconds"] >= cancelled["compute"] >= 0.5
    assert cancelled["worker"] in [each.address for each in site.cluster.workers]
