"""Work never waits for memory that only its own request, session or job could free.

The server would wait for an hour, so any such wait ends in a test's timeout.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import ndwire
import ndwire.array_api as xp
from support.servers import Server, eventually, fails

MIB = 1 << 20
SECONDS = 30


@pytest.fixture(scope="module")
def patient(tmp_path_factory):
    flags = "--memory-limit=64MiB", "--memory-wait=1h"
    with Server(tmp_path_factory.mktemp("patient"), *flags) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def own(patient):
    with ndwire.connect(patient.address) as client:
        yield client
    eventually(lambda: not patient.client.info().sessions)


@pytest.fixture
def other(patient):
    with closing(ndwire.connect(patient.address)) as client:
        yield client


def block(mib, value=1):
    return np.full(mib * MIB, value, "int8")


def filled(client, mib):
    """An array that takes its memory when it is computed."""
    return -xp.broadcast_to(client.put(np.int8(1)), (mib * MIB,))


def refusal(array):
    with pytest.raises(ndwire.ResourceExhausted) as caught:
        array.wait(SECONDS)
    return caught.value


def test_a_batch_does_not_wait_for_its_own_results(own):
    x = own.put(block(8))
    products = [x * i for i in range(10)]
    assert not products[0].numpy(SECONDS).any()
    assert (products[5].numpy(SECONDS) == 5).all()
    for product in products[6:]:
        failure = refusal(product)
        assert failure.reason == "MEMORY_BUSY"
        assert "limit is 64 MiB" in str(failure)
        assert "its own session holds 56 MiB" in str(failure)


def test_a_batch_frees_each_dropped_input_after_its_last_use(own):
    weights = [own.put(block(8, i)) for i in range(6)]
    weights = [w * 2 for w in weights]
    assert [int(w.numpy(SECONDS)[-1]) for w in weights] == [0, 2, 4, 6, 8, 10]


def test_a_step_does_not_wait_for_an_input_of_a_later_one(own):
    late = own.put(block(40))
    result = late.max() + (late[:2] + filled(own, 30).min())
    del late
    assert "its own session holds 40 MiB" in str(refusal(result))


def test_a_run_does_not_wait_for_the_inputs_of_runs_that_wait_for_it(own):
    late = own.put(block(40))
    first = ndwire.program(lambda: filled(own, 30))()
    second = ndwire.program(lambda a, b: a.max() + b.max())(late, first)
    del late
    assert "its own session holds 40 MiB" in str(refusal(second))


def test_a_run_that_is_waiting_notices_what_its_session_takes_meanwhile(own, other):
    hog = other.put(block(10))
    waiting = ndwire.program(lambda: filled(own, 56))()
    kept = [own.put(block(1)).wait() for _ in range(5)]
    assert "its own session holds 5 MiB" in str(refusal(waiting))
    assert int(hog[0]) == int(kept[0][0]) == 1


def test_work_that_came_first_lets_pass_the_work_whose_memory_it_needs(own, other):
    theirs, mine = other.put(block(30)), own.put(block(2))
    large = filled(own, 40)
    # This sends the batch, which then waits for `theirs`.
    large._value.session.flush()
    assert int(mine[0]) == 1
    assert (-theirs[: 8 * MIB]).max().numpy(SECONDS) == -1
    del theirs
    assert large.max().numpy(SECONDS) == -int(mine[0])


def test_a_call_does_not_retry_while_its_own_session_is_in_the_way(own):
    x, spare = own.put(block(24)), own.put(block(24))
    before = own.stats().round_trips
    with pytest.raises(ndwire.ResourceExhausted, match="own session holds 48 MiB") as caught:
        own.call("negative", x, timeout=SECONDS)
    assert (caught.value.reason, caught.value.retry_after) == ("MEMORY_BUSY", None)
    assert own.stats().round_trips - before <= 2
    del spare
    assert (own.call("negative", x, timeout=SECONDS) == -1).all()


def test_named_tensors_that_do_not_fit_together(patient, own):
    for value, name in enumerate("ab"):
        own.tensors.put(name, block(40, value))
    inputs = {"x1": {"stored": "a"}, "x2": {"stored": "b"}}
    with ThreadPoolExecutor(1) as thread, fails("RESOURCE_EXHAUSTED", "MEMORY_LIMIT", "40 MiB"):
        thread.submit(patient.raw.call, "add", inputs=inputs).result(SECONDS)
    assert "loading int8" in str(refusal(own.tensors.get("a") + own.tensors.get("b")))
    for name in "ab":
        own.tensors.delete(name)


def test_a_jobs_items_do_not_wait_for_each_others_inputs(own, monkeypatch):
    # Other clients may send many large items in one batch.
    monkeypatch.setattr("ndwire._jobs.submission.INLINE_BYTES", 64 * MIB)
    items = [own.put(block(6, i)) for i in range(8)]
    job = own.jobs.submit("slice", items, attrs={"start": 0, "stop": 1})
    job.wait(SECONDS, progress=False)
    assert [each.value.tolist() for each in job.results()] == [[i] for i in range(8)]


def test_a_job_runs_smaller_stacks_in_the_memory_that_is_left(own, other):
    hog = other.put(block(56))
    job = own.jobs.submit(lambda x: (-xp.broadcast_to(x, (MIB // 8,))).max(), np.arange(20.0))
    job.wait(SECONDS, progress=False)
    assert [float(each.value) for each in job.results()] == [-i for i in range(20)]
    assert int(hog[0]) == 1
