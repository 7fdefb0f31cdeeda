import numpy as np
import pytest

from ndwire.v1 import catalogue_pb2
from numerics import COMPLEXES, HALVES, REALS, assert_same, double, finite_difference, sample
from op_table import TABLE
from servers import array


def cases(keep):
    return pytest.mark.parametrize(
        ("row", "dtype"),
        [
            pytest.param(row, dtype, id=f"{row.op}-{index}-{dtype}")
            for index, row in enumerate(TABLE)
            for dtype in row.dtypes
            if keep(row, dtype)
        ],
    )


def differentiable(row):
    return len(row.constant) < len(row.shapes)


def draw(row, dtype):
    rng = np.random.default_rng(2)
    return rng, [sample(rng, shape, dtype) for shape in row.shapes]


def first(result):
    return result[0] if isinstance(result, tuple) else result


def expected(row, inputs):
    """Half precision is worked in float32, and rounded once."""
    dtype = inputs[0].dtype
    with np.errstate(all="ignore"):
        want = np.asarray(
            row.reference(*(x.astype("f4") if dtype in HALVES else x for x in inputs))
        )
    return want.astype(dtype) if dtype in HALVES and want.dtype == "f4" else want


def test_every_op_has_a_row(raw):
    ops = raw.stub.ListOps(catalogue_pb2.ListOpsRequest()).ops
    assert {op.name for op in ops} == {row.op for row in TABLE}


@cases(lambda row, dtype: True)
def test_values(on, row, dtype):
    _, inputs = draw(row, dtype)
    got = first(on.call(row.op, *inputs, **row.attrs))
    assert_same(got, expected(row, inputs), ulps=1 if dtype in HALVES else 16)


@cases(lambda row, dtype: dtype == "float64")
def test_inputs_that_are_views_on_the_server(on, raw, row, dtype):
    _, inputs = draw(row, dtype)
    names = [f"x{index}" for index in range(len(inputs))]
    nodes = [
        (
            "permute_dims",
            [f"{name}.T"],
            [name],
            {"axes": {"ints": {"values": [*range(x.ndim)][::-1]}}},
        )
        for name, x in zip(names, inputs, strict=True)
    ]
    kinds = {bool: "bool_value", int: "int_value", float: "float_value"}
    attributes = {
        name: {"ints": {"values": value}}
        if isinstance(value, list)
        else {"dtype": f"DTYPE_{value.upper()}"}
        if isinstance(value, str)
        else {kinds[type(value)]: value}
        for name, value in row.attrs.items()
    }
    reply = on.raw.run(
        [*nodes, (row.op, names, ["out"], attributes)],
        {f"{name}.T": x.T for name, x in zip(names, inputs, strict=True)},
        outputs=["out"],
        options={"device": on.device},
    )
    assert reply.device == on.device
    assert_same(array(reply.outputs["out"]), expected(row, inputs), ulps=16)


@cases(lambda row, dtype: dtype in [*REALS, *COMPLEXES] and differentiable(row))
def test_gradients_match_finite_differences(on, row, dtype):
    rng, inputs = draw(row, dtype)
    out = expected(row, inputs)
    g = sample(rng, out.shape, out.dtype)
    gradients = on.vjp(row.op, *inputs, cotangent=g, **row.attrs)
    wide = [double(x) for x in inputs]
    for index, gradient in enumerate(gradients):
        if index in row.constant:
            assert gradient is None
            continue

        def f(x, index=index):
            return row.reference(*wide[:index], x, *wide[index + 1 :])

        want = finite_difference(f, wide[index], double(g)).astype(dtype)
        ulps = 2 if dtype in HALVES else 32 if dtype.char in "fF" else 1e8
        assert_same(gradient, want, ulps)


@cases(lambda row, dtype: dtype == "int32" or (dtype == "float32" and not differentiable(row)))
def test_no_gradient(on, row, dtype):
    _, inputs = draw(row, dtype)
    g = np.ones(expected(row, inputs).shape)
    assert on.vjp(row.op, *inputs, cotangent=g, **row.attrs) == (None,) * len(inputs)
