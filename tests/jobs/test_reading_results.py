"""`ListJobResults` with only the failures, and in each form."""

import gc
import json

import numpy as np
import pytest

from ndwire.v1 import job_pb2, job_service_pb2_grpc
from support.numerics import assert_same
from support.servers import command, eventually, fails, numpy_dtype


def replies(raw, job, start=0, **fields):
    """Pages through a final job, with gRPC's default limit on a reply's size."""
    stub = job_service_pb2_grpc.JobServiceStub(raw.channel)
    while True:
        reply = stub.ListJobResults(job_pb2.ListJobResultsRequest(id=job.id, start=start, **fields))
        if not reply.batches:
            return
        yield reply
        start = reply.batches[-1].first_index + len(reply.batches[-1].keys)


def read_values(raw, job, form, start=0):
    """Each item's first output by index, and the indices of those that came as handles."""
    values, handles = {}, []
    for reply in replies(raw, job, start, result_form=form):
        for batch, group in ((b, g) for b in reply.batches for g in b.groups):
            indices = [batch.first_index + position for position in group.positions]
            if (result := group.outputs[0]).HasField("held"):
                handles += indices
                array = raw.download(result.held.handle)
            else:
                tensor = result.tensor
                assert not tensor.data
                numbers = [*tensor.values, *tensor.int_values, *tensor.uint_values]
                array = np.array(numbers, numpy_dtype(tensor.dtype)).reshape(tensor.shape)
            assert not values.keys() & set(indices)
            values |= zip(indices, array if group.stacked else [array], strict=True)
        if reply.session_id:
            raw.close(reply.session_id)
    return values, handles


@pytest.fixture(scope="module")
def mixed(client):
    items = np.tile(np.eye(2), (9000, 1, 1))
    failed = [0, 1, 2, 700, 4095, 4096, 8999]
    items[failed] = 0
    keyed = {f"k{n}": x for n, x in enumerate(items)}
    return client.jobs.submit("inv", keyed).wait(progress=False), failed


def test_only_failures_are_listed_from_any_start(raw, mixed):
    job, failed = mixed
    for start in (0, 2, 3, 701, 4096, 4097, 8999, 9000):
        found = [(x.index, x.key, x.error.reason) for x in job.results(start, failed=True)]
        assert found == [(n, f"k{n}", "BAD_VALUE") for n in failed if n >= start]
    (reply,) = replies(raw, job, only_failures=True)
    assert [key for batch in reply.batches for key in batch.keys] == [f"k{n}" for n in failed]
    assert not any(batch.groups for batch in reply.batches)


def test_the_command_lists_only_failures(server, mixed):
    job, failed = mixed
    done = command("job", "results", job.id, "--failed", "--json", f"--address={server.address}")
    assert [json.loads(line)["index"] for line in done.stdout.splitlines()] == failed


def test_many_long_failures_fit_their_replies(client, raw):
    keys = [f"{n:01000}" for n in range(4500)]
    job = client.jobs.submit("inv", dict.fromkeys(keys, np.ones(3))).wait(progress=False)
    pages = list(replies(raw, job, only_failures=True))
    assert len(pages) > 1
    assert [key for page in pages for batch in page.batches for key in batch.keys] == keys


def test_a_failure_beyond_an_unfinished_item_waits_for_it(client, raw):
    items = [np.ones((300, 500)), np.array("text"), np.ones((500, 300))]
    job = client.jobs.submit("spectral_norm", items, attrs={"power_iters": 10**12})
    try:
        eventually(lambda: job.state == "running")
        assert not list(replies(raw, job, only_failures=True, seconds=0.1))
    finally:
        job.delete()


@pytest.mark.parametrize("form", ["RESULT_FORM_NUMBERS", "RESULT_FORM_HANDLE"])
def test_results_come_in_the_form_that_is_asked_for(client, raw, form):
    # As numbers, a negative int8 takes ten bytes, so what is stored as one reply needs several.
    items = [np.full(1000, 1 + n % 100, "i1") for n in range(900)]
    items[3], items[7], items[400] = np.float32([[1.5], [2]]), np.array("text"), np.array(3.0)
    items += [np.ones(500_000, "i1"), np.ones(200_000)]
    job = client.jobs.submit("negative", items).wait(progress=False)
    values, handles = read_values(raw, job, form, start=2)
    assert sorted(values) == [n for n in range(2, len(items)) if n != 7]
    assert sorted(handles) == ([900, 901] if form == "RESULT_FORM_NUMBERS" else sorted(values))
    for index, value in values.items():
        assert_same(np.asarray(value), np.asarray(-items[index]))
    pages = replies(raw, job, result_form=form)
    failed = [b.keys[x.position] for b in next(pages).batches for x in b.failures]
    assert failed == ["7"]


def test_an_unknown_form_is_refused(raw, mixed):
    with fails("INVALID_ARGUMENT", "BAD_ARGUMENT", "unknown result_form 99"):
        next(replies(raw, mixed[0], result_form=99))


def test_results_are_made_as_they_are_read(client):
    """Otherwise a long job's would outlive the young collections, and set off full ones."""
    results = client.jobs.submit("negative", np.arange(3000)).wait(progress=False).results(5)
    before = len(gc.get_objects())
    first = next(results)
    assert len(gc.get_objects()) - before < 1000
    assert [item.value for item in (first, *results)] == [-n for n in range(5, 3000)]
