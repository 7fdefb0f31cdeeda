import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import ndwire
from support.numerics import (
    HALVES,
    assert_same,
    double,
    finite_difference,
    sample,
    with_singular_values,
)


def flatten(weight, dim):
    return np.moveaxis(weight, dim, 0).reshape(weight.shape[dim], -1)


def reference(weight, u, dim=0, power_iters=1, eps=1e-12):
    matrix = flatten(weight, dim)
    for _ in range(power_iters):
        v = matrix.T @ u
        v = v / (np.linalg.norm(v) + eps)
        u = matrix @ v
        u = u / (np.linalg.norm(u) + eps)
    sigma = u @ matrix @ v
    return weight / sigma, u, v, sigma


@st.composite
def problems(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = draw(array_shapes(min_dims=2, max_dims=4, max_side=3))
    attrs = {
        "dim": draw(st.integers(-len(shape), len(shape) - 1)),
        "power_iters": draw(st.integers(1, 4)),
        "eps": draw(st.sampled_from([1e-12, 0.0, 0.5])),
    }
    return rng, sample(rng, shape), sample(rng, shape[attrs["dim"]]), attrs


@given(problems())
def test_values(on, problem):
    _, weight, u, attrs = problem
    got = on.call("spectral_norm", weight, u, **attrs)
    for each, want in zip(got, reference(weight, u, **attrs), strict=True):
        assert_same(each, want, ulps=1e4)


@given(problems(), st.sampled_from([["out"], ["sigma"], ["out", "sigma", "u", "v"]]))
def test_gradients_hold_the_final_vectors_constant(on, problem, names):
    rng, weight, start, attrs = problem
    attrs = {**attrs, "eps": 1e-12}
    outputs = dict(zip(["out", "u", "v", "sigma"], reference(weight, start, **attrs), strict=True))
    u, v = outputs["u"], outputs["v"]
    cotangent = {name: sample(rng, outputs[name].shape) for name in names}

    def loss(w):
        sigma = u @ flatten(w, attrs["dim"]) @ v
        return np.sum(cotangent.get("out", 0) * w / sigma) + cotangent.get("sigma", 0) * sigma

    want = finite_difference(loss, weight, 1.0)
    again = on.vjp("spectral_norm", weight, start, **attrs, cotangent=cotangent)
    carried = on.vjp(
        "spectral_norm", weight, u, v, dim=attrs["dim"], power_iters=0, cotangent=cotangent
    )
    assert (again[1:], carried[1:]) == ((None,), (None, None))
    assert_same(again[0], want, ulps=1e9)
    assert_same(carried[0], want, ulps=1e9)


def test_the_converged_gradient_is_that_of_the_true_norm(on):
    rng = np.random.default_rng(0)
    weight, g = with_singular_values(rng, [3, 1, 0.5], 4, 3), sample(rng, (4, 3))
    (got,) = on.vjp("spectral_norm", weight, power_iters=100, cotangent=g)
    assert_same(got, finite_difference(lambda w: w / np.linalg.norm(w, 2), weight, g), ulps=1e8)


def test_the_gradient_that_a_constant_cotangent_would_hide(on):
    dw, _, _ = on.vjp(
        "spectral_norm", np.diag([2.0, 1]), [1, 0], [1, 0], cotangent=[[0, 0], [0, 1]]
    )
    assert_same(dw, np.array([[-0.25, 0], [0, 0.5]]), ulps=1e5)


def test_the_returned_vectors_have_no_gradient(on):
    assert on.vjp("spectral_norm", np.eye(2), cotangent={"u": [1.0, 1.0]}) == (None,)


def test_the_default_start_is_the_same_on_every_device(on, client):
    weight = sample(np.random.default_rng(0), (5, 7))
    assert_same(on.call("spectral_norm", weight).u, client.call("spectral_norm", weight).u, ulps=16)


def test_the_next_call_goes_on_from_the_returned_vectors_and_ignores_v(on):
    weight = sample(np.random.default_rng(0), (5, 7))
    first = on.call("spectral_norm", weight, power_iters=2)
    second = on.call("spectral_norm", weight, first.u, np.full(7, np.nan), power_iters=3)
    assert_same(second.sigma, on.call("spectral_norm", weight, power_iters=5).sigma, ulps=16)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_a_weight_large_enough_to_split(on, dim):
    rng = np.random.default_rng(0)
    weight = sample(rng, (120, 110, 100), "float32")
    u = sample(rng, weight.shape[dim])
    got = on.call("spectral_norm", weight, u, dim=dim, power_iters=3)
    for each, want in zip(got, reference(double(weight), u, dim, 3), strict=True):
        assert_same(each, want.astype("float32"), ulps=100)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_precision_is_worked_in_float32(on, dtype):
    weight = np.full((300, 300), 256, dtype)
    out, u, v, sigma = on.call("spectral_norm", weight)
    assert (u.dtype, v.dtype) == ("float32", "float32")
    assert_same(sigma, np.float32(76800), ulps=100)
    assert_same(out, np.full((300, 300), 1 / 300, dtype))


@pytest.mark.parametrize(
    ("dtype", "scale"), [("f4", 1e30), ("f4", 1e-30), ("f8", 1e200), ("f8", 1e-200)]
)
def test_norms_whose_squares_are_out_of_range(on, dtype, scale):
    weight = (np.diag([2, 1]) * scale).astype(dtype)
    sigma = on.call("spectral_norm", weight, power_iters=30, eps=0, outputs="sigma")
    assert float(sigma) / scale == pytest.approx(2)


@pytest.mark.parametrize(
    ("weight", "arguments", "message"),
    [
        (np.eye(2, dtype=int), {}, "weight must be a real float, not int64"),
        (np.eye(2, dtype=complex), {}, "weight must be a real float, not complex128"),
        (np.eye(2), {"dim": -3}, "dim -3 is out of range"),
        (np.eye(2), {"v": [1.0]}, r"v must have the shape \[2\] .* not \[1\]"),
        (np.eye(2), {"u": [1j, 0]}, "u must be real"),
        (np.eye(2), {"power_iters": 0}, "u is missing"),
        (np.eye(2), {"u": [1, 0], "power_iters": 0}, "v is missing"),
        (np.eye(2), {"eps": np.inf}, "eps must be finite"),
        (np.eye(2), {"eps": np.nan}, "eps must be finite"),
        (np.zeros((2, 2)), {}, "sigma is 0.0"),
        (np.full((2, 2), np.inf), {}, "sigma is nan"),
    ],
)
def test_errors(on, weight, arguments, message):
    with pytest.raises(ndwire.InvalidArgument, match=f"^spectral_norm: .*{message}"):
        on.call("spectral_norm", weight, **arguments)
