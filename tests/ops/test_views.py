import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import ndwire
from support.numerics import HALVES, assert_same, finite_difference, sample

SHAPES = array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)


def reshaped(x, shape):
    """The contract in NumPy's terms, or None where it is an error."""
    if min(shape, default=0) < -1 or (x.size and 0 in shape[x.ndim :]):
        return None
    try:
        return x.reshape([x.shape[i] if s == 0 and x.size else s for i, s in enumerate(shape)])
    except ValueError:
        return None


@given(SHAPES, st.data())
def test_reshape(on, shape, data):
    x = sample(np.random.default_rng(0), shape)
    entries = st.sampled_from([-1, 0, 1, 2, *shape, math.prod(shape), -2])
    target = data.draw(st.lists(entries, max_size=3))
    want = reshaped(x, target)
    for arguments in ({"shape": target}, {"shape_tensor": np.array(target, np.int32)}):
        if want is None:
            with pytest.raises(ndwire.InvalidArgument, match=r"^reshape: x of shape"):
                on.call("reshape", x, **arguments)
        else:
            assert_same(on.call("reshape", x, **arguments), want)
            assert_same(on.vjp("reshape", x, **arguments, cotangent=want)[0], x)


@given(SHAPES, st.data())
def test_expand_as(on, target, data):
    tail = target[data.draw(st.integers(0, len(target))) :]
    shape = [data.draw(st.sampled_from([1, size, size, 3])) for size in tail]
    rng = np.random.default_rng(0)
    x, g = sample(rng, shape), sample(rng, target)
    fits = all(size in (1, want) for size, want in zip(shape, tail, strict=True))
    for arguments in ({"target_shape": target}, {"target": np.zeros(target, "int8")}):
        if not fits:
            with pytest.raises(ndwire.InvalidArgument, match="is neither 1 nor"):
                on.call("expand_as", x, **arguments)
            continue
        assert_same(on.call("expand_as", x, **arguments), np.broadcast_to(x, target))
        want = finite_difference(lambda x: np.broadcast_to(x, target), x, g)
        assert_same(on.vjp("expand_as", x, **arguments, cotangent=g)[0], want, ulps=1e8)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_half_precision_gradient_is_summed_in_float32(on, dtype):
    g = np.ones((4096, 2), dtype)
    (dx,) = on.vjp("expand_as", g[0], target_shape=g.shape, cotangent=g)
    assert_same(dx, np.full(2, 4096, dtype))


@pytest.mark.parametrize(("dtype", "value"), [("float32", 0.1), ("float16", 0.01), (HALVES[1], 1)])
def test_a_gradient_summed_over_millions_of_rows_does_not_drift(on, dtype, value):
    g = np.full((4_000_000, 4), value, dtype)
    (dx,) = on.vjp("expand_as", g[0], target_shape=g.shape, cotangent=g)
    assert_same(dx, np.full(4, float(g[0, 0]) * len(g)).astype(dtype), ulps=1)


def test_32_axes(on):
    shape = (1,) * 31 + (2,)
    assert on.call("reshape", [1, 2], shape=shape).shape == shape
    assert on.call("expand_as", 1, target_shape=shape).shape == shape


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        ("reshape", {}, "give shape or shape_tensor"),
        ("reshape", {"shape": [-1, -1]}, "only one entry may be -1"),
        ("reshape", {"shape": []}, "it has 6 elements, not 1"),
        ("reshape", {"shape": [2**32, 2**32, 6]}, "it has 6 elements"),
        ("reshape", {"shape": [6] + [1] * 32}, "at most 32 axes"),
        ("reshape", {"shape_tensor": [[2, 3]]}, r"shape_tensor must be 1-D .* not int64\[1, 2\]"),
        ("reshape", {"shape_tensor": np.array([6], "uint8")}, "int32 or int64"),
        ("expand_as", {}, "exactly one of"),
        ("expand_as", {"target": np.ones(6), "target_shape": [6]}, "exactly one of"),
        ("expand_as", {"target_shape": [0]}, "6 is neither 1 nor 0"),
        ("expand_as", {"target_shape": [1] * 32 + [6]}, "at most 32 axes"),
        ("expand_as", {"target_shape": [0, 2**62, 2**62, 6]}, "too large, even when empty"),
        ("permute_dims", {"axes": [0, 0]}, "must name each axis"),
        ("permute_dims", {"axes": [1]}, "axes 1 is out of range"),
    ],
)
def test_errors(on, op, arguments, message):
    with pytest.raises(ndwire.InvalidArgument, match=f"^{op}: .*{message}"):
        on.call(op, np.ones(6), **arguments)
