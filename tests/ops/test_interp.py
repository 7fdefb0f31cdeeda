"""`interp` at inf and NaN, at repeated samples, and across the edges of its blocks."""

import numpy as np
import pytest

import ndwire

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize(
    ("xp", "fp"),
    [
        ([0, 1, 1, 2, 3], [1, 2, 5, NAN, 0]),
        ([0, 1, 2, 3], [INF, INF, 1, -INF]),
        ([-INF, 1, 2, INF], [1, 2, 3, 4]),
        ([0, 1e-300, 3], [-1e308, 1e308, 0]),
        ([1], [7]),
    ],
)
def test_the_ends_of_the_range_give_numpys_results(on, xp, fp):
    x = np.array([-INF, -1, 0, 0.5, 1, 1.5, 2, 2.5, 3, 4, INF, NAN])
    got = on.call("interp", x, np.array(xp, float), np.array(fp, float))
    np.testing.assert_allclose(got, np.interp(x, xp, fp))


@pytest.mark.parametrize("shape", [(), (3, 40_000)])
def test_any_number_of_points_is_interpolated(on, shape):
    rng = np.random.default_rng(0)
    x, xp, fp = rng.normal(size=shape), np.sort(rng.normal(size=50)), rng.normal(size=50)
    np.testing.assert_allclose(on.call("interp", x, xp, fp), np.interp(x, xp, fp), atol=1e-12)


@pytest.mark.parametrize("shapes", [[(0,), (0,)], [(2,), (3,)], [(2, 2), (2, 2)]])
def test_the_tables_must_be_vectors_of_one_length(on, shapes):
    with pytest.raises(ndwire.InvalidArgument, match="vectors of one length"):
        on.call("interp", np.ones(2), *map(np.ones, shapes))
