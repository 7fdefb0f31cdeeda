"""`ndwire.numpy.random` gives NumPy's numbers, in arrays on the server."""

import copy
import pickle

import numpy
import pytest
import scipy.sparse
import scipy.stats
from sklearn.cluster import KMeans
from sklearn.ensemble import RandomForestRegressor
from sklearn.model_selection import train_test_split

import ndwire.numpy as np
from support.numpy_cases import assert_same_outcome, cases, check

GENERATORS = ["np.random.default_rng(3)", "np.random.RandomState(3)", "np.random"]


@pytest.mark.parametrize("generator", GENERATORS)
@cases("""
r.random(), r.random(3), r.normal(1, 2, (2, 3)), r.standard_normal(), r.bytes(3)
r.normal(a, abs(a[0])), r.poisson(k), r.binomial(k[0], 0.5, k[2]), r.uniform(a[0, 0], 9)
r.multivariate_normal(a[0], s @ s.T, 2), r.dirichlet(abs(v), 2), r.multinomial(9, [0.5, 0.5])
r.normal(0, -abs(v))
r.shuffle(v), v
r.shuffle(a.T), a
r.shuffle(a[1, ::2]), a
r.shuffle(e), r.shuffle(e.T), e
x = [1, 2, 3, 4, 5]; r.shuffle(x), x
x = numpy.arange(5); r.shuffle(x), x.tolist()
v.flags.writeable = False; r.shuffle(v)
r.shuffle(a, axis=-1), a
r.shuffle(a, 2)
r.permutation(5), r.permutation(k[0]), r.permutation([4, 5, 6]), r.permutation(a), a
r.permutation(t, axis=1), r.permutation(t, 2)
r.permutation(e), r.permutation(e.T)
r.choice(5), r.choice(5, 3), r.choice(v), r.choice(v, ()), r.choice(v, (2, 3)), r.choice(k[0], 2)
r.choice(v, 4, False), r.choice(v, 4, p=k / 10), r.choice(v, 3, False, k / 10), r.choice([v[0], v[1]], 3)
r.choice(["x", "y"], 3), r.choice(v[:0], 0)
r.choice(v, 8, replace=False)
r.choice(v[:0])
r.choice(a), r.choice(t, (2, 2), axis=1), r.choice(t, 2, False, None, -1, False)
x = r.choice(a); x += 1; a
""")
def test_each_generator_draws_as_numpys_does(generator, source):
    check(f"np.random.seed(3); r = {generator}; {source}")
    check(f"np.random.seed(3); r = {generator}; {source}; r.random(2)")


@cases("""
r.integers(5), r.integers(k, 9), r.integers(0, 9, (2, 2), np.uint8, True), r.random(2, np.float32)
r.random(out=a) is a, r.standard_normal(out=t[1]), r.standard_gamma(2, dtype="f", out=f), a, t, f
r.random(out=i)
r.permuted(a), r.permuted(a, axis=1), r.permuted(a.T), r.permuted(t, axis=-2), r.permuted([1, 2, 3]), a
r.permuted(a, axis=0, out=a) is a, a, r.permuted(i, out=a), r.permuted(s, out=s.T), r.permuted(a.T).strides
r.permuted(a, out=i)
r.permuted(a, out=s)
[child.random(2) for child in r.spawn(2)]
np.random.default_rng(r) is r, np.random.default_rng(k).random(2), np.random.RandomState(k).rand(2)
np.random.default_rng(numpy.random.default_rng(1)).random(2)
np.random.Generator(np.random.Philox(np.random.SeedSequence(1))).random(2)
np.random.seed(k[0]); np.random.rand(2, 3), np.random.randn(2), np.random.randint(9, size=3), np.random.ranf(2)
np.random.seed(1); x = np.random.get_state(); y = np.random.rand(2); np.random.set_state(x); y - np.random.rand(2)
np.random.seed(1); numpy.random.rand(), np.random.rand(2)
[isinstance(x, y.random.Generator) for x in (r, numpy.random.default_rng(), np.random.RandomState()) for y in (np, numpy)]
""")
def test_seeds_states_and_outputs(source):
    check(f"r = np.random.default_rng(3); {source}")


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_generator_continues_its_stream(make, duplicate):
    original = make(1)
    original.standard_normal()
    second = duplicate(original)
    assert type(second) is type(original)
    assert_same_outcome(second.standard_normal(3), original.standard_normal(3).numpy())


def test_functions_are_pickled_by_name():
    for function in np.random.rand, np.random.default_rng, np.load, np.testing.assert_allclose:
        assert pickle.loads(pickle.dumps(function)) is function


def test_rearranging_an_array_downloads_nothing(downloads):
    rng, a = np.random.default_rng(0), np.ones((50, 40)) * 2
    rng.shuffle(a)
    np.random.shuffle(a)
    for array in rng.permutation(a), rng.permuted(a, axis=1), rng.choice(a, 5):
        array.wait()
    assert not downloads
    a.numpy()
    assert downloads == [a.size]


X = numpy.random.default_rng(0).normal(size=(30, 3))


@pytest.mark.parametrize(
    ("kind", "use"),
    [
        ("RandomState", lambda r: KMeans(3, random_state=r).fit(X).cluster_centers_),
        (
            "RandomState",
            lambda r: RandomForestRegressor(2, random_state=r).fit(X, X[:, 0]).predict(X),
        ),
        ("RandomState", lambda r: train_test_split(X, random_state=r)[0]),
        ("RandomState", lambda r: scipy.stats.gamma(2).rvs(4, random_state=r)),
        ("default_rng", lambda r: scipy.stats.ortho_group.rvs(3, random_state=r)),
        ("default_rng", lambda r: scipy.stats.qmc.Sobol(2, rng=r).random(4)),
        ("default_rng", lambda r: scipy.sparse.random_array((5, 5), density=0.3, rng=r).toarray()),
    ],
)
def test_libraries_get_local_arrays_from_our_generators(kind, use):
    got, want = use(getattr(np.random, kind)(5)), use(getattr(numpy.random, kind)(5))
    assert type(got) is numpy.ndarray
    numpy.testing.assert_array_equal(got, want)
