"""Loops and branches in plain Python, and programs that take either those or ndwire's."""

from types import SimpleNamespace

import numpy as np

X = np.array([0.5, 1.25, 0.75, 2.0, 0.25, 1.5])


def _fori_loop(lower, upper, body, carry):
    for i in range(lower, upper):
        carry = body(i, carry)
    return carry


def _while_loop(cond, body, carry):
    while cond(carry):
        carry = body(carry)
    return carry


def _scan(f, carry, xs, reverse=False):
    """Takes an array or a tuple of them, and stacks a y that is an array or a tuple of them."""
    rows, ys = list(zip(*xs, strict=True) if isinstance(xs, tuple) else xs), []
    for x in rows[:: -1 if reverse else 1]:
        carry, y = f(carry, x)
        ys.insert(0 if reverse else len(ys), y)
    return carry, tuple(map(np.stack, zip(*ys, strict=True))) if type(y) is tuple else np.stack(ys)


plain = SimpleNamespace(
    fori_loop=_fori_loop,
    while_loop=_while_loop,
    scan=_scan,
    cond=lambda pred, if_true, if_false, *operands: (if_true if pred else if_false)(*operands),
)


def assert_trees_close(got, want, rtol=1e-11):
    if isinstance(want, dict):
        assert list(got) == list(want)
        assert_trees_close(list(got.values()), list(want.values()), rtol)
    elif isinstance(want, tuple | list):
        assert type(got) is type(want)
        for each, expected in zip(got, want, strict=True):
            assert_trees_close(each, expected, rtol)
    elif want is None:
        assert got is None
    else:
        np.testing.assert_allclose(np.asarray(got), np.asarray(want), rtol, rtol, strict=True)


def horner(flow, x):
    return flow.fori_loop(0, 6, lambda i, total: total * x[0] + x[-1 - i] * i, 0.0)


def recurrence(flow, x):
    def body(i, a):
        a[i + 1] = a[i] * a[i + 1] / 2 + x[i - 3]
        return a

    return flow.fori_loop(1, 5, body, x * 1)


def swapping(flow, x):
    def body(i, carry):
        a, b, fixed, rate = carry
        return b, a * b * rate + fixed, fixed, rate * 0.5

    return flow.fori_loop(0, 3, body, (x, x[::-1], x / 3, 0.8))[:2]


def recurrent_layer(flow, x):
    weights = x[:4].reshape(2, 2).T

    def cell(h, pair):
        h = (weights @ h + pair[0] * pair[1]) / (1 + h @ h)
        return h, (h, h.sum())

    return flow.scan(cell, x[4:], (x.reshape(3, 2), x[::2]))


def backwards(flow, x):
    return flow.scan(lambda product, each: (product * each, product + each), 1, x, reverse=True)


def branching(flow, x):
    def halve(a):
        a[0] = a[1] * a[2]
        return a / 2, x[3] ** 2

    return flow.cond(x[0] > 0.6, halve, lambda a: (a * a * x, 1.0), x * 1)


def nested(flow, x):
    def outer(i, a):
        def inner(j, a):
            def mix(a):
                a[i] += a[j] * x[j] / 4
                return a

            return flow.cond(x[j] > x[i], mix, lambda a: a, a)

        return flow.fori_loop(0, 6, inner, a)

    return flow.fori_loop(0, 3, outer, x * x)


def triangular(flow, x):
    def outer(i, a):
        a[i] = flow.fori_loop(0, i, lambda j, total: total + a[j] * x[j], a[i])
        return a

    return flow.fori_loop(0, 6, outer, x * 1)


def newton(flow, x):
    def goes_on(carry):
        return (abs(carry[1] * carry[1] - x).max() > 1e-9) & (carry[0] < 50)

    return flow.while_loop(goes_on, lambda c: (c[0] + 1, (c[1] + x / c[1]) / 2), (0, x))


def search(flow, x):
    def goes_on(carry):
        return flow.cond(carry[0] < 6, lambda: carry[1] + x[carry[0]] < 5, lambda: False)

    return flow.while_loop(goes_on, lambda c: (c[0] + 1, c[1] + x[c[0]]), (0, 0.0))


def window(flow, x):
    def body(i, carry):
        a, rate = carry
        a[i] = a[i - 1] * rate + x[i]
        return a, rate / 2

    return flow.fori_loop(x[:3].argmax(), x.argmin() + 1, body, (x * 1, 0.5))


DIFFERENTIABLE = [horner, recurrence, swapping, recurrent_layer, backwards, branching, nested]
PROGRAMS = [*DIFFERENTIABLE, triangular, newton, search, window]
