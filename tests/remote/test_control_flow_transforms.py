"""Gradients and the other transforms, through loops and branches."""

import numpy as np
import pytest

import ndwire
import ndwire.numpy as rnp
from support.control_flow import DIFFERENTIABLE, X, assert_trees_close, newton, plain, triangular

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
