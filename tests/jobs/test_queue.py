"""The order in which the queue hands out units, among tenants and within each."""

from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import pytest

from ndwire.errors import error
from ndwire_server.jobs import queue
from support.stores import Store


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "data") as store:
        yield store


def start(store):
    """Claims a unit of one item."""
    unit = store.queue.claim()
    store.queue.shorten(unit, 1)
    return unit


def turns(store, count):
    """Runs that many units one after another, and gives their jobs' request ids."""
    order = []
    for _ in range(count):
        store.complete(unit := start(store))
        order.append(unit.job.request_id)
    return order


@contextmanager
def waiting_claim(store):
    """A claim that must find nothing to run until the block makes room."""
    with ThreadPoolExecutor(1) as thread:
        claim = thread.submit(start, store)
        try:
            assert not wait([claim], 0.05).done
            yield claim
            claim.result(5)
        finally:
            if not claim.done():
                store.queue.close()


def crash(store, unit):
    store.queue.put_back(unit, error("CRASHED", "a worker died"))


def test_tenants_take_turns_whatever_their_priorities_and_counts_of_jobs(store):
    for name in ("a1", "a2"):
        store.submit(name, tenant="ada", items=9, priority=2**31 - 1)
    store.submit("b", tenant="bob", items=3, priority=-1)
    store.submit("c", tenant="cy")
    assert turns(store, 9) == ["a1", "b", "c", "a2", "b", "a1", "b", "a2", "a1"]


@pytest.mark.parametrize("restarts", [False, True])
def test_priority_orders_a_tenants_own_jobs(store, tmp_path, restarts):
    for name, priority in {"low": -1, "x": 0, "y": 0, "high": 5}.items():
        store.submit(name, items=2, priority=priority)
    assert turns(store, 3) == ["high", "high", "x"]
    with Store(store.copy(tmp_path / "copy")) as restarted:
        assert turns(restarted if restarts else store, 5) == ["y", "x", "y", "low", "low"]


def test_concurrency_is_for_each_tenant(store):
    store.queue.set_concurrency(2)
    store.submit("a", tenant="ada", items=9, priority=1)
    endless = [start(store), start(store)]
    with waiting_claim(store) as claim:
        store.submit("b", tenant="bob", items=9)
    assert [claim.result().job.tenant, start(store).job.tenant] == ["bob", "bob"]
    with waiting_claim(store) as claim:
        store.complete(endless[0])
    assert claim.result().job.tenant == "ada"


def test_jobs_that_end_leave_the_order(store):
    cancelled, deleted = (store.submit(name, tenant="ada") for name in ("cancelled", "deleted"))
    store.submit("empty", tenant="ada", items=0)
    store.submit("b", tenant="bob")
    store.job_store.cancel("ada", cancelled.id)
    store.job_store.delete("ada", deleted.id)
    assert turns(store, 1) == ["b"]
    with waiting_claim(store) as claim:
        store.submit("again", tenant="ada")
    assert claim.result().job.request_id == "again"


def test_a_claim_costs_the_same_however_many_jobs_wait(store):
    def work_of_a_round():
        steps = []
        store.database._db.set_progress_handler(lambda: steps.append(1), 1)
        assert turns(store, 2) == ["a", "b"]
        store.database._db.set_progress_handler(None, 1)
        return len(steps)

    store.submit("a", tenant="ada", items=9, priority=2)
    store.submit("b", tenant="bob", items=9)
    before = work_of_a_round()
    for index in range(100):
        store.submit(str(index), tenant="ada", priority=1)
    assert work_of_a_round() < before + 100


def test_a_unit_that_runs_alone_excludes_its_own_tenant_for_good(store, monkeypatch):
    monkeypatch.setattr(queue, "_EXCLUSIVE_SECONDS", 0)
    store.queue.set_concurrency(2)
    store.submit("a", tenant="ada", items=9)
    ordinary = start(store)
    crash(store, start(store))
    store.submit("b", tenant="bob")
    assert turns(store, 1) == ["b"]
    with waiting_claim(store) as claim:
        store.complete(ordinary)
    suspect = claim.result()
    assert suspect.alone
    with waiting_claim(store) as claim:
        store.complete(suspect)
    assert not claim.result().alone


@pytest.mark.parametrize("release", ["ends", "grows old"])
@pytest.mark.parametrize("first", ["suspect", "ordinary"])
def test_it_excludes_other_tenants_only_while_the_running_unit_is_recent(store, first, release):
    store.submit("suspect", tenant="ada")
    unit = start(store)
    store.submit("ordinary", tenant="bob", items=2)
    other = start(store)
    crash(store, unit)
    if first == "suspect":
        store.complete(other)
    running = start(store) if first == "suspect" else other
    assert running.job.request_id == first
    with waiting_claim(store) as claim:
        if release == "ends":
            store.complete(running)
        else:
            running.started -= queue._EXCLUSIVE_SECONDS
    assert {first, claim.result().job.request_id} == {"suspect", "ordinary"}


def test_a_busy_tenant_does_not_starve_a_unit_that_must_run_alone(store):
    store.queue.set_concurrency(2)
    store.submit("suspect", tenant="ada")
    unit = start(store)
    store.submit("busy", tenant="bob", items=9)
    running = start(store)
    crash(store, unit)
    with waiting_claim(store) as claim:
        store.complete(running)
    assert claim.result().job.request_id == "suspect"


def test_an_item_that_kills_the_server_does_not_fail_another_tenants_endless_one(store, tmp_path):
    store.submit("endless", tenant="ada")
    start(store)
    store.submit("killer", tenant="bob")
    start(store)
    data = store.copy(tmp_path / "killed")
    for crashes in range(queue.MAX_CRASHES + 1):
        with Store(data) as restarted:
            unit = start(restarted)
            assert (unit.job.request_id, unit.alone, unit.crashes) == ("killer", True, crashes)
            if crashes == queue.MAX_CRASHES:
                restarted.complete(unit)
                assert start(restarted).crashes == 0


def run_with_killers(store, killers):
    """Runs every unit, two at a time, with a restart whenever a killer is among them.

    It gives the counts of runs and crashes, the items that were done, and those that were blamed.
    """
    runs, crashes, done, blamed = 0, 0, [], []
    while store.database.jobs.runnable():
        store.queue.set_concurrency(2)
        units = []
        while len(units) < 2 and store.queue._next():
            units.append(unit := store.queue.claim())
            store.queue.shorten(unit, unit.items)
        runs += len(units)
        spans = {unit: range(unit.first, unit.first + unit.items) for unit in units}
        tried = [span for unit, span in spans.items() if unit.crashes < queue.MAX_CRASHES]
        if any(killer in span for killer in killers for span in tried):
            crashes += 1
            store.queue = queue.Queue(store.job_store)
            continue
        for unit, span in spans.items():
            (done if span in tried else blamed).extend(span)
            store.complete(unit)
    return runs, crashes, sorted(done), blamed


@pytest.mark.parametrize("dies", ["server", "worker"])
def test_a_crash_that_is_no_items_fault_costs_few_runs(store, dies):
    store.submit("a", items=4096)
    unit = store.queue.claim()
    if dies == "server":
        store.queue = queue.Queue(store.job_store)
    else:
        crash(store, unit)
    assert run_with_killers(store, []) == (64, 0, [*range(4096)], [])


@pytest.mark.parametrize(
    ("items", "killers", "most_crashes"),
    [(1, [0], 4), (64, [63], 4), (65, [64], 5), (4096, [0], 5), (4096, [70, 71, 4095], 12)],
)
def test_killers_are_found_in_few_crashes_and_runs(store, items, killers, most_crashes):
    store.submit("a", items=items)
    runs, crashes, done, blamed = run_with_killers(store, killers)
    assert (blamed, done) == (killers, [n for n in range(items) if n not in killers])
    assert crashes <= most_crashes
    assert runs < 200 * len(killers)


def test_a_workers_death_does_not_bring_back_a_cancelled_jobs_items(store):
    job = store.submit("a", items=100)
    unit = store.queue.claim()
    store.job_store.cancel(job.tenant, job.id)
    crash(store, unit)
    assert store.database.units.first_waiting(job.seq) is None
