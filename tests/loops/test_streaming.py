"""The native loops of `spectral_norm`, against NumPy."""

import numpy as np
import pytest

import ndwire
from ndwire_server.compiler.loops.streaming import streaming_loops
from ndwire_server.compiler.loops.tiering import COMPILER

RNG = np.random.default_rng(0)


@pytest.fixture(params=["float32", "float64"])
def dtype(request, monkeypatch):
    monkeypatch.setattr(COMPILER, "mode", "eager")
    return np.dtype(request.param)


def guarded(size, dtype, offset=16):
    """An array of NaN, and the larger one that it lies in."""
    whole = np.full(size + 48, np.nan, dtype)
    return whole[offset : offset + size], whole


@pytest.mark.parametrize("columns", [1, 15, 16, 37, 64])
def test_both_products_for_any_number_of_rows(dtype, columns):
    for count in range(1, 14):
        rows = guarded(count * columns, dtype)[0].reshape(count, columns)
        rows[...], vector = RNG.integers(-9, 9, rows.shape), RNG.integers(-9, 9, columns)
        (image, around_image), (total, around_total) = (
            guarded(count, dtype),
            guarded(columns, dtype),
        )
        streaming_loops(dtype).both(rows, vector.astype(dtype), image, total)
        np.testing.assert_array_equal(image, rows @ vector)
        np.testing.assert_array_equal(total, rows @ vector @ rows)
        assert np.isnan(around_image).sum() == np.isnan(around_total).sum() == 48


@pytest.mark.parametrize("size", [16, 17, 32, 100])
def test_division_is_exact_at_any_alignment(dtype, size):
    x, divisor = RNG.standard_normal(size).astype(dtype), float(dtype.type(0.3))
    for offset in range(16, 32):
        out, around = guarded(size, dtype, offset)
        streaming_loops(dtype).divide(x, divisor, out)
        np.testing.assert_array_equal(out, x / divisor)
        assert np.isnan(around).sum() == 48


@pytest.mark.parametrize(("dtype", "shape"), [("f4", (2903, 2901)), ("f8", (2051, 3, 683))])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_a_large_weight_is_the_same_compiled_or_not(compiling, plain, dtype, shape, dim):
    weight = RNG.random(shape, dtype) - 0.49
    got, want = (
        server.client.call("spectral_norm", weight, power_iters=3, dim=dim)
        for server in (compiling, plain)
    )
    np.testing.assert_array_equal(got.out, weight / got.sigma)
    for each, expected in zip(got[1:], want[1:], strict=True):
        np.testing.assert_allclose(each, expected, rtol=1e-5, atol=1e-6)


def test_a_large_weight_with_an_infinity_is_refused(compiling):
    weight = np.ones((2900, 2900), "f4")
    weight[-1, 5] = np.inf
    with pytest.raises(ndwire.InvalidArgument, match="sigma is nan"):
        compiling.client.call("spectral_norm", weight, power_iters=2)
