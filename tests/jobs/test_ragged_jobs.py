import warnings

import numpy
import pytest
from numpy.testing import assert_allclose

import ndwire
import ndwire.array_api as xp
import ndwire.numpy as ndnp

W = numpy.arange(6.0).reshape(3, 2)
RNG = numpy.random.default_rng(0)
SOME = RNG.integers(-3, 4, (4, 4, 3)).astype(float)
ONE = -numpy.ones((4, 3))
ONE[1, 0] = 2
ITEMS = [*SOME, -numpy.ones((4, 3)), ONE, numpy.ones((4, 3)), SOME[0, :2], numpy.ones((0, 3))]
BOTH = """
x[x > 0].mean()
x[x > 0]
(np.exp(x[x > 0]) * 2 + x[x > 0]).sum()
x[x > 0].max()
x[x > 0] + x[x < 0]
np.sort(x[x > 0])[::-1]
np.sort(x[x > 0])[-3:].mean()
x[x > 0][1:] - x[x > 0][:-1]
x[x > 0][-2]
np.std(x[x > 0])
np.cumulative_sum(x[x > 0])
np.argmax(x[x > 0])
x[x[:, 0] > 0] @ W
x[x[:, 0] > 0].T @ x[x[:, 0] > 0]
x[x[:, 0] > 0][:, 1]
x[x[:, 0] > 0].sum(axis=0)
x[x[:, 0] > 0].reshape(-1)
x[:, x.sum(axis=0) > 0]
x[x > 0][:, None] * x[x < 0]
x[x > 0][x[x > 0] < 3]
np.where(x[x > 0] > 1, x[x > 0], 0.0)
np.concat([x[x > 0], x[x < 0]])[-1]
np.ones_like(x[x > 0])
np.linalg.vector_norm(x[x > 0])
np.unstack(x[x[:, 0] > 0], axis=1)
np.nonzero(x > 0)
x[np.nonzero(x > 0)]
np.unique_counts(x[x > 0])
""".strip().splitlines()
NUMPY_ONLY = """
np.unique(np.sqrt(x[x != 0]), return_index=True, return_inverse=True, return_counts=True)
np.unique(x)
np.median(x[x > 0])
np.flatnonzero(x)
np.argwhere(x > 0)
np.dot(x[x > 0], x[x > 0])
x[x > 0].var(ddof=1)
np.diff(x[x > 0])
np.array_equal(x[x > 0].sum(), x.sum())
""".strip().splitlines()


def function(text, np):
    return eval(f"lambda x: {text}", {"np": np, "W": W})


def assert_like_numpy(job, reference, items=ITEMS):
    for item, x in zip(job.results(), items, strict=True):
        try:
            with warnings.catch_warnings(action="ignore"):
                expected = reference(x)
        except (ValueError, IndexError):
            assert isinstance(item.error, ndwire.InvalidArgument), (x, item)
            continue
        assert item.error is None, x
        pairs = [(item.value, expected)]
        for got, wanted in zip(*pairs[0], strict=True) if isinstance(expected, tuple) else pairs:
            assert_allclose(got, wanted, 1e-12, 1e-12, strict=True)


@pytest.mark.parametrize(
    ("text", "np"), [*((t, xp) for t in BOTH), *((t, ndnp) for t in BOTH + NUMPY_ONLY)]
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_elements_may_decide_shapes(client, text, np):
    # Naming the module makes the items its arrays.
    job = client.jobs.submit(function(f"np and ({text})", np), ITEMS)
    assert_like_numpy(job, function(text, numpy))


@pytest.mark.parametrize("np", [xp, ndnp])
@pytest.mark.parametrize(
    "text", ["len(y)", "y.shape[0]", "y.size", "sum(y)", "y.nbytes > 8", "np.unstack(y)[0]"]
)
def test_python_cannot_know_the_size(client, text, np):
    f = function(f"np and x * (lambda y: {text})(x[x > 0])", np)
    (item,) = client.jobs.submit(f, [ONE]).results()
    assert "count with `mask.sum()`" in str(item.error)


@pytest.mark.parametrize(
    "text",
    [
        "x * np.size(y)",
        "np.percentile(y, 30)",
        "y.mean(dtype='f4')",
        "np.shape(y), x",
        "np.squeeze(y)",
        "np.array_equal(y, y[:1])",
        "np.array_equiv(y, y[1:])",
        "np.broadcast_arrays(y, y[:1])",
        "np.polyadd(y, y[:1])",
        "np.delete(y, 2)",
        "np.insert(y, 2, 7.0)",
        "np.gradient(y)",
    ],
)
def test_a_guess_at_the_size_never_reaches_a_result(client, text):
    f = function(f"np and (lambda y: ({text}))(x[x > 0])", ndnp)
    (item,) = client.jobs.submit(f, [ONE]).results()
    assert "depends on elements" in str(item.error)


@pytest.mark.parametrize("np", [xp, ndnp])
@pytest.mark.parametrize(
    ("statement", "works"),
    [
        ("y[:] = y[:1] * 2", True),
        ("y[...] = x[x > 1]", True),
        ("y *= 2", True),
        ("y[y > 1] = 0", True),
        ("y[1::3] = 0", False),
        ("y[:200_000] = y * 2", False),
    ],
)
def test_a_write_keeps_the_real_size_or_is_refused(client, np, statement, works):
    def function(np):
        scope = {"np": np}
        exec(f"def f(x):\n y = np and x[x > 0]\n {statement}\n return y", scope)
        return scope["f"]

    job = client.jobs.submit(function(np), ITEMS if works else [ONE])
    if works:
        assert_like_numpy(job, function(numpy))
    else:
        assert all("depends on elements" in str(item.error) for item in job.results())


def test_a_real_size_as_large_as_a_guess_stays_known(client):
    def f(x):
        centred = x - x[x > 0].mean()
        return centred / len(centred[0]), x[x[:, 0] > 0][:, :3] @ W

    items = [numpy.tile(SOME[0], 30_000)]
    assert_like_numpy(client.jobs.submit(f, items), f, items)


def test_programs_and_published_functions_may_use_masks_too(client):
    def f(x):
        return x[x > 0] - x[x > 0].mean()

    assert_like_numpy(client.jobs.submit(ndwire.program(f), ITEMS), f)
    published = client.functions.publish("centred", f, (ONE,))
    assert_allclose(published(SOME[0]), f(SOME[0]))
    assert_allclose(published(client.put(SOME[1])).numpy(), f(SOME[1]))
    assert_like_numpy(client.jobs.submit(published, SOME), f, SOME)
    client.functions.delete("centred")
