import itertools
import time
from collections import namedtuple

import numpy as np
import pytest
from google.protobuf.json_format import ParseDict

import ndwire
import ndwire.array_api as xp
from ndwire.ops import find_op
from ndwire.v1 import job_pb2, job_service_pb2_grpc
from support.numerics import assert_same, sample
from support.op_table import TABLE
from support.servers import array, eventually, fails, fake_gpus

pytestmark = pytest.mark.also_on_cluster

MIB = 1 << 20
SLOW = {"attrs": {"power_iters": 1500}, "outputs": "sigma"}
ENDLESS = {"attrs": {"power_iters": 10**12}, "outputs": "sigma"}


def values(job, start=0):
    return [item.value for item in job.results(start)]


def test_items_of_mixed_shapes_come_back_in_order(client):
    rng = np.random.default_rng(0)
    shapes = [[(3, 3), (2, 5), (4, 2, 2), (0, 3)][i] for i in rng.integers(0, 4, 9000)]
    items = [sample(rng, shape, "float32") * (rng.random(shape[-1]) < 0.7) for shape in shapes]
    items[4500] = sample(rng, (700, 600))
    job = client.jobs.submit("matrix_rank", iter(items), name="<b>mixed</b>", priority=3)
    results = list(job.results())
    assert [(item.index, item.key, item.error) for item in results] == [
        (i, str(i), None) for i in range(9000)
    ]
    for item, x in zip(results, items, strict=True):
        assert_same(item.value, np.linalg.matrix_rank(x) if x.size else np.int64(0))
    info = client.jobs.get(job.id).info
    assert (info.name, info.priority, info.state) == ("<b>mixed</b>", 3, "succeeded")
    assert (info.items, info.succeeded, info.failed, info.seconds_left) == (9000, 9000, 0, 0)
    assert info.created <= info.finished
    for start in (1, 4500, 8999, 9000, 10**9):
        assert [item.index for item in job.results(start)] == [*range(start, 9000)]


@pytest.mark.parametrize("row", [r for r in TABLE if r.varying], ids=lambda row: row.op)
def test_a_stack_gives_what_its_items_give_one_by_one(client, where, row):
    inputs, op = row.draw(row.dtypes[-1]), find_op(row.op).taking(len(row.inputs))
    choices = [tuple(row.varying), (row.varying[0],), (row.varying[-1],)]
    # A worker stacks as the server does, and each job there takes several tasks.
    for own in set(choices[-1:] if where == "cluster" else choices):
        calls = [
            [x * scale if i in own and x.dtype.kind in "fc" else x for i, x in enumerate(inputs)]
            for scale in (1, 0.5, 0.75)
        ]
        shared = {op.input_names[i]: x for i, x in enumerate(inputs) if i not in own}
        items = [tuple(np.asarray(call[i]) for i in own) for call in calls]
        job = client.jobs.submit(
            row.op, items, attrs=row.attrs, shared=shared, outputs=op.output_names
        )
        for got, call in zip(values(job), calls, strict=True):
            wants = row.expected([np.asarray(x) for x in call])
            for each, want in zip(got, wants, strict=False):
                assert_same(each, want, ulps=64 * row.slack)


def test_small_items_run_as_few_graphs(serve):
    server = serve()
    job = server.client.jobs.submit(
        lambda x: xp.linalg.det(x @ x.T + 1).max(), np.ones((3000, 2, 2))
    )
    assert values(job) == [0] * 3000
    assert server.worker().completed < 20


def test_a_bad_item_fails_alone(client):
    items = {f"k{i}": np.eye(3) for i in range(300)}
    items |= {"k7": np.full((3, 3), np.nan), "k8": np.ones(3), "k9": "text", "k10": [[1], [1, 2]]}
    items |= {
        "k11": (np.eye(2),) * 3,
        "k299": np.full((3, 3), np.inf),
        "k12": (np.ones((2**45, 0, 0))),
    }
    job = client.jobs.submit("matrix_rank", items).wait(progress=False)
    assert (job.state, job.info.succeeded, job.info.failed) == ("completed_with_failures", 293, 7)
    failures = {item.key: item.error for item in job.results() if item.error}
    for key, message in {
        "k7": "holds nan",
        "k8": "at least 2 axes",
        "k9": "holds text",
        "k10": "cannot be read",
        "k11": "3 inputs",
        "k299": "holds inf",
    }.items():
        assert isinstance(failures[key], ndwire.InvalidArgument)
        assert message in str(failures[key])
    assert isinstance(failures["k12"], ndwire.ResourceExhausted)
    assert [item.value for item in job.results() if not item.error] == [3] * 293


def test_every_kind_of_item_and_shared_value(client):
    weight = sample(np.random.default_rng(0), (600, 500))
    client.tensors.put("jobs/w", weight)
    reused = np.empty(600)

    def items():
        for index in range(50):
            reused[:] = index
            yield ndwire.Item(("row", index), reused)

    for shared in (weight, "jobs/w", client.put(weight)):
        before = client.stats().bytes_sent
        job = client.jobs.submit("matmul", items(), shared={"y": shared})
        assert client.stats().bytes_sent - before < 300_000 + weight.nbytes * (shared is weight)
        assert_same(np.array(values(job)), np.arange(50)[:, None] * weight.sum(0), ulps=64)
    assert next(job.results(1)).key == "('row', 1)"
    x = np.ones(2, ">f4")
    job = client.jobs.submit("add", [(x, 2.0), (client.put(x), x), (1, 2), ([1], np.float32(1))])
    assert [(v.dtype.name, v.sum()) for v in values(job)] == [
        ("float32", 6),
        ("float32", 4),
        ("int64", 3),
        ("float64", 2),
    ]
    assert client.jobs.submit("add", []).state == "succeeded"


def test_outputs_come_as_from_call(client):
    w = np.diag([2.0, 1.0])
    for outputs in (None, "sigma", ["u", "sigma"]):
        job = client.jobs.submit("spectral_norm", [w, w], attrs={"power_iters": 9}, outputs=outputs)
        want = client.call("spectral_norm", w, power_iters=9, outputs=outputs)
        assert repr(values(job)) == repr([want, want])
    job = client.jobs.submit("unique_counts", [[1, 1, 2], [3, 3, 3]])
    assert [value.counts.tolist() for value in values(job)] == [[2, 1], [3]]


def test_a_program_needs_nothing_of_its_session(server):
    Pair = namedtuple("Pair", "loss gradient")
    with ndwire.connect(server.address) as client:
        offset = client.put(10.0)

        @ndwire.program
        def f(x, params, power, rate):
            loss, gradient = ndwire.value_and_grad(lambda x: (x**power @ params["w"]).sum())(x)
            return {"pair": Pair(loss * rate + offset, gradient), 3: [x.shape[0], offset]}

        items = [np.ones((n, 2), "f4") for n in (1, 2, 1, 1)] + [np.ones(3)]
        shared = {"params": {"w": np.array([1, 2], "f4")}, "rate": 0.5}
        job_id = client.jobs.submit(f, items, attrs={"power": 2}, shared=shared).id
    *results, bad = server.client.jobs.get(job_id).results()
    for item, rows in zip(results, (1, 2, 1, 1), strict=True):
        assert (item.value["pair"].loss, item.value[3]) == (1.5 * rows + 10, [rows, 10])
        assert_same(item.value["pair"].gradient, np.array([[2, 4]] * rows, "f4"))
    assert "inner sizes 3 and 2 differ" in str(bad.error)


def test_a_job_keeps_the_value_that_a_name_had(serve):
    client = serve().client
    hog = client.jobs.submit("spectral_norm", [np.eye(2)] * 64, priority=1, **ENDLESS)
    client.tensors.put("w", np.ones(MIB))
    job = client.jobs.submit("vecdot", [np.ones(MIB)], shared={"x2": "w"})
    assert client.info().disk_used_bytes < 17 * MIB
    client.tensors.put("w", np.zeros(1))
    hog.delete()
    assert values(job) == [MIB]
    eventually(lambda: client.info().disk_used_bytes < 1000)


def test_a_job_may_be_larger_than_memory(serve):
    server = serve("--memory-limit=32MiB")
    job = server.client.jobs.submit("negative", (np.full(6 * MIB, n, "int8") for n in range(16)))
    assert [(x.min(), x.max()) for x in (item.value for item in job.results())] == [
        (-n, -n) for n in range(16)
    ]
    job = server.client.jobs.submit("full", np.arange(40, dtype="i1"), attrs={"shape": [900_000]})
    assert [item.value[-1] for item in job.results()] == [*range(40)]
    assert server.client.info().sessions == 0


def test_progress_reading_while_it_runs_and_cancel(serve):
    server = serve()
    job = server.client.jobs.submit("spectral_norm", np.ones((500, 2, 2)), **SLOW)
    assert [item.index for item in itertools.islice(job.results(), 5)] == [*range(5)]
    info = job.refresh()
    assert (info.state, info.finished) == ("running", None)
    assert 5 <= info.succeeded < 400
    assert info.seconds_left > 1
    with pytest.raises(ndwire.DeadlineExceeded):
        job.wait(0.2, progress=False)
    done = job.cancel().info.succeeded
    eventually(lambda: not server.worker().active)
    assert (job.wait().state, job.refresh().succeeded) == ("cancelled", done)
    assert values(job) == pytest.approx([2] * done)
    job.delete()
    for use in (job.refresh, job.delete, job.cancel, lambda: values(job)):
        with pytest.raises(ndwire.NotFound, match="no job"):
            use()
    assert server.client.info().disk_used_bytes == 0


def test_interactive_work_and_small_jobs_pass_a_huge_one(serve):
    client = serve().client
    huge = client.jobs.submit("spectral_norm", np.ones((5000, 2, 2)), **SLOW)
    low = client.jobs.submit("negative", [1], priority=-1)
    assert values(client.jobs.submit("negative", [1, 2])) == [-1, -2]
    assert (huge.state, low.state) == ("running", "queued")
    huge.cancel()
    assert values(low) == [-1]
    client.jobs.submit("spectral_norm", [np.eye(2)] * 64, **ENDLESS)
    assert client.call("matmul", np.eye(600), np.eye(600), timeout=20).sum() == 600


def test_listing_is_paged_and_filtered(serve):
    server = serve()
    done = [server.client.jobs.submit("negative", [1]).wait(progress=False).id for _ in range(5)]
    cancelled = server.client.jobs.submit("spectral_norm", [np.eye(2)], **ENDLESS).cancel()
    assert [job.id for job in server.client.jobs.list()] == [cancelled.id, *done[::-1]]
    assert [job.id for job in server.client.jobs.list(["cancelled", "queued"])] == [cancelled.id]
    stub, request = (
        job_service_pb2_grpc.JobServiceStub(server.raw.channel),
        job_pb2.ListJobsRequest(states=["JOB_STATE_SUCCEEDED"], page_size=3),
    )
    first = stub.ListJobs(request)
    request.page_token = first.next_page_token
    second = stub.ListJobs(request)
    assert ([job.id for job in (*first.jobs, *second.jobs)], second.next_page_token) == (
        done[::-1],
        "",
    )


def failing_after(count):
    for index in itertools.count():
        if index == count:
            raise OSError("the source failed")
        yield np.array(index)


def test_a_submission_resumes_from_its_last_acknowledged_item(serve):
    server = serve()
    jobs = server.client.jobs
    with pytest.raises(OSError, match="the source failed"):
        jobs.submit("negative", failing_after(9000), request_id="r")
    (partial,) = jobs.list()
    time.sleep(0.2)
    assert (partial.state, partial.info.items, server.worker().completed) == ("submitting", 8192, 0)
    before = server.client.stats().bytes_sent
    job = jobs.submit("negative", map(np.array, range(9000)), request_id="r")
    assert server.client.stats().bytes_sent - before < 20_000
    assert (job.id, values(job)) == (partial.id, [*range(0, -9000, -1)])
    assert jobs.submit("negative", failing_after(0), request_id="r").id == job.id
    with pytest.raises(OSError, match="the source failed"):
        jobs.submit("negative", failing_after(9000))
    assert len(jobs.list()) == 1


def test_a_resumed_submission_is_the_same_job_or_is_refused(client):
    def submit(items, op="multiply"):
        return client.jobs.submit(op, items, shared={"x2": "resumed/w"}, request_id="same")

    client.tensors.put("resumed/w", 2)
    with pytest.raises(OSError, match="the source failed"):
        submit(failing_after(5000))
    client.tensors.put("resumed/w", 10)
    items = np.arange(5000)
    for other in ((items, "add"), (items[:3],), (dict(enumerate(items, 1)),)):
        with pytest.raises(ndwire.InvalidArgument, match="another op or other keys"):
            submit(*other)
    assert values(submit(items)) == [*range(0, 10_000, 2)]


def test_a_function_that_trips_on_one_shape_fails_that_item(client):
    job = client.jobs.submit(lambda x: x.sum() / x.shape[1], [np.eye(2), np.ones(2), np.eye(2)])
    assert values(job) == [1, None, 1]
    assert "float64[2]], the function raised IndexError" in str(next(job.results(1)).error)
    assert values(client.jobs.submit("clip", [(5, None)], shared={"min": None, "max": 3})) == [3]


def test_abandoned_and_old_jobs_are_removed(serve):
    server = serve("--submission-timeout=1s", "--job-retention=2s")
    jobs = server.client.jobs
    with pytest.raises(OSError, match="the source failed"):
        jobs.submit("negative", failing_after(5000), request_id="r")
    jobs.submit("negative", [1]).wait(progress=False)
    running = jobs.submit("spectral_norm", [np.eye(2)], **ENDLESS)
    assert len(jobs.list()) == 3
    eventually(lambda: [job.id for job in jobs.list()] == [running.id])


@pytest.mark.embedded_only(reason="it uses the server's GPU; test_placement.py has the workers'")
def test_a_job_on_a_gpu(serve, tmp_path):
    server = serve("--devices=auto", env=fake_gpus(tmp_path))
    assert values(server.client.jobs.submit("det", [np.eye(2)] * 9, device="cuda")) == [1] * 9
    assert (server.worker("cuda:0").completed, server.worker().completed) == (1, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"op_or_program": "rank"}, "unknown op"),
        ({"attrs": {"tolerance": 1}}, "unknown attribute"),
        ({"op_or_program": "astype"}, "dtype is required"),
        ({"shared": {"y": 1}}, "unknown input"),
        ({"outputs": "sigma"}, "unknown output"),
        ({"device": "cuda"}, "no device"),
        ({"items": 5}, "items must be"),
        ({"priority": 0.5}, "priority must be"),
        ({"request_id": ""}, "request_id must"),
        ({"items": {"k" * 2000: 1}}, "a key must"),
    ],
)
def test_a_bad_job_is_refused_whole(client, arguments, message):
    before = len(client.jobs.list())
    with pytest.raises(ndwire.InvalidArgument, match=message):
        client.jobs.submit(**{"op_or_program": "matrix_rank", "items": [np.eye(2)], **arguments})
    assert len(client.jobs.list()) == before


GRAPH = {
    "graph": {"nodes": [{"op": "multiply", "inputs": ["x", "w"], "outputs": ["y"]}]},
    "item_inputs": ["x"],
    "shared_inputs": {"w": "weight"},
    "outputs": ["y"],
}
GROUP = {
    "graph": "g",
    "positions": [0, 1],
    "stacked": True,
    "inputs": [{"tensor": {"shape": [2], "values": [1, 2]}}],
}


def submit(raw, **changes):
    fields = {
        "request_id": str(time.monotonic_ns()),
        "graphs": {"g": GRAPH},
        "shared": {"weight": {"stored": "raw/w"}},
        "batch": {"keys": ["a", "b"], "groups": [GROUP]},
        "last": True,
    }
    request = ParseDict(fields | changes, job_pb2.SubmitJobRequest())
    return job_service_pb2_grpc.JobServiceStub(raw.channel).SubmitJob(request).job


def test_a_client_with_no_sdk_and_no_session(client, raw):
    client.tensors.put("raw/w", 3.0)
    job = submit(raw)
    stub = job_service_pb2_grpc.JobServiceStub(raw.channel)
    (batch,) = stub.ListJobResults(job_pb2.ListJobResultsRequest(id=job.id, seconds=20)).batches
    assert (batch.keys, array(batch.groups[0].outputs[0]).tolist()) == (["a", "b"], [3, 6])
    assert values(client.jobs.get(job.id)) == [3, 6]


@pytest.mark.parametrize(
    ("changes", "code", "reason"),
    [
        ({"shared": {}}, "INVALID_ARGUMENT", "BAD_ARGUMENT"),
        ({"graphs": {}}, "INVALID_ARGUMENT", "BAD_ARGUMENT"),
        ({"shared": {"weight": {"stored": "absent"}}}, "NOT_FOUND", "NO_SUCH_TENSOR"),
        ({"first_index": 2}, "NOT_FOUND", "NO_SUCH_JOB"),
        ({"batch": {"keys": ["a"], "groups": [GROUP]}}, "INVALID_ARGUMENT", "BAD_MESSAGE"),
        (
            {"batch": {"keys": ["a"], "groups": [GROUP | {"positions": [0]}]}},
            "INVALID_ARGUMENT",
            "BAD_MESSAGE",
        ),
        (
            {"batch": {"keys": ["a", "b"], "groups": [GROUP | {"stacked": False}]}},
            "INVALID_ARGUMENT",
            "BAD_MESSAGE",
        ),
    ],
)
def test_a_malformed_submission_changes_nothing(client, raw, changes, code, reason):
    client.tensors.put("raw/w", 3.0)
    before = len(client.jobs.list())
    with fails(code, reason):
        submit(raw, **changes)
    assert len(client.jobs.list()) == before


@pytest.mark.embedded_only(
    reason="it fills the server's memory; test_placement.py has the workers'"
)
def test_items_that_fit_only_singly_take_turns_and_one_that_never_fits_fails(serve):
    client = serve("--memory-limit=17MiB").client
    job = client.jobs.submit("negative", [np.ones(6 * MIB, "int8")] * 6)
    assert [x.max() for x in values(job)] == [-1] * 6
    client.tensors.put("w", np.ones(9 * MIB, "int8"))
    job = client.jobs.submit("isin", [np.ones(9 * MIB, "int8")], shared={"x2": "w"})
    assert next(job.results()).error.reason == "MEMORY_LIMIT"


def test_finished_inputs_make_room_for_results(serve):
    client = serve("--disk-limit=10MiB").client
    job = client.jobs.submit("negative", [np.ones(MIB, "int8")] * 7)
    eventually(lambda: job.state == "succeeded")


def test_results_with_long_descriptions_or_32_axes_can_be_read(client):
    keys = [f"{index:0100}" for index in range(300)]
    job = client.jobs.submit(
        lambda x: dict.fromkeys(keys, x), [np.ones(n, "i1") for n in range(120)]
    )
    assert [len(value[keys[-1]]) for value in values(job)] == [*range(120)]
    job = client.jobs.submit("reshape", np.ones((3, 1)), attrs={"shape": [1] * 32})
    assert [value.ndim for value in values(job)] == [32] * 3
