"""Each op's batching rule, against running its items one by one, and its forward derivative."""

from functools import partial
from itertools import combinations

import numpy as np
import pytest

import ndwire
import ndwire.array_api as xp
from ndwire.ops import CATALOGUE
from ndwire.ops.batching import ALONG_AXIS, ELEMENTWISE, MATRICES, REDUCTION, SAME_ORDER
from ndwire.ops.itemwise import BATCH_DIMS
from support.numerics import assert_same, sample
from support.op_table import TABLE

HERMITIAN = ("cholesky", "eigh", "eigvalsh")


def is_inexact(x):
    return x.dtype.kind in "fc"


def rows(keep):
    chosen = [(f"{r.op}-{i}", r) for i, r in enumerate(TABLE) if r.inputs and keep(r)]
    return pytest.mark.parametrize("row", [pytest.param(row, id=name) for name, row in chosen])


def has_own_rule(row):
    rule = getattr(CATALOGUE[row.op], "batching", None)
    return rule not in (None, ELEMENTWISE, REDUCTION, ALONG_AXIS, MATRICES, SAME_ORDER)


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple) else (result,)


def outputs(row, *inputs):
    return as_tuple(ndwire.op(row.op, *inputs, **row.attrs))


def items_like(x):
    """Three items that an op accepts if it accepts x, and that differ where they can."""
    x = np.asarray(x)
    if is_inexact(x):
        with np.errstate(invalid="ignore"):
            return np.stack([x, x * 0.5, x * 0.75]).astype(x.dtype)
    if x.ndim:
        return np.stack([x, np.flip(x), np.roll(x, 1)])
    return np.stack([x, x - 1 if x.dtype != bool and x > 0 else x, x])


def subsets(count):
    return [chosen for size in range(count) for chosen in combinations(range(count), size + 1)]


def fetched(arrays):
    """The elements, or the reason that there are none."""
    try:
        return [x.numpy() for x in arrays]
    except ndwire.InvalidArgument as refusal:
        return refusal.reason


def one_by_one(f, inputs, chosen):
    calls = [[x[i] if j in chosen else x for j, x in enumerate(inputs)] for i in range(3)]
    return [xp.stack(column) for column in zip(*[f(*call) for call in calls], strict=True)]


def assert_agree(row, got, want):
    got, want = fetched(got), fetched(want)
    if isinstance(want, str):
        assert got == want
        return
    for each, expected in zip(got, want, strict=True):
        assert_same(each, expected, ulps=64 * row.slack)


def cases(client, row):
    """Yields the inputs and the axes for each subset of batched inputs, with those positions."""
    dtype = np.dtype(float) if np.dtype(float) in row.dtypes else row.dtypes[-1]
    drawn = row.draw(dtype)
    shared, stacked = (
        [client.put(np.asarray(x)) for x in drawn],
        [client.put(items_like(x)) for x in drawn],
    )
    for chosen in subsets(len(drawn)):
        axes = tuple(0 if i in chosen else None for i in range(len(drawn)))
        yield [(stacked if i in chosen else shared)[i] for i in range(len(drawn))], axes, chosen


def has_fixed_shape(row):
    waits = row.op in ("repeat", "nonzero") or row.op.startswith("unique")
    return not (waits or (row.op == "reshape" and len(row.inputs) > 1))


@rows(has_fixed_shape)
def test_any_inputs_may_be_batched(client, row):
    f = partial(outputs, row)
    for inputs, axes, chosen in cases(client, row):
        got = ndwire.vmap(f, axes)(*inputs)
        nothing = [x[:0] if i in chosen else x for i, x in enumerate(inputs)]
        empty = ndwire.vmap(f, axes)(*nothing)
        assert_agree(row, got, one_by_one(f, inputs, chosen))
        for x, full in zip(empty, got, strict=True):
            assert_same(x.numpy(), np.empty((0, *full.shape[1:]), full.dtype))


@rows(lambda row: BATCH_DIMS in CATALOGUE[row.op].attributes)
def test_batch_dims_on_each_device(on, row):
    inputs = [items_like(x) for x in row.draw(row.dtypes[-1])]
    got = as_tuple(on.call(row.op, *inputs, batch_dims=1, **row.attrs))
    for i in range(3):
        wants = as_tuple(on.call(row.op, *[x[i] for x in inputs], **row.attrs))
        for each, want in zip(got, wants, strict=True):
            assert_same(each[i], want)


@rows(lambda row: has_fixed_shape(row) and has_own_rule(row))
def test_a_batched_op_has_a_gradient_and_a_batch_of_its_own(client, row):
    f = partial(outputs, row)
    for inputs, axes, chosen in cases(client, row):
        mapped = ndwire.vmap(f, axes)
        last = xp.stack([inputs[-1], inputs[-1], inputs[-1][::-1] if axes[-1] == 0 else inputs[-1]])
        outer = (*[None] * (len(inputs) - 1), 0)
        want = one_by_one(mapped, [*inputs[:-1], last], [len(inputs) - 1])
        assert_agree(row, ndwire.vmap(mapped, outer)(*inputs[:-1], last), want)
        varying = tuple(i for i in row.varying if is_inexact(inputs[i]))
        if varying and any(map(is_inexact, want)):
            ways = mapped, lambda *x, chosen=chosen: one_by_one(f, x, chosen)
            got, want = (ndwire.grad(partial(loss, way), varying)(*inputs) for way in ways)
            assert_agree(row, got, want)


def loss(f, *inputs):
    rng = np.random.default_rng(4)
    return sum(
        xp.sum(xp.real(y * sample(rng, y.shape, y.dtype))) for y in f(*inputs) if is_inexact(y)
    )


@rows(lambda row: row.varying)
def test_forward_derivatives_match_finite_differences(client, row):
    for dtype in {np.dtype(float), np.dtype(complex)} & set(row.dtypes):
        inputs, rng = row.draw(dtype), np.random.default_rng(3)
        wants = row.expected(inputs)
        if not is_inexact(wants[0]) or not all(is_inexact(inputs[i]) for i in row.varying):
            continue
        tangents = {i: sample(rng, inputs[i].shape, inputs[i].dtype) for i in row.varying}
        if row.op in HERMITIAN:
            tangents[0] += tangents[0].conj().mT

        def f(varying, inputs=inputs):
            return outputs(row, *[varying.get(i, x) for i, x in enumerate(inputs)])

        def at(step, inputs=inputs, tangents=tangents):
            return row.outputs(
                *[x + step * tangents[i] if i in tangents else x for i, x in enumerate(inputs)]
            )

        _, slopes = ndwire.jvp(f, [{i: client.put(inputs[i]) for i in tangents}], [tangents])
        for got, ahead, behind in zip(slopes, at(1e-6), at(-1e-6), strict=False):
            if is_inexact(ahead):
                assert_same(got.numpy(), (ahead - behind) / 2e-6, ulps=1e9 * row.slack)


X = np.arange(12.0).reshape(3, 4)
WINDOW = {"shape": [2], "strides": [-2]}
OUT_OF_RANGE = {
    "take": (lambda x, i: ndwire.op("take", x, i, axis=0), [3, -4], [4, -5]),
    "index_put": (lambda x, i: ndwire.op("index_put", x, i, 7), [3, -4], [4, -5]),
    "as_strided": (lambda x, i: ndwire.op("as_strided", x, i, **WINDOW), [2, 3], [1, 4, -1]),
    "strided_put": (lambda x, i: ndwire.op("strided_put", x, 7, i, **WINDOW), [2, 3], [1, 4, -1]),
    "partition": (lambda x, i: ndwire.op("partition", x, i), [3, -4], [4, -5]),
    "reduceat": (
        lambda x, i: ndwire.op("ufunc_reduceat", x, i[None], ufunc="add"),
        [0, 3],
        [4, -1],
    ),
}


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_an_index_never_reaches_another_item(client, name):
    f, good, bad = OUT_OF_RANGE[name]
    x = client.put(X)
    for index in (*good, *bad):
        middle = np.array([good[0], index, good[0]])
        for axes, args in [
            ((0, 0), (x, middle)),
            ((None, 0), (x[1], middle)),
            ((0, None), (x, np.array(index))),
        ]:
            got = ndwire.vmap(f, axes)(*args)
            if index in bad:
                with pytest.raises(ndwire.InvalidArgument, match="out of range"):
                    got.numpy()
            else:
                assert_same(got.numpy()[1], f(x[1], client.put(index)).numpy())


def test_python_numbers_stay_weak(client):
    small, single = client.put(X.astype("int8")), client.put(X.astype("float32"))
    assert_same(ndwire.vmap(lambda x: x[0] + 1)(small).numpy(), X[:, 0].astype("int8") + 1)
    assert ndwire.vmap(lambda x: xp.where(x > 1, x, 0.5))(single).dtype == "float32"
    # As a float32, 0.1 is found. As a float64, it would be less.
    tenths = client.put(np.full((2, 3), 0.1, "float32"))
    assert ndwire.vmap(lambda x: xp.searchsorted(x, 0.1, side="right"))(tenths).tolist() == [3, 3]
    assert ndwire.vmap(lambda x: ndwire.op("interp", 0.5, x, x))(single).dtype == "float32"
    for too_large in (lambda x: x + 300, lambda x: ndwire.op("index_put", x, 0, 300)):
        with pytest.raises(ndwire.InvalidArgument, match="300 does not fit in int8"):
            ndwire.vmap(too_large)(small).numpy()


def test_a_batch_of_weak_numbers_promotes_as_each_would(client):
    def total(start, first):
        return ndwire.fori_loop(first, first + 2, lambda i, total: total + i, start)

    for dtype in ("float32", "int8"):
        got = ndwire.vmap(total)(client.put(np.zeros(2, dtype)), np.array([1, 5]))
        assert_same(got.numpy(), np.array([3, 11], dtype))
    with pytest.raises(ndwire.InvalidArgument):
        ndwire.vmap(total)(client.put(np.zeros(2, "int8")), np.array([1, 300])).numpy()


def test_many_seeds_each_give_their_own_stream(on):
    seeds = np.array([5, -1, 2**62])
    got = on.call("random_normal", seeds, shape=[40000], batch_dims=1)
    assert_same(got, np.stack([on.call("random_normal", s, shape=[40000]) for s in seeds]))


@pytest.mark.parametrize("dims", [-1, 1, 3])
def test_batch_dims_must_fit_the_inputs(client, dims):
    with pytest.raises(ndwire.InvalidArgument, match=f"batch_dims is {dims}"):
        client.call("searchsorted", np.ones((2, 3)), np.ones((3, 3)), batch_dims=dims)
