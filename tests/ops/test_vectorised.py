"""Long arrays take other formulas than short ones, and must give what the libraries give."""

import numpy as np
import pytest
import scipy.special

import ndwire
from support.numerics import assert_same

# Enough for one call of a formula, and for blocks of a chain.
SIZES = [1 << 12, 1 << 17]


def ends(dtype):
    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.tiny, 1e-9, 0.3, 1, 7, 80, 1e15, limits.max / 5]
    sizes = np.array([*sizes, limits.max, np.inf, np.nan], dtype)
    return np.concatenate([sizes, -sizes])


def in_chain(client, op, x, *others):
    """The op between two negations, so that its result may take its operand's place."""
    return -(-ndwire.op(op, -client.put(-x), *others)).numpy()


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_expit_and_hypot_with_a_scalar(client, dtype, size):
    with np.errstate(all="ignore"):
        for x in (np.resize(ends(dtype), size), np.linspace(-30, 30, size, dtype=dtype)):
            assert_same(in_chain(client, "expit", x), scipy.special.expit(x), ulps=4)
            for side in (1.0, -3e-9, 0.0, 1e-30, 1e30, np.inf, np.nan):
                assert_same(in_chain(client, "hypot", x, side), np.hypot(x, side), ulps=2)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_each_part_of_a_complex_square_root(client, dtype, size):
    parts = ends(np.finfo(dtype).dtype)
    x = np.resize(np.stack(np.meshgrid(parts, parts), -1).view(dtype), size)
    with np.errstate(all="ignore"):
        got, want = in_chain(client, "sqrt", x), np.sqrt(x)
    got, want = got.view(parts.dtype), want.view(parts.dtype)
    limits = np.finfo(dtype)
    np.testing.assert_allclose(got, want, 4 * limits.eps, 2 * limits.smallest_subnormal)
    assert (np.signbit(got) == np.signbit(want))[np.isfinite(want)].all()


def test_every_float16_is_widened_exactly(client):
    every = np.arange(1 << 16, dtype="uint16").view("float16")
    for x in (every, every[np.isfinite(every)]):
        got, want = client.call("astype", x, dtype="float32"), x.astype("float32")
        assert (got.view("uint32") == want.view("uint32")).all()
