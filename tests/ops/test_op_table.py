import numpy as np
import pytest

import ndwire
import ndwire.array_api as xp
from ndwire.ops import find_op
from ndwire.v1 import catalogue_pb2, run_pb2
from ndwire.wire.attributes import write_attribute
from support.numerics import (
    DTYPES,
    HALVES,
    INTEGERS,
    assert_same,
    double,
    finite_difference,
    noting,
    sample,
)
from support.op_table import TABLE
from support.servers import array

pytestmark = pytest.mark.also_on_cluster

REAL = np.dtype(float)
HERMITIAN = ("cholesky", "eigh", "eigvalsh")


def is_inexact(x):
    return x.dtype.kind in "fcV"


def rows(keep=lambda row: True):
    chosen = [pytest.param(r, id=f"{r.op}-{index}") for index, r in enumerate(TABLE) if keep(r)]
    return pytest.mark.parametrize("row", chosen)


def dtypes_of(row):
    """A row whose inputs are all fixed is the same in any dtype."""
    return row.dtypes if any(not isinstance(x, np.ndarray) for x in row.inputs) else DTYPES[:1]


def gradient_dtypes(row):
    if not row.varying:
        return []
    dtypes = [dtype for dtype in row.dtypes if dtype.kind in "fcV"]
    return [dtype for dtype in dtypes if is_inexact(row.expected(row.draw(dtype))[0])]


@pytest.fixture
def every_dtype(where, pytestconfig):
    """Whether to try a row in all its dtypes. On a cluster that is slow, as a task takes 25 ms."""
    return where != "cluster" or pytestconfig.getoption("--every-dtype")


@pytest.fixture
def dtypes_for_values(row, every_dtype):
    """All the row's dtypes, or two. The rows take turns, so each dtype is still tried in many."""
    dtypes = dtypes_of(row)
    if every_dtype:
        return dtypes
    turn = next(index for index, each in enumerate(TABLE) if each is row)
    return {dtypes[turn % len(dtypes)], dtypes[-1]}


@pytest.fixture
def dtypes_for_gradients(row, every_dtype):
    """All the dtypes in which the row has a gradient, or one, which is float64 if possible."""
    dtypes = gradient_dtypes(row)
    if every_dtype:
        return dtypes
    return [REAL] if REAL in dtypes else dtypes[-1:]


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def test_every_op_has_a_row(raw):
    ops = raw.stub.ListOps(catalogue_pb2.ListOpsRequest()).ops
    # Those that hold functions are tested in tests/remote/test_control_flow*.py.
    ops = [op for op in ops if not find_op(op.name).parameters]
    assert {op.name for op in ops} == {row.op for row in TABLE}
    differentiable = {op.name for op in ops if any(port.differentiable for port in op.inputs)}
    assert differentiable == {row.op for row in TABLE if gradient_dtypes(row)}
    names = {each.name for op in ops for each in (*op.inputs, *op.attributes)}
    assert not names & {"outputs", "device", "timeout", "wrt", "cotangent"}


@rows()
def test_values(on, row, dtypes_for_values):
    for dtype in dtypes_for_values:
        with noting(dtype):
            inputs = row.draw(dtype)
            results = as_tuple(on.call(row.op, *inputs, **row.attrs))
            for got, want in zip(results, row.expected(inputs), strict=False):
                assert_same(got, want, ulps=1 if want.dtype in HALVES else 16 * row.slack)


def must_take(row, dtype):
    """Whether float64 can stand for the dtype, or another row with these attributes lists it."""
    if dtype in INTEGERS and REAL in row.dtypes:
        return row.op not in ("spectral_norm", "index_add") and "alpha" not in row.attrs
    return any(
        dtype in each.dtypes for each in TABLE if (each.op, each.attrs) == (row.op, row.attrs)
    )


def outcome(on, row, inputs):
    try:
        return as_tuple(on.call(row.op, *inputs, **row.attrs))[0]
    except ndwire.InvalidArgument as refusal:
        return refusal


@pytest.mark.embedded_only(reason="dtypes are checked and promoted before any worker is chosen")
# What bitcast gives depends on the bits, and not on the values.
@rows(lambda row: DTYPES != row.dtypes == dtypes_of(row) and row.op != "bitcast")
def test_other_dtypes_give_the_same_values_or_are_refused_by_name(on, row):
    for dtype in [dtype for dtype in DTYPES if dtype not in row.dtypes]:
        inputs = row.draw(dtype)
        if row.op in HERMITIAN:
            inputs[0] = np.maximum(inputs[0], inputs[0].mT)
        got = outcome(on, row, inputs)
        wide = [double(x) if x.dtype == dtype else x for x in inputs]
        with noting(dtype):
            if not isinstance(got, Exception):
                want = row.expected(wide if is_inexact(got) else inputs)[0].astype(got.dtype)
                assert_same(got, want, ulps=1 if got.dtype in HALVES else 256 * row.slack)
            elif got.reason == "BAD_VALUE":
                # Such as a singular matrix, which the reference must refuse too.
                with pytest.raises((ValueError, np.linalg.LinAlgError)):
                    row.expected(inputs)
            else:
                assert not must_take(row, dtype), got
                assert dtype.name in str(got)


@rows(lambda row: row.inputs)
def test_inputs_that_are_views_on_the_server(on, row):
    inputs = row.draw(row.dtypes[-1])
    names = [f"x{index}" for index in range(len(inputs))]
    nodes = [
        {
            "op": "permute_dims",
            "inputs": [f"{name}.T"],
            "outputs": [name],
            "attributes": {"axes": {"ints": {"values": [*range(x.ndim)][::-1]}}},
        }
        for name, x in zip(names, inputs, strict=True)
    ]
    nodes.append({"op": row.op, "inputs": names, "outputs": ["out"]})
    fields = {"graph": {"nodes": nodes}, "outputs": ["out"], "options": {"device": on.device}}
    values = {f"{name}.T": x.T for name, x in zip(names, inputs, strict=True)}
    request = on.raw.request(run_pb2.RunRequest, fields, values, None)
    for name, value in find_op(row.op).coerce(row.attrs).items():
        write_attribute(request.graph.nodes[-1].attributes[name], value)
    reply = on.raw.stub.Run(request)
    assert reply.device == ("cpu" if find_op(row.op).cpu_only else on.device)
    assert_same(array(reply.outputs["out"]), row.expected(inputs)[0], ulps=16 * row.slack)


@rows(gradient_dtypes)
def test_gradients_match_finite_differences(on, row, dtypes_for_gradients):
    for dtype in dtypes_for_gradients:
        inputs, rng = row.draw(dtype), np.random.default_rng(3)
        wants = dict(zip(find_op(row.op).output_names, row.expected(inputs), strict=False))
        g = {n: sample(rng, x.shape, x.dtype) for n, x in wants.items() if is_inexact(x)}
        flat = np.concat([double(each).ravel() for each in g.values()])
        with noting(dtype):
            gradients = on.vjp(row.op, *inputs, cotangent=g, **row.attrs)
        wide = [double(x) if is_inexact(x) else x for x in inputs]
        for index in row.varying:

            def f(x, wide=wide, index=index):
                outputs = row.outputs(*wide[:index], x, *wide[index + 1 :])
                return np.concat([each.ravel() for each in outputs if is_inexact(each)])

            want = finite_difference(f, wide[index], flat).astype(dtype)
            ulps = 2 if dtype in HALVES else 32 if dtype.char in "fF" else 1e8
            with noting(f"{dtype}, for input {index}"):
                assert_same(gradients[index], want, ulps * row.slack)


@pytest.mark.embedded_only(reason="gradients are derived before any worker is chosen")
@rows(lambda row: REAL in gradient_dtypes(row))
def test_second_derivatives_match_finite_differences(client, row, dtypes_for_gradients):
    """Of the first derivative, which the test above has checked."""
    for dtype in {REAL, dtypes_for_gradients[-1]}:
        inputs, rng = row.draw(dtype), np.random.default_rng(3)
        weights = [sample(rng, x.shape, x.dtype) for x in row.expected(inputs)]
        start = {index: inputs[index] for index in row.varying}
        direction = {index: sample(rng, x.shape, dtype) for index, x in start.items()}
        if row.op in HERMITIAN:
            direction[0] += direction[0].conj().mT

        def loss(varying, inputs=inputs, weights=weights):
            operands = [varying.get(index, x) for index, x in enumerate(inputs)]
            outputs = zip(
                as_tuple(ndwire.op(row.op, *operands, **row.attrs)), weights, strict=False
            )
            return sum(xp.sum(xp.real(y * y * w)) for y, w in outputs if is_inexact(y))

        def slope(varying, loss=loss, direction=direction):
            gradients = ndwire.grad(loss)(varying)
            return sum(xp.sum(xp.real(gradients[i] * v.conj())) for i, v in direction.items())

        def at(step, start=start, direction=direction):
            return {i: client.put(x + step * direction[i]) for i, x in start.items()}

        ahead, behind = (ndwire.grad(loss)(at(step)) for step in (1e-6, -1e-6))
        for index, got in ndwire.grad(slope)(at(0)).items():
            with noting(f"{dtype}, for input {index}"):
                want = ((ahead[index] - behind[index]) / 2e-6).numpy()
                assert_same(got.numpy(), want, ulps=1e9 * row.slack)


@rows(lambda row: np.dtype("int32") in row.dtypes and row.inputs)
def test_integers_have_no_gradient(on, row):
    inputs = [x.astype("int32") if is_inexact(x) else x for x in row.draw("int32")]
    g = np.ones(row.expected(row.draw("int32"))[0].shape)
    assert on.vjp(row.op, *inputs, cotangent=g, **row.attrs) == (None,) * len(inputs)


@rows(
    lambda row: row.inputs and not gradient_dtypes(row) and REAL in row.dtypes and not row.constant
)
def test_results_that_are_not_floats_have_no_gradient(on, row):
    inputs = row.draw(REAL)
    g = np.ones(row.expected(inputs)[0].shape)
    assert on.vjp(row.op, *inputs, cotangent=g, **row.attrs) == (None,) * len(inputs)
