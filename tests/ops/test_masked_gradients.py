"""A part that is masked by -inf, or whose result is not used, gets a gradient of zero."""

from functools import partial

import numpy as np
import pytest

import ndwire
import ndwire.array_api as xp
from support.numerics import REALS, assert_same

INF, NAN = np.inf, np.nan
ROW = [1.0, -2.0, 4.0]
NORMALISERS = ["logsumexp", "softmax", "log_softmax"]
REDUCTIONS = [
    *((op, {}) for op in ("sum", "mean", "prod", "max", "min", "var", "std", "sort")),
    *((op, {}) for op in ("cumulative_sum", "cumulative_prod")),
    *(("vector_norm", {"ord": order}) for order in (2, 1, 0, 3, 1.5, 0.5, -2, INF, -INF)),
]


def gradient(on, f, x, dtype="float64"):
    return ndwire.grad(f)(on.put(np.array(x, dtype))).numpy()


def last_row(op, attrs, x):
    y = ndwire.op(op, x, axis=1, **attrs)[-1]
    return xp.sum(y * y)


@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_a_row_that_is_all_masked_has_no_share_of_a_logsumexp(on, dtype):
    def nested(x):
        return xp.special.logsumexp(xp.special.logsumexp(x, axis=1))

    got = gradient(on, nested, [[-INF, -INF], [0, 0]], dtype)
    assert_same(got, np.array([[0, 0], [0.5, 0.5]], dtype), ulps=1)


@pytest.mark.parametrize("op", NORMALISERS)
def test_a_row_that_is_all_masked_keeps_its_value_and_spoils_no_gradient(on, op):
    x = np.array([[-INF] * 3, ROW])
    first = on.call(op, x, axis=1)[0]
    assert first == -INF if op == "logsumexp" else np.isnan(first).all()

    def f(x):
        return xp.sum(ndwire.op(op, x, axis=1)[-1] * 3)

    assert_same(gradient(on, f, x), np.vstack([np.zeros(3), gradient(on, f, [ROW])]))


@pytest.mark.parametrize(("op", "attrs"), REDUCTIONS, ids=str)
@pytest.mark.parametrize("count", [1, 1 << 13])
def test_unused_rows_get_zeros_whatever_they_hold(on, op, attrs, count):
    unused = [
        [NAN, 1, 2],
        [INF, 1, 0],
        [-INF] * 3,
        [0, 0, 0],
        [1e308, -1e308, 1e308],
        [0, 1, 1e-320],
    ]
    f = partial(last_row, op, attrs)
    got = gradient(on, f, [*unused * count, ROW])
    assert_same(got[:-1], np.zeros((len(unused) * count, 3)))
    assert_same(got[-1:], gradient(on, f, [ROW]), ulps=4)


@pytest.mark.parametrize("op", ["max", "prod", "std", "var", "vector_norm", *NORMALISERS])
def test_a_nan_that_is_used_still_shows_in_the_gradient(on, op):
    assert np.isnan(gradient(on, lambda x: xp.sum(ndwire.op(op, x)), [NAN, 1, 2])).any()


@pytest.mark.parametrize("tail", [[NAN, 5], [INF, 0], [1e308, 1e308]], ids=str)
def test_the_unused_tail_of_a_running_product_gets_zeros(on, tail):
    got = gradient(on, lambda x: xp.cumulative_prod(x)[1], [2, 3, *tail])
    assert got.tolist() == [3, 2, 0, 0]


def test_a_term_of_logaddexp_that_is_masked_has_no_share(on):
    least = np.finfo(float).min
    x1, x2 = np.array([[-INF, -INF, least, 0], [-INF, 0, -INF, 0]])
    first, second = on.vjp("logaddexp", x1, x2, cotangent=np.ones(4))
    assert (first.tolist(), second.tolist()) == ([0, 0, 1, 0.5], [0, 1, 0, 0.5])


@pytest.mark.parametrize(("f", "unused"), [(xp.square, 1e308), (xp.reciprocal, 1e-200)])
def test_an_unused_element_whose_slope_alone_overflows_gets_zero(on, f, unused):
    assert gradient(on, lambda x: f(x)[1], [unused, 1])[0] == 0


@pytest.mark.parametrize("f", [xp.linalg.vector_norm, xp.std, xp.prod, xp.max])
def test_a_cotangent_that_happens_to_be_zero_still_has_a_second_derivative(on, f):
    x = on.put(np.array([3.0, 4.0, 4.0]))
    slope, value = ndwire.grad(f)(x).numpy(), float(f(x))
    got = ndwire.grad(lambda x: ndwire.grad(lambda x: (f(x) - value) ** 2)(x)[1])(x)
    assert_same(got.numpy(), 2 * slope[1] * slope, ulps=8)


def test_masking_the_operand_too_cures_the_nan_of_where(on):
    x = [-1, 0, 4]
    assert np.isnan(gradient(on, lambda x: xp.where(x > 0, xp.sqrt(x), 0).sum(), x)[:2]).all()
    cured = gradient(on, lambda x: xp.where(x > 0, xp.sqrt(xp.where(x > 0, x, 1)), 0).sum(), x)
    assert cured.tolist() == [0, 0, 0.25]


def test_a_masked_row_spoils_no_second_derivative(on):
    def slope(x):
        return ndwire.grad(lambda x: xp.special.logsumexp(xp.special.logsumexp(x, axis=1)))(x)[1, 0]

    assert_same(gradient(on, slope, [[-INF, -INF], [0, 0]]), np.array([[0, 0], [0.25, -0.25]]), 4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_zero_row_adds_nothing_to_a_norms_second_derivative(on, dtype):
    def slope(x):
        return ndwire.grad(lambda x: xp.linalg.vector_norm(x, axis=1).sum())(x)[:, 0].sum() * 10

    # The first row of (I - u uT) / 5, for u = (0.6, 0.8).
    want = np.array([[0, 0], [1.28, -0.96]], dtype)
    assert_same(gradient(on, slope, [[0, 0], [3, 4]], dtype), want, ulps=16)


def test_softmax_gives_nothing_to_the_finite_elements_beside_an_infinite_one(on):
    assert_same(on.call("softmax", np.array([INF, 1, 2])), np.array([NAN, 0, 0]))
