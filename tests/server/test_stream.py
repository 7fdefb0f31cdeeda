"""The `Session` stream, as a client in any language sees it."""

import base64

import pytest
from google.protobuf.json_format import ParseDict

from ndwire.v1 import stream_pb2
from support.servers import array, fails

HASH = "AQ=="
FLOAT = {"dtype": "DTYPE_FLOAT64"}
PUT = {"put": {"id": 1, "tensor": {"values": [3]}}}
RUN = {"hash": HASH, "input_ids": [1], "scalars": [{"int_value": 2}], "output_ids": [2]}
FETCH = {"fetch": {"ids": [2]}}


def define(op="multiply", inputs=("x", "k")):
    node = {"op": op, "inputs": list(inputs), "outputs": ["y"], "label": "here"}
    given = [
        {"name": "x", "spec": FLOAT},
        {"name": "k", "spec": {"dtype": "DTYPE_INT64"}, "scalar": True, "weak": True},
    ]
    return {"define": {"hash": HASH, "graph": {"nodes": [node]}, "inputs": given, "outputs": ["y"]}}


def converse(raw, session, commands, first=1):
    """Sends the commands and closes its side. Returns the answers to the fetches."""
    numbered = [{"number": number, **command} for number, command in enumerate(commands, first)]
    request = ParseDict({"session_id": session, "commands": numbered}, stream_pb2.SessionRequest())
    return [r.fetched for r in raw.stub.Session(iter([request])) if r.HasField("fetched")]


@pytest.fixture
def session(raw):
    opened = raw.open()
    yield opened
    raw.close(opened)


def test_a_repeat_is_skipped_but_a_fetch_is_answered_again(server, raw, session):
    commands = [PUT, define(), {"run": RUN}, {"free": {"ids": [1]}}, FETCH]
    before = server.worker().completed
    for _ in range(2):
        (fetched,) = converse(raw, session, commands)
        assert (fetched.number, array(fetched.results[0])) == (5, 6)
    assert server.worker().completed == before + 1


def packed(data):
    return {"scalars": [], "packed_scalars": base64.b64encode(data).decode()}


def test_scalars_may_be_packed(raw, session):
    run = RUN | packed((-2).to_bytes(8, "little", signed=True))
    (fetched,) = converse(raw, session, [PUT, define(), {"run": run}, FETCH])
    assert array(fetched.results[0]) == -6


@pytest.mark.parametrize(
    "change", [packed(bytes(7)), packed(bytes(16)), packed(bytes(8)) | {"scalars": RUN["scalars"]}]
)
def test_packed_scalars_must_be_just_those_of_the_graph(raw, session, change):
    (fetched,) = converse(raw, session, [PUT, define(), {"run": RUN | change}, FETCH])
    assert fetched.failure.reason == "BAD_ARGUMENT"


@pytest.mark.parametrize(
    ("definition", "change", "reason", "message"),
    [
        (define(), {"hash": "Ag=="}, "NO_SUCH_GRAPH", "define it"),
        (define(), {"input_ids": [9]}, "NO_SUCH_HANDLE", "no tensor 9"),
        (define(), {"input_ids": [2]}, "NO_SUCH_HANDLE", "no tensor 2"),
        (define(), {"scalars": []}, "BAD_ARGUMENT", "(1, 1, 1), not (1, 0, 1)"),
        (define(), {"scalars": [{"float_value": 1}]}, "BAD_ARGUMENT", "takes int64[], but was"),
        (define(), {"device": "cuda"}, "NO_SUCH_DEVICE", "only cpu"),
        (define("matmul"), {}, "BAD_ARGUMENT", "here: matmul: x is 0-d"),
        (define(inputs=["x", "y"]), {}, "BAD_GRAPH", "cycle"),
    ],
)
def test_a_bad_run_fails_its_outputs_and_not_the_stream(
    raw, session, definition, change, reason, message
):
    commands = [PUT, definition, {"run": RUN | change}, FETCH, {"fetch": {"ids": [1]}}]
    answers = {fetched.number: fetched for fetched in converse(raw, session, commands)}
    assert answers[4].failure.reason == reason
    assert message in answers[4].failure.message
    assert array(answers[5].results[0]) == 3


@pytest.mark.parametrize(
    ("commands", "first", "message"),
    [
        ([PUT], 2, "command 2 came after 0"),
        ([PUT], 0, "command 0 came after 0"),
        ([PUT, {"free": {"ids": [1]}}, PUT], 1, "a new id must be above 1"),
        ([{"put": {"id": 2**63}}], 1, "below 2^63"),
        ([{}], 1, "no known action"),
    ],
)
def test_a_breach_of_the_protocol_ends_the_stream(raw, session, commands, first, message):
    with fails("INVALID_ARGUMENT", "BAD_MESSAGE", message):
        converse(raw, session, commands, first)


def test_an_unknown_session(raw):
    with fails("NOT_FOUND", "SESSION_LOST"):
        converse(raw, "none", [PUT])
