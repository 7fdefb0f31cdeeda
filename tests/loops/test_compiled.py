"""What compiled loops do besides arithmetic: products, sums, checks and control flow."""

import random

import numpy
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal, assert_array_max_ulp

import ndwire
import ndwire.numpy as np
from support.servers import eventually

RANDOM = numpy.random.default_rng(0)


@pytest.fixture
def client(compiling):
    """The ambient client. The test must make its server run compiled code."""
    before = compiling.metrics()["jit_runs_total",]
    with ndwire.connect(compiling.address) as ambient:
        yield ambient
    assert compiling.metrics()["jit_runs_total",] > before


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((40_001,), (40_001,)),
        ((603, 701), (701,)),
        ((603,), (603, 701)),
        ((3, 403), (403, 301)),
        ((8, 67), (67, 5001)),
        ((1203, 35), (35, 2)),
        ((5, 1, 70), (5, 70, 90)),
    ],
)
def test_thin_products(client, left, right, dtype):
    check_products(left, right, dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((17, 130), (130, 601)),
        ((1031, 70), (70, 45)),
        ((3, 33, 65), (65, 129)),
        ((40, 1, 265), (265, 129)),
        ((33, 65), (7, 65, 129)),
        ((3, 1, 30, 40), (9, 40, 50)),
        ((2, 1, 3, 1, 20, 30), (2, 1, 3, 30, 40)),
        ((20, 1, 3, 16, 20), (20, 1, 3, 20, 24)),
        ((300, 1), (1, 200)),
    ],
)
def test_products_by_blas(client, left, right, dtype):
    check_products(left, right, dtype)


@pytest.mark.parametrize("rows", [2, 8])
def test_a_lone_product_of_a_large_matrix_and_a_few_vectors(client, rows):
    a, b = (RANDOM.integers(-9, 9, (n, 257)).astype("float32") for n in (rows, 4099))
    assert_array_equal(client.call("matmul", a, b, transpose_y=True), a @ b.T, strict=True)


def check_products(left, right, dtype):
    a, b = (RANDOM.integers(-9, 9, shape).astype(dtype) for shape in (left, right))
    x, y = np.array(a), np.array(b)
    swapped = np.array(b.mT.copy()).mT if b.ndim > 1 else y
    # These sums are exact in any order.
    assert_array_equal(((2 * x) @ y + x @ swapped).numpy(), 3 * a @ b, strict=True)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(0, 2, 1, 3),
        lambda x: x.transpose(0, 3, 2, 1),
        lambda x: x.transpose(2, 0, 3, 1),
        lambda x: x[::-1, :, ::-1],
        lambda x: x[:, :1, :, ::-1],
        lambda x: numpy.broadcast_to(x[..., :1, :], x.shape),
    ],
)
def test_products_of_views(client, view):
    def products(x, w):
        x = view(x + 1)
        return (x @ x.mT) * 2 + (x @ w[: x.shape[-1], : x.shape[-2]]) @ x.mT.mT @ x.mT

    arrays = [RANDOM.integers(-2, 2, s).astype("f4") for s in ((3, 24, 20, 32), (40, 40))]
    assert_array_equal(products(*map(np.array, arrays)).numpy(), products(*arrays), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(1501, 1403), (60, 40_001), (300_001, 7)])
def test_products_on_both_sides_of_one_matrix(client, shape, dtype):
    def products(a, x, y):
        image = a @ x
        return image, a.T @ y, y @ a, x @ a.T, (a @ x[::-1] % 2) @ a

    arrays = [RANDOM.integers(-3, 4, size).astype(dtype) for size in (shape, *shape[::-1])]
    got = client.get(*ndwire.program(products)(*map(np.array, arrays)))
    for pair in zip(got, products(*arrays), strict=True):
        assert_array_equal(*pair, strict=True)


@pytest.mark.parametrize("right", [(400,), (400, 70)])
def test_a_float32_product_survives_terms_that_overflow(client, right):
    a = numpy.ones((300, 400), "f4")
    a[7], a[7, :2], a[290] = 0, (3e38, -3e38), numpy.nan
    want = a.astype("f8") @ numpy.full(right, 4.0)
    assert_array_equal((np.array(a) @ np.full(right, 4, "f4") + 0).numpy(), want)


def test_erf_has_the_same_bits_compiled_and_is_within_three_ulps(client, plain):
    x = numpy.concatenate([numpy.linspace(-4.5, 4.5, 400_001), numpy.geomspace(1e-45, 3e38, 999)])
    x = numpy.append(x, [0.0, -0.0, numpy.inf, -numpy.inf, numpy.nan]).astype("f4")
    got = (ndwire.op("erf", client.put(x)) * 1).numpy()
    assert_array_max_ulp(got, scipy.special.erf(x.astype("f8")).astype("f4"), 3)
    assert_array_equal(numpy.signbit(got[:-1]), numpy.signbit(x[:-1]))
    with ndwire.connect(plain.address) as other:
        assert_array_equal(other.call("erf", x), got, strict=True)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_a_lone_float32_sum_is_rounded_once(client, axis):
    x = RANDOM.random((1500, 1501), "f4")
    want = numpy.asarray(x.astype("f8").sum(axis), "f4")
    assert_array_max_ulp(client.call("sum", x, axis=axis), want, 1)


def test_long_sums_do_not_drift_or_overflow(client):
    for dtype in ("f4", "f8"):
        x = np.array(numpy.full(3_000_001, 0.1, dtype))
        want = float(x[0]) * len(x)
        assert_allclose(float((x + 0).sum()), want, 8 * numpy.finfo(dtype).eps)
    huge = np.array(numpy.repeat([1e308, -1e308, 1e300], [20_000, 20_000, 1]))
    assert_allclose(float((huge * 1).sum()), 1e300, 1e-2)


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax(client, plain, axis):
    x = RANDOM.normal(size=(300, 500)).astype("f4")
    x[0], x[1, 1], x[2, 2] = -numpy.inf, numpy.inf, numpy.nan
    got = ndwire.op("softmax", client.put(x), axis=[axis]).numpy()
    assert_allclose(got, plain.client.call("softmax", x, axis=[axis]), 3e-7)


@pytest.mark.parametrize("offset", [-1, 99_001, 2**62, -(2**63) + 1])
def test_a_bad_offset_fails_alone_and_changes_nothing(client, offset):
    x, window = client.put(numpy.arange(100_000.0)), {"shape": [1000], "strides": [1]}
    y = x * 2 + 1
    read = ndwire.op("as_strided", y, offset, **window) + 1
    written = ndwire.op("strided_put", y * 1, 5.0, offset, **window) + 1
    for each in (read, written):
        with pytest.raises(ndwire.InvalidArgument, match=f"at the offset {offset}"):
            each.wait()
    assert_array_equal(y.numpy(), numpy.arange(100_000.0) * 2 + 1)


def test_an_integer_that_does_not_fit_is_refused(client):
    x = client.put(numpy.ones(200_000, "i1"))
    assert int(((x + 100) * x).max()) == 101
    with pytest.raises(ndwire.InvalidArgument, match="300 does not fit in int8"):
        ((x + 300) * x).wait()


def test_a_counter_that_leaves_the_array_is_an_error(client):
    def body(i, x):
        x[i + 1] = x[i] * 2
        return x

    assert ndwire.fori_loop(-3, 2, body, np.ones(4)).tolist() == [8, 16, 32, 4]
    with pytest.raises(ndwire.InvalidArgument, match=r"test_compiled.py:\d+.*index 4 is out"):
        ndwire.fori_loop(0, 9, body, np.ones(4)).wait()


@pytest.mark.parametrize("name", ["sum", "mean", "max"])
def test_a_reduction_of_one_negative_zero(client, plain, name):
    zeros = numpy.zeros((40_000, 1))
    got, want = (ndwire.op(name, -c.put(zeros), axis=1).numpy() for c in (client, plain.client))
    assert_array_equal(numpy.signbit(got), numpy.signbit(want))


def test_a_loop_may_swap_empty_arrays(compiling):
    a, b, x = map(compiling.client.put, (*numpy.ones((2, 0, 10**7)), numpy.ones(2)))
    got = ndwire.fori_loop(0, 5, lambda i, s: (s[1], s[0], s[2] + 1), (a, b, x))
    assert [each.tolist() for each in compiling.client.get(*got)] == [[], [], [6, 6]]


def test_a_long_chain_of_views(client):
    want = RANDOM.normal(size=(800, 800))
    x = client.put(want) * 2
    for _ in range(600):
        x = x.T[1:]
    assert_array_equal((x * x + x).numpy(), (y := want[300:, 300:] * 2) * y + y)


def random_body(seed, depth=0):
    """Makes `body(library, i, carry)`, which swaps, shares and writes to parts of its carry."""
    rng = random.Random(seed)
    moves = [
        (rng.randrange(8 - 2 * depth), *rng.choices(range(3), k=3), rng.random()) for _ in range(4)
    ]

    def body(library, i, carry):
        carry = list(carry)
        for move, a, b, c, inner in moves:
            x, y = carry[b], carry[c]
            if move == 0:
                carry[a], carry[b] = x, carry[a]
            elif move == 1:
                carry[a] = x * 0.5 - y[::-1]
            elif move == 2:
                carry[a] = z = x.copy()
                z[i % 6] = y[-i % 6] + 1
            elif move == 3:
                carry[a] = z = x.copy()
                z[1:] += z[:-1] * 0.25
            elif move in (4, 5):
                carry[a] = y.copy() if move == 4 else x / (1 + abs(y).max())
            elif move == 6:
                carry = library.fori_loop(
                    0, i, lambda j, s, k=inner: random_body(k, 1)(library, j, s), tuple(carry)
                )
            else:
                branches = (
                    lambda j, s, k=k: random_body(k, 1)(library, j, s) for k in (inner, -inner + 2)
                )
                carry = library.cond(x[0] > y[1], *branches, i, tuple(carry))
            carry = list(carry)
        return tuple(carry)

    return body


class Python:
    @staticmethod
    def fori_loop(lower, upper, body, carry):
        for i in range(lower, upper):
            carry = body(i, carry)
        return carry

    @staticmethod
    def cond(pred, if_true, if_false, *operands):
        return (if_true if pred else if_false)(*operands)


@pytest.mark.parametrize("seed", range(24))
def test_random_loops_and_branches(client, seed):
    body, start = random_body(seed), RANDOM.normal(size=(3, 6))
    want = Python.fori_loop(0, 5, lambda i, s: body(Python, i, s), tuple(start))
    got = ndwire.fori_loop(0, 5, lambda i, s: body(ndwire, i, s), tuple(map(np.array, start)))
    assert_array_equal(client.get(*got), want)


def test_an_endless_loop_is_cancelled(client, compiling):
    endless = ndwire.while_loop(lambda x: x[0] < 1, lambda x: x * 0.5, np.zeros(4))
    with pytest.raises(ndwire.DeadlineExceeded):
        endless.wait(timeout=0.5)
    eventually(lambda: not compiling.worker().active)
