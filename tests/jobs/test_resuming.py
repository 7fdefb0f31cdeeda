"""A submission that is made again with its request id is the same one, or is refused."""

import uuid
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
from google.protobuf.json_format import ParseDict

import ndwire
from ndwire.v1 import job_pb2, job_service_pb2_grpc

ITEMS = [np.ones(2), np.full(2, 2.0), np.full(2, 3.0), np.ones(3)]
WEIGHT = np.array([10.0])


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr("ndwire._jobs.submission.MAX_ITEMS", 2)


@pytest.fixture
def submit(client):
    request_id = uuid.uuid4().hex
    return lambda **arguments: client.jobs.submit(**arguments, request_id=request_id)


def cut_off(items):
    yield from items
    raise InterruptedError


def values(job):
    return [item.value.tolist() for item in job.results()]


def closing_over(number=1.0, array=WEIGHT):
    return lambda x, k, w: x * k + w + number + array


def with_another_body():
    return lambda x, k, w: x * k - w + 1.0 + WEIGHT


def on_other_lines():
    return lambda x, k, w: x * k + w + 1.0 + WEIGHT


def with_first(item):
    return {"items": [item, *ITEMS[1:]]}


FUNCTION = {"op_or_program": closing_over(), "attrs": {"k": 2}, "shared": {"w": WEIGHT}}
OP = {"op_or_program": "matmul", "attrs": {"alpha": 2}, "shared": {"y": np.ones(2)}}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"attrs": {"k": 3}}, "other attrs"),
        ({"attrs": {"k": 2.0}}, "other attrs"),
        ({"shared": {"w": WEIGHT + 1}}, "other shared values"),
        ({"shared": {"w": WEIGHT.astype("f4")}}, "other shared values"),
        ({"op_or_program": closing_over(number=2.0)}, "values that it closes over"),
        ({"op_or_program": closing_over(array=-WEIGHT)}, "values that it closes over"),
        ({"op_or_program": with_another_body()}, "another body"),
        ({"op_or_program": values}, "another op or function"),
        ({"device": "cpu"}, "another device"),
        (with_first(np.zeros(2)), "other data in its first 2 items"),
        (with_first(np.ones((1, 2))), "other data"),
        (with_first(np.ones(2).view("i8")), "other data"),
        (with_first("unreadable"), "other data"),
        (with_first(ndwire.Item("key", ITEMS[0])), "other keys for its first 2 items"),
        ({"items": ITEMS[:1]}, "other keys for"),
    ],
)
def test_a_function_job_that_changed_is_refused_and_nothing_is_lost(submit, change, cause):
    with pytest.raises(InterruptedError):
        submit(**FUNCTION, items=cut_off(ITEMS[:3]))
    with pytest.raises(ndwire.InvalidArgument, match=f"was begun with [^.]*{cause}"):
        submit(**FUNCTION | {"items": ITEMS} | change)
    job = submit(**FUNCTION | {"op_or_program": on_other_lines()}, items=ITEMS)
    assert values(job) == [(2 * x + 21).tolist() for x in ITEMS]


@pytest.mark.parametrize("is_complete", [False, True])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"attrs": {"alpha": 3}}, "other attrs"),
        ({"shared": {"y": [1.0, 2.0]}}, "other shared values"),
        ({"shared": {"x": np.ones(2)}}, "other shared values"),
        ({"outputs": ["out"]}, "other outputs"),
        ({"op_or_program": "negative", "attrs": {}, "shared": {}}, "another op or function"),
    ],
)
def test_an_op_job_that_changed_is_refused(submit, change, cause, is_complete):
    with suppress(InterruptedError):
        submit(**OP, items=ITEMS[:3] if is_complete else cut_off(ITEMS[:3]))
    with pytest.raises(ndwire.InvalidArgument, match=f"was begun with {cause}"):
        submit(**OP | change, items=ITEMS[:3])
    equal = {"attrs": {"alpha": 2.0}, "shared": {"y": [1.0, 1.0]}}
    assert values(submit(**OP | equal, items=ITEMS[:3])) == [4, 8, 12]


def test_remote_and_large_inputs_count_by_their_elements(client, submit):
    large = np.arange(150_000.0).reshape(-1, 2)

    def add(items, shared=1.0):
        return submit(op_or_program="add", items=items, shared={"x2": client.put(shared)})

    with pytest.raises(InterruptedError):
        add(cut_off([client.put(WEIGHT), large]))
    for items, shared, cause in [
        ([client.put(-WEIGHT), large], 1.0, "other data"),
        ([client.put(WEIGHT), np.minimum(large, 149_998)], 1.0, "other data"),
        ([client.put(WEIGHT), large], 2.0, "other shared values"),
    ]:
        with pytest.raises(ndwire.InvalidArgument, match=cause):
            add(items, shared)
    job = add([WEIGHT, np.asfortranarray(large.astype(">f8")), 5])
    assert values(job) == [[11], (large + 1).tolist(), 6]


def test_objects_among_attrs_count_by_their_effect(submit):
    def apply(x, f):
        return f(x)

    with pytest.raises(InterruptedError):
        submit(op_or_program=apply, items=cut_off(ITEMS), attrs={"f": (first := lambda x: -x)})
    with pytest.raises(ndwire.InvalidArgument, match="another body"):
        submit(op_or_program=apply, items=ITEMS, attrs={"f": lambda x: x + x})
    job = submit(op_or_program=apply, items=ITEMS, attrs={"f": lambda x: -x})
    assert values(job) == [first(x).tolist() for x in ITEMS]


def test_a_job_that_has_no_items_yet_takes_the_new_values(submit, monkeypatch):
    def add(value, **more):
        return submit(op_or_program="add", items=[1], shared={"x2": np.full(40_000, value)}, **more)

    with monkeypatch.context() as patch:
        # By then the large shared value has gone in a request of its own.
        patch.setattr("ndwire._jobs.submission.Submission._write_batch", None)
        with pytest.raises(TypeError):
            add(1.0)
    with pytest.raises(ndwire.InvalidArgument, match="another device"):
        add(2.0, device="cpu")
    assert values(add(2.0)) == [[3] * 40_000]


def test_two_submissions_at_once_are_not_mixed(submit):
    def overtaken():
        with pytest.raises(InterruptedError):
            submit(**OP, items=cut_off(ITEMS[:2]))
        yield from ITEMS[1:3]
        pytest.fail("it went on")

    with pytest.raises(ndwire.InvalidArgument, match="under way"):
        submit(**OP, items=overtaken())
    assert values(submit(**OP, items=ITEMS[:3])) == [4, 8, 12]


def test_a_complete_job_is_returned_when_its_stored_tensor_is_gone(client, submit):
    client.tensors.put("resuming/y", np.ones(2))
    arguments = OP | {"items": ITEMS[:1], "shared": {"y": "resuming/y"}}
    job = submit(**arguments)
    client.tensors.delete("resuming/y")
    assert submit(**arguments).id == job.id


# The first request of version 0.1's SDK for the job below, with no labels and tensors as lists.
RELEASED = {
    "request_id": "released",
    "shared": {
        "argument 0": {"tensor": {"int_values": [3]}},
        "argument 1": {"tensor": {"values": [10]}},
        "7f968ed6f603.0": {"scalar": {"int_value": 2}},
    },
    "graphs": {
        "7f968ed6f603.1": {
            "graph": {
                "nodes": [
                    {"op": "multiply", "inputs": ["1", "2"], "outputs": ["5"]},
                    {"op": "multiply", "inputs": ["3", "4"], "outputs": ["6"]},
                    {"op": "add", "inputs": ["5", "6"], "outputs": ["7"]},
                ]
            },
            "item_inputs": ["1"],
            "shared_inputs": {"2": "argument 0", "3": "argument 1", "4": "7f968ed6f603.0"},
            "outputs": ["7"],
            "layout": '{"output": 0}',
        }
    },
    "batch": {
        "keys": ["0", "1"],
        "groups": [
            {
                "graph": "7f968ed6f603.1",
                "positions": [0, 1],
                "inputs": [{"tensor": {"shape": [2], "values": [1, 2]}}],
                "stacked": True,
            }
        ],
    },
    "bookmark": "828814f8accf9053e71c5393be66d994d0863192fdc359832d434ce61d07033f",
}


def test_a_function_job_that_the_released_sdk_began_resumes(client, raw):
    def affine(x, a, k, model, params):
        return x * a + params["b"][0] * k

    def submit(items, k=2):
        shared = {"a": np.int64(3), "params": {0: None, "b": [np.array(10.0)]}}
        # It was no argument of the job, so it must not take the number of one.
        shared["model"] = SimpleNamespace(w=np.ones(1))
        return client.jobs.submit(
            affine, items, attrs={"k": k}, shared=shared, request_id="released"
        )

    stub = job_service_pb2_grpc.JobServiceStub(raw.channel)
    begun = stub.SubmitJob(ParseDict(RELEASED, job_pb2.SubmitJobRequest())).job
    items = [np.array(float(n)) for n in range(1, 7)]
    with pytest.raises(ndwire.InvalidArgument, match="other keys"):
        submit(dict(enumerate(items, 1)))
    with pytest.raises(InterruptedError):
        submit(cut_off(items[:4]))
    with pytest.raises(ndwire.InvalidArgument, match="other attrs"):
        submit(items, k=3)
    job = submit(items)
    assert (job.id, values(job)) == (begun.id, [3 * x + 20 for x in items])


def test_a_complete_job_is_refused_with_another_record_among_its_attrs(client):
    def submit(n):
        options = {"attrs": {"k": SimpleNamespace(n=n)}, "request_id": "records"}
        return client.jobs.submit(lambda x, k: x * k.n, [np.ones(1)], **options)

    assert submit(2).id == submit(2).id
    with pytest.raises(ndwire.InvalidArgument, match="other attrs"):
        submit(3)
