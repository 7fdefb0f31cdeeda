"""Tenants share cores, GPUs and the cluster, and nobody's long work stops anybody's short work."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import ndwire
from ndwire_server.base.context import RunContext
from ndwire_server.base.machine import usable_cores
from ndwire_server.scheduler.fair_queue import FairQueue
from support.servers import eventually, fake_gpus
from support.tenants import ENDLESS, as_tenant, endless_calls, token_flag

X = np.random.default_rng(0).standard_normal((700, 700))
SLOTS = usable_cores()


@pytest.fixture
def shared(serve, tmp_path):
    def start(*flags, **options):
        return serve(token_flag(tmp_path), *flags, token="bob-secret", **options)

    return start


def multiplies(client, **options):
    assert np.allclose(client.call("matmul", X, X, timeout=30, **options), X @ X)


@pytest.mark.also_on_cluster
@pytest.mark.parametrize("hog", ["ada", "bob"], ids=["another tenant", "the same tenant"])
def test_short_work_of_every_kind_passes_endless_calls(shared, hog):
    server = shared()
    with endless_calls(server, hog, 4 * SLOTS):
        eventually(lambda: server.worker().active >= min(SLOTS, 2))
        multiplies(server.client)
        x = server.client.put(X)
        assert np.allclose(server.client.get(x @ x, timeout=30), X @ X)
        job = server.client.jobs.submit("negative", [X]).wait(30, progress=False)
        assert np.array_equal(next(job.results()).value, -X)
    eventually(lambda: server.worker().active == 0)


@pytest.mark.also_on_cluster
def test_a_priority_orders_only_its_own_tenants_jobs(shared):
    server = shared()
    with as_tenant(server, "ada") as ada:
        items = [np.eye(2)] * (8 * SLOTS)
        first = ada.jobs.submit("spectral_norm", items, attrs=ENDLESS, priority=2**31 - 1)
        try:
            eventually(lambda: server.worker().active >= min(SLOTS, 2))
            second = ada.jobs.submit("negative", [1])
            job = server.client.jobs.submit("negative", [X], priority=-5).wait(30, progress=False)
            assert np.array_equal(next(job.results()).value, -X)
            multiplies(server.client)
            assert second.refresh().state == "queued"
        finally:
            first.cancel()
        assert second.wait(30, progress=False).state == "succeeded"


def test_a_gpu_is_shared_too(shared, tmp_path):
    server = shared("--devices=auto", env=fake_gpus(tmp_path))
    with endless_calls(server, "ada", 3, device="cuda"):
        eventually(lambda: server.worker("cuda:0").active == 3)
        multiplies(server.client, device="cuda")
        assert (server.worker("cuda:0").active, server.worker("cuda:0").completed) == (3, 1)
    eventually(lambda: server.worker("cuda:0").active == 0)


def test_queued_work_holds_no_memory_and_leaves_when_its_time_is_up(serve):
    server = serve()
    with endless_calls(server, None, SLOTS):
        eventually(lambda: server.worker().active == SLOTS)
        with pytest.raises(ndwire.DeadlineExceeded):
            server.client.call("spectral_norm", np.ones((2000, 1000)), **ENDLESS, timeout=1)
        eventually(lambda: server.worker().memory_used_bytes < 1 << 20)
        eventually(lambda: server.worker().active == SLOTS)


@contextmanager
def turn_of(queue, tenant, seconds, cancelled=None):
    turn = queue.take(RunContext(cancelled or threading.Event(), tenant=tenant), seconds)
    try:
        yield turn
    finally:
        turn.end()


@pytest.mark.parametrize("may_overcommit", [True, False], ids=["cores", "a GPU"])
@pytest.mark.parametrize("steps", [1, 10**6], ids=["short work", "endless work"])
def test_time_is_shared_by_weight_however_much_work_each_tenant_sends(steps, may_overcommit):
    queue, used = FairQueue(2, may_overcommit, {"ada": 1, "bob": 3}.get), []

    def work(tenant):
        while len(used) < 2000:
            with turn_of(queue, tenant, steps * 0.001) as turn:
                for _ in range(steps):
                    began = time.monotonic()
                    time.sleep(0.001)
                    used.append((tenant, time.monotonic() - began))
                    if len(used) >= 2000:
                        return
                    if turn.must_yield:
                        turn.give_way()

    with ThreadPoolExecutor(16) as threads:
        list(threads.map(work, ["ada"] * 12 + ["bob"] * 4))
    totals = Counter()
    for tenant, seconds in used[200:]:
        totals[tenant] += seconds
    assert 2 < totals["bob"] / totals["ada"] < 4.5


def test_a_tenant_that_is_alone_gets_every_slot_and_no_more():
    queue, cancelled = FairQueue(4, True, lambda tenant: 0.001), threading.Event()
    with turn_of(queue, "ada", 1) as turn:
        assert len(turn.borrow(9)) == 3
        with turn_of(queue, "ada", 1), turn_of(queue, "ada", 1), turn_of(queue, "ada", 1):
            cancelled.set()
            with pytest.raises(ndwire.Cancelled), turn_of(queue, "ada", 1, cancelled):
                pass


def starts_soon(queue, tenant, may_displace=True):
    """A turn, or None if there is none within two seconds."""
    cancelled = threading.Event()
    timer = threading.Timer(2, cancelled.set)
    timer.start()
    try:
        return queue.take(RunContext(cancelled, tenant=tenant), 0.001, may_displace)
    except ndwire.Cancelled:
        return None
    finally:
        timer.cancel()


def test_a_kernel_with_no_checkpoint_lets_every_newcomer_start_beside_it():
    queue = FairQueue(2, True, lambda tenant: 1)
    with turn_of(queue, "ada", 100) as solver:
        assert len(solver.borrow(1)) == 1
        for _ in range(5):
            starts_soon(queue, "bob").end()


@contextmanager
def endless_turn(queue, tenant):
    stop, begun = threading.Event(), threading.Event()

    def work():
        with turn_of(queue, tenant, 100, stop) as turn:
            begun.set()
            while not stop.wait(0.001):
                if turn.must_yield:
                    turn.give_way()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(work)
        try:
            assert begun.wait(10)
            yield
        finally:
            stop.set()


def test_a_newcomer_inherits_no_debt_from_a_tenant_that_waits():
    queue = FairQueue(1, False, {"ada": 1, "low": 0.001, "bob": 1}.get)
    with endless_turn(queue, "ada"), endless_turn(queue, "low"):
        time.sleep(0.2)
        for _ in range(3):
            starts_soon(queue, "bob").end()


def test_work_that_does_not_fit_a_gpu_does_not_start_beside_paused_work():
    queue = FairQueue(1, False, lambda tenant: 1)
    with endless_turn(queue, "ada"), ThreadPoolExecutor(1) as thread:
        large = thread.submit(starts_soon, queue, "eve", may_displace=False)
        time.sleep(0.1)
        starts_soon(queue, "bob").end()
        assert large.result() is None


def test_a_tenant_that_waits_for_its_own_memory_holds_up_nobody_else(shared):
    server, weight = shared("--memory-limit=200MiB"), np.ones((3800, 3800), "float32")
    with ThreadPoolExecutor(2) as threads, as_tenant(server, "ada") as ada:
        for _ in range(2):
            threads.submit(ada.call, "spectral_norm", weight, **ENDLESS)
        eventually(lambda: server.worker().active == 2)
        # By now the second call is urgent.
        time.sleep(1.5)
        multiplies(server.client)
        assert server.worker().active == 2
