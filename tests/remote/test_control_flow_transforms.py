"""Gradients and the other transforms, through loops and branches."""

import numpy as np
import pytest

import ndwire
import ndwire.numpy as rnp
from ndwire.graph.subgraphs import define
from ndwire.ops.families.control_flow import COUNTER
from ndwire.ops.spec import Spec
from support.control_flow import (
    DIFFERENTIABLE,
    PROGRAMS,
    X,
    assert_trees_close,
    newton,
    plain,
    triangular,
)

pytestmark = pytest.mark.usefixtures("remote")

DIRECTION = np.array([1.0, -0.5, 0.25, 2.0, -1.0, 0.75])


def total(tree):
    return sum(map(total, tree)) if isinstance(tree, tuple) else (tree * tree * np.ones(1)).sum()


def slope(f, x, direction, h=1e-5):
    return (f(x + h * direction) - f(x - h * direction)) / (2 * h)


def gradient(f, x):
    return np.array([slope(f, x, unit) for unit in np.eye(len(x))])


@pytest.mark.parametrize("f", DIFFERENTIABLE)
@pytest.mark.parametrize("kind", ["numpy", "remote"])
def test_first_and_second_derivatives_match_finite_differences(f, kind, remote):
    def loss(x, flow=ndwire):
        return total(f(flow, x))

    def expected(x):
        return gradient(lambda x: loss(x, plain), x)

    put = rnp.array if kind == "numpy" else remote.put
    for x in (X, X + 0.125):
        assert_trees_close(ndwire.grad(loss)(put(x)), expected(x), 1e-6)
    assert_trees_close(ndwire.grad(ndwire.program(loss))(put(X)), expected(X), 1e-6)
    second = ndwire.grad(lambda x: (ndwire.grad(loss)(x) * DIRECTION).sum())
    assert_trees_close(second(put(X)), slope(expected, X, DIRECTION, 1e-3), 2e-3)


def test_a_gradient_may_be_taken_inside_a_body(remote):
    def loss(w):
        return ndwire.fori_loop(0, 2, lambda i, s: s + ((w - x) ** 2).sum(), 0.0)

    def descend(rate):
        return ndwire.fori_loop(0, 3, lambda i, w: w - rate * ndwire.grad(loss)(w), x * 0).sum()

    x = remote.put(X)
    value, by_rate = ndwire.value_and_grad(descend)(remote.put(0.1))
    assert_trees_close((value, by_rate), (X.sum() * (1 - 0.6**3), X.sum() * 12 * 0.6**2))


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64"])
def test_a_gradient_keeps_its_dtype_beside_numbers_in_the_carry(dtype, remote):
    def body(i, carry):
        x, rate = carry
        return ndwire.cond(i > 0, lambda: x * rate * i, lambda: x * rate), rate / 2

    def loss(x):
        return ndwire.fori_loop(0, 3, body, (x, 4.0))[0].sum().real

    assert_trees_close(ndwire.grad(loss)(remote.put(np.ones(2, dtype))), np.full(2, 16, dtype))


def test_a_loop_of_no_turns_passes_the_gradient_on(remote):
    found = ndwire.grad(lambda x: ndwire.fori_loop(3, 3, lambda i, y: y * y * x, x).sum())
    assert_trees_close(found(remote.put(X)), np.ones(6))


@pytest.mark.parametrize(
    ("f", "why"), [(newton, "a while_loop has no gradient"), (triangular, "known only as it runs")]
)
def test_a_loop_of_unknown_length_says_what_to_use(f, why, remote):
    with pytest.raises(ndwire.InvalidArgument, match=f"{why}.*use scan") as caught:
        ndwire.grad(lambda x: total(f(ndwire, x)) * 1.0)(remote.put(X))
    assert caught.value.reason == "NO_GRADIENT"


def test_a_while_loop_that_no_gradient_needs_is_no_obstacle(remote):
    def loss(x):
        _, scale = ndwire.while_loop(
            lambda c: c[0].sum() < 20, lambda c: (c[0] * 2, c[1] + 1.0), (x, 0.0)
        )
        return (scale * x + newton(ndwire, ndwire.stop_gradient(x))[1]).sum()

    assert_trees_close(ndwire.grad(loss)(remote.put(X)), np.full(6, 2.0))


def test_an_unused_argument_gets_zeros_and_a_blocked_one_an_error(remote):
    def loss(x, other, use):
        def body(i, carry):
            a, b, c = carry
            return ndwire.cond(i > 0, lambda: a * x + use(b), lambda: a), c, c + other

        return ndwire.fori_loop(0, 3, body, (x, x * 0, x * 0))[0].sum()

    x, slopes = remote.put(X), ndwire.grad(loss, (0, 1))
    for use in (lambda b: 0.0, lambda b: ndwire.stop_gradient(b) * 0):
        assert_trees_close(slopes(x, x, use), (3 * X**2, np.zeros(6)))
    with pytest.raises(ndwire.InvalidArgument, match="only through argmax at"):
        slopes(x, x, lambda b: b.argmax())
    with pytest.raises(ndwire.InvalidArgument, match="only through greater at"):
        slopes(x, x, lambda b: ndwire.cond(b[0] > 0, lambda: 1.0, lambda: 2.0))


BATCH = np.stack([X, X[::-1] * 0.9, X + 0.3, np.roll(X, 2) * 3])


def mapped(function, *trees):
    if isinstance(trees[0], tuple):
        return tuple(mapped(function, *parts) for parts in zip(*trees, strict=True))
    return function(*trees)


def stacked(results):
    return mapped(lambda *parts: np.stack(parts), *results)


@pytest.mark.parametrize("f", PROGRAMS)
@pytest.mark.parametrize("kind", ["numpy", "remote"])
def test_vmap_gives_each_item_its_own_turns_and_branches(f, kind, remote):
    put = rnp.array if kind == "numpy" else remote.put
    want, batched = (
        stacked([f(plain, x.copy()) for x in BATCH]),
        ndwire.vmap(lambda x: f(ndwire, x)),
    )
    assert_trees_close(batched(put(BATCH)), want)
    twice = ndwire.vmap(batched)(put(BATCH.reshape(2, 2, 6)))
    assert_trees_close(twice, mapped(lambda y: y.reshape(2, 2, *y.shape[1:]), want))
    assert_trees_close(batched(put(BATCH[:0])), mapped(lambda y: y[:0], want))


@pytest.mark.parametrize("f", DIFFERENTIABLE)
def test_vmap_and_grad_compose_in_either_order(f, remote):
    def loss(x, flow=ndwire):
        return total(f(flow, x))

    batch = BATCH[:3]
    want = np.stack([gradient(lambda x: loss(x, plain), x) for x in batch])
    assert_trees_close(ndwire.vmap(ndwire.grad(loss))(remote.put(batch)), want, 1e-5)
    summed = ndwire.grad(lambda xs: ndwire.vmap(loss)(xs).sum())
    assert_trees_close(summed(remote.put(batch)), want, 1e-5)


def test_an_item_that_sits_out_neither_fails_nor_spoils_a_gradient(remote):
    def halvings(n):
        # It would never end for 0.
        return ndwire.while_loop(lambda n: n != 1, lambda n: n // 2, n)

    def guarded(n):
        return ndwire.cond(n > 0, halvings, lambda n: n, n)

    assert ndwire.vmap(guarded)(remote.put([0, 8, -1])).numpy(timeout=30).tolist() == [0, 1, -1]
    root = ndwire.vmap(lambda x: ndwire.cond(x > 0, lambda: x**0.5, lambda: x))
    assert ndwire.grad(lambda x: root(x).sum())(remote.put([4.0, -1.0, 0.0])).tolist() == [
        0.25,
        1,
        1,
    ]


def test_a_batched_number_in_the_carry_keeps_the_dtypes(remote):
    def decay(limit):
        def body(carry):
            y, rate, n = carry
            return ndwire.fori_loop(0, 2, lambda i, y: y * rate, y) + n, rate / 2, n + 1

        return ndwire.while_loop(lambda c: c[2] < limit, body, (np.ones(1, "f4"), 2.0, 0))[0]

    assert_trees_close(ndwire.vmap(decay)(remote.put([0, 1, 2])), np.array([[1], [4], [5]], "f4"))


def test_items_may_start_a_fixed_number_of_turns_at_different_counters(remote):
    forms = [COUNTER, Spec(np.dtype(float), ())]
    body = define(lambda i, total: [total * 10 + i], forms)
    digits = ndwire.vmap(lambda i: ndwire.op("loop", i, None, np.zeros(()), body=body, length=3))
    assert digits(remote.put([1, 5])).tolist() == [123, 567]


@pytest.mark.parametrize("f", PROGRAMS)
def test_jvp_goes_through_every_loop(f, remote):
    def slopes(x):
        ends = (f(plain, x + h * DIRECTION) for h in (1e-6, -1e-6))
        return mapped(lambda a, b: np.asarray((a - b) / 2e-6, np.asarray(a).dtype), *ends)

    def forward(x):
        return ndwire.jvp(lambda x: f(ndwire, x), (x,), (DIRECTION,))

    batch = BATCH[:3] + 0.01
    assert_trees_close(forward(rnp.array(X + 0.01)), (f(plain, X + 0.01), slopes(X + 0.01)), 1e-6)
    found = ndwire.vmap(lambda x: forward(x)[1])(remote.put(batch))
    assert_trees_close(found, stacked(list(map(slopes, batch))), 1e-6)


def test_forward_derivatives_of_while_loops_chain_and_nest(remote):
    def root(x):
        return newton(ndwire, x)[1]

    def f(x):
        inner = ndwire.cond(x[0] > 0, lambda: root(x * x * x), lambda: x)
        return root(ndwire.fori_loop(0, 1, lambda i, y: root(y) * x, inner)) + x

    x = remote.put(X)
    assert_trees_close(ndwire.jacobian(f)(x), np.diag(7 / 8 * X ** (-1 / 8) + 1), 1e-6)
    second = ndwire.jvp(lambda x: ndwire.jvp(root, (x,), (X,))[1], (x,), (X,))[1]
    assert_trees_close(second, -(X**0.5) / 4, 1e-6)
    with pytest.raises(ndwire.InvalidArgument, match="only through argmax"):
        ndwire.jvp(lambda x, y: root(x) * y.argmax(), (x, x), (X, X))
