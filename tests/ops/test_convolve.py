"""`convolve` across the edges of its blocks, and where padding with zeros would be wrong."""

import numpy as np
import pytest


@pytest.mark.parametrize(("n", "m"), [(70_000, 3), (1, 70_000), (700, 900)])
def test_long_integer_signals_are_exact(on, n, m):
    rng = np.random.default_rng(0)
    x, v = rng.integers(-(2**40), 2**40, n), rng.integers(-(2**40), 2**40, m)
    np.testing.assert_array_equal(on.call("convolve", x, v), np.convolve(x, v))


def test_each_row_of_a_stack_is_convolved(on):
    x, v = np.random.default_rng(0).normal(size=(2, 3, 80))
    want = [np.convolve(row, v[0])[70:110] for row in x]
    np.testing.assert_allclose(on.call("convolve", x, v[0], start=70, size=40), want)


def test_inf_reaches_only_the_results_that_it_is_a_term_of(on):
    x, v = np.arange(1.0, 6), np.array([np.inf, 1, 2])
    np.testing.assert_array_equal(on.call("convolve", x, v), np.convolve(x, v))
