from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ndwire
from support.numerics import assert_same

pytestmark = pytest.mark.also_on_cluster

X = np.array([1.0, -2.0, 3.0])
Layer = namedtuple("Layer", "w b")


def test_trees_argnums_and_aux(remote):
    def f(scale, params, *, shift):
        (layer,) = params["layers"]
        y = layer.w * layer.b + shift
        return scale * y.sum(), {"y": y}

    params = {"layers": [Layer(remote.put(X.astype("f4")), X)], "unused": (X,)}
    (value, aux), (d_params, d_scale) = ndwire.value_and_grad(f, (-1, 0), True)(
        2.0, params, shift=1
    )
    assert (float(value), float(d_scale), aux["y"].tolist()) == (34, 17, [2, 5, 10])
    assert_same(d_params["layers"][0].w.numpy(), 2 * X.astype("f4"))
    assert_same(d_params["unused"][0].numpy(), np.zeros(3))
    gradient, aux = ndwire.grad(f, has_aux=True)(2.0, params, shift=1)
    assert (float(gradient), list(aux)) == (17, ["y"])


def test_control_flow_that_reads_values(remote):
    def f(x):
        while float(x) < 10:
            x = x * x
        return x

    assert [float(ndwire.grad(f)(x)) for x in (2.0, 4.0, 11.0)] == [32, 8, 1]


def test_other_uses_of_the_same_array_are_constants(remote):
    x = remote.put(X)
    assert_same(ndwire.grad(lambda a, b: (a * b * x).sum())(x, x).numpy(), X * X)


def test_nested_gradients_keep_their_variables_apart(remote):
    assert float(ndwire.grad(lambda x: x * ndwire.grad(lambda y: x + y)(x))(5.0)) == 1
    assert float(ndwire.grad(ndwire.grad(lambda x: 3 * x))(5.0)) == 0


def test_steps_on_other_threads_count(remote):
    def f(x):
        with ThreadPoolExecutor(2) as threads:
            return sum(threads.map(lambda k: (x * k).sum(), range(4)))

    assert ndwire.grad(f)(X).tolist() == [6, 6, 6]


def test_a_function_longer_than_a_batch(remote):
    def f(x):
        for _ in range(1501):
            x = -x
        return x

    assert float(ndwire.grad(f)(1.0)) == -1


def test_stop_gradient(remote):
    assert_same(ndwire.grad(lambda x: (x * ndwire.stop_gradient([x])[0]).sum())(X).numpy(), X)
    assert not ndwire.grad(lambda x: ndwire.stop_gradient(x).sum())(X).numpy().any()


@pytest.mark.parametrize(
    ("f", "x", "message"),
    [
        (lambda x: x.sum() * 1.0, [1, 2], r"an argument is int64\[\]"),
        (lambda x: x, X, "must return a real 0-d remote array"),
        (lambda x: float(x.sum()), X, "must return a real 0-d remote array"),
        (lambda x: x.sum() * 1j, X, "must return a real 0-d remote array"),
        (
            lambda x: ndwire.op("matrix_rank", x) * 1.0,
            np.eye(2),
            "only through matrix_rank at test",
        ),
        (lambda x: ndwire.op("spectral_norm", x).u.sum(), np.eye(2), "only through spectral_norm"),
        (lambda x: (x * np.exp(x)).sum(), X, "NumPy would cut this array off"),
        (lambda x: (x * [x, x]).sum(), 1.0, "NumPy would cut this array off"),
        (lambda x: x.astype(int).sum() / 2, X, "only through astype"),
        (lambda x: ndwire.op("sum", x.numpy()), X, "brought to the client at test_gradients.py"),
    ],
)
def test_a_gradient_that_does_not_exist_is_an_error(remote, f, x, message):
    with pytest.raises(ndwire.InvalidArgument, match=message) as caught:
        ndwire.grad(f)(x)
    assert caught.value.reason == "NO_GRADIENT"
