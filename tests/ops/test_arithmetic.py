"""What the table does not show of the ops that gradients are written in."""

import itertools

import numpy as np
import pytest

import ndwire
from support.numerics import BFLOAT16, DTYPES, HALVES, assert_same, sample
from support.servers import array


def test_every_pair_of_dtypes_promotes_as_in_numpy(on):
    for first, second in itertools.product(DTYPES, repeat=2):
        x, y = np.array([1, 0, 3]).astype(first), np.array([2, 5, 1]).astype(second)
        assert_same(on.call("multiply", x, y), x * y)


@pytest.mark.parametrize("scalar", [True, 2, 2.5, 2j])
def test_a_python_scalar_is_weak_and_a_0d_tensor_is_not(on, scalar):
    for dtype in DTYPES:
        x = np.array([1, 0, 3]).astype(dtype)
        weak = BFLOAT16 if dtype == BFLOAT16 and scalar != 2j else (x * scalar).dtype
        assert_same(on.call("multiply", x, scalar), (x * scalar).astype(weak))
        for strong in (np.array(scalar), np.array(scalar)[()]):
            assert_same(on.call("multiply", strong, x), strong * x)


def test_scalars_at_the_ends_of_their_range(on):
    assert on.call("add", np.uint64(0), 2**64 - 1) == 2**64 - 1
    assert on.call("add", np.int64(0), -(2**63)) == -(2**63)
    with pytest.raises(ndwire.InvalidArgument, match="add: the scalar 300 does not fit in uint8"):
        on.call("add", np.uint8(1), 300)


def test_every_conversion_matches_numpy(on):
    for source, target in itertools.product(DTYPES, repeat=2):
        x = np.array([0, 1, 2.75, 100]).astype(source)
        if source.kind == "c" and target.kind not in "cb":
            with pytest.raises(ndwire.InvalidArgument, match="take its real part first"):
                on.call("astype", x, dtype=target)
        else:
            assert_same(on.call("astype", x, dtype=target), x.astype(target))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_precision_sums_do_not_stall(on, dtype):
    assert_same(on.call("sum", np.ones((4096, 2), dtype), axis=0), np.full(2, 4096, dtype))


def test_a_widening_sum_of_a_column_major_view(on):
    x = np.arange(768, dtype="int32").reshape(3, 2, 128)
    nodes = [
        ("permute_dims", ["x"], ["view"], {"axes": {"ints": {"values": [2, 1, 0]}}}),
        ("sum", ["view"], ["out"], {"axis": {"int_value": 0}}),
    ]
    reply = on.raw.run(nodes, {"x": x}, outputs=["out"], options={"device": on.device})
    assert_same(array(reply.outputs["out"]), x.T.sum(0))


def test_widening_keeps_subnormals(on):
    x = (np.arange(-2_500_000, 2_500_000) * 2.0**-146).astype("float32").reshape(5, -1)
    assert_same(on.call("astype", x, dtype="float64"), x.astype("float64"))


def test_work_large_enough_to_split(on):
    rng = np.random.default_rng(0)
    x, y = sample(rng, (3, 501, 700)), sample(rng, (501, 1), "float32")
    assert_same(on.call("subtract", x, y), x - y)
    for axis in (0, 1, 2, (0, 2), None):
        assert_same(on.call("sum", x, axis=axis), x.sum(axis), ulps=1000)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "message"),
    [
        ("add", [[1, 2], [1, 2, 3]], {}, r"x1 and x2 do not broadcast: \[2\] and \[3\]"),
        ("negative", [[True]], {}, "not bool"),
        ("astype", [[1]], {}, "dtype is required"),
        ("sum", [[1]], {"axis": [0, -1]}, "repeats an axis"),
        ("sum", [1], {"axis": 0}, "axis 0 is out of range"),
    ],
)
def test_errors(on, op, inputs, attrs, message):
    with pytest.raises(ndwire.InvalidArgument, match=f"^{op}: .*{message}"):
        on.call(op, *inputs, **attrs)
