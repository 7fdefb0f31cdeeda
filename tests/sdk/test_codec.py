"""The codec of `Call` and `Run`, beside protobuf itself."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ndwire.v1 import run_pb2, tensor_pb2
from ndwire.wire.codec import CALL_REQUEST
from support.numerics import BFLOAT16, assert_same
from support.servers import array, operand

ARRAYS = st.builds(
    lambda shape, dtype: np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype).T,
    st.lists(st.integers(0, 6), max_size=3),
    st.sampled_from(["bool", "int8", "uint64", "float32", "complex128", BFLOAT16]),
)
VALUES = st.one_of(
    ARRAYS,
    st.floats(),
    st.integers(-(2**63), 2**63 - 1),
    st.text(max_size=200).map(lambda name: tensor_pb2.Operand(stored=name)),
)
SLOTS = st.tuples(st.sampled_from(["input", "cotangent"]), st.text(max_size=140))


def as_operand(value):
    if isinstance(value, float | int):
        return tensor_pb2.Operand(scalar={f"{type(value).__name__}_value": value})
    return value if isinstance(value, tensor_pb2.Operand) else operand(value)


@given(st.dictionaries(SLOTS, VALUES, max_size=5), st.sampled_from(["", "cpu"]))
def test_what_is_written_is_protobuf_and_is_read_back_by_a_layout_too(values, device):
    want = run_pb2.CallRequest(op="any", gradient={"wrt": ["x"]}, options={"device": device})
    head = want.SerializeToString(deterministic=True)
    for (role, name), value in values.items():
        (want.inputs if role == "input" else want.gradient.cotangents)[name].CopyFrom(
            as_operand(value)
        )
    message = CALL_REQUEST.encode(head, list(values.items()))
    got = run_pb2.CallRequest.FromString(message)
    assert got.SerializeToString(deterministic=True) == want.SerializeToString(deterministic=True)
    for _ in range(3):
        outline, decoded = CALL_REQUEST.decode(message)
        assert (outline.head_bytes, set(outline.slots)) == (head, set(values))
        for slot, form, value in zip(outline.slots, outline.forms, decoded, strict=True):
            if form:
                assert form[2] == isinstance(values[slot], float | int)
                assert_same(value, np.asarray(values[slot]))
            else:
                assert value.SerializeToString() == as_operand(values[slot]).SerializeToString()
    inline = [not isinstance(values[slot], tensor_pb2.Operand) for slot in outline.slots]
    assert list(map(bool, outline.forms)) == inline


@pytest.mark.parametrize(
    "numbers", [[0.5, -0.0, 1e30, np.nan, 2], [1, 127, 128, -1, 2**40, 3.0, True, 2**63, 1j]]
)
def test_each_call_gets_its_own_number(client, numbers):
    x = np.arange(1, 4, dtype="float32")
    for number in numbers * 3:
        assert_same(client.call("multiply", x, number), x * number)
        assert_same(client.call("subtract", x2=x, x1=number), number - x)


def test_calls_that_look_alike_are_told_apart(client):
    """Their messages have one length, and the same first bytes."""
    x = np.arange(6.0).reshape(2, 3)
    for _ in range(3):
        for y in (x, x.reshape(3, 2), x.astype("int64"), x[::-1]):
            for axis in (0, 1):
                assert_same(client.call("sum", y, axis=axis), y.sum(axis))
            assert_same(
                client.vjp("square", x, cotangent=y.reshape(2, 3))[0], 2 * x * y.reshape(2, 3)
            )


def test_a_remote_operand_may_change_its_shape_under_one_layout(client):
    for size in (2, 2, 2, 3, 4):
        assert_same(client.call("add", client.put(np.ones(size)), 1.0), np.full(size, 2.0))


def test_fields_in_another_order_are_read_as_protobuf_reads_them(raw):
    first, second = (
        run_pb2.CallRequest(inputs={"x": operand(np.float64(n))}).SerializeToString()
        for n in (1, 2)
    )
    head = run_pb2.CallRequest(op="negative").SerializeToString()
    call = raw.channel.unary_unary("/ndwire.v1.TensorService/Call")
    for message, want in [(head + first + second, -2), (first + head, -1)] * 3:
        assert array(run_pb2.CallResponse.FromString(call(message)).outputs["out"]) == want
