import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import ndwire
from support.numerics import (
    BFLOAT16,
    DTYPES,
    HALVES,
    INTEGERS,
    assert_same,
    finite_difference,
    sample,
)


def swap(x, flag):
    return x.mT if flag and x.ndim > 1 else x


def reference(x, y, transpose_x=False, transpose_y=False, alpha=1):
    return alpha * (swap(x, transpose_x) @ swap(y, transpose_y))


@st.composite
def products(draw, dtypes):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    batches = draw(mutually_broadcastable_shapes(num_shapes=2, max_dims=3, min_side=0, max_side=3))
    m, k, n = (draw(st.sampled_from([2, 3, 1, 0])) for _ in range(3))
    attrs = {"transpose_x": draw(st.booleans()), "transpose_y": draw(st.booleans())}
    operands = []
    for batch, core, flag in zip(
        batches.input_shapes, [(m, k), (k, n)], attrs.values(), strict=True
    ):
        shape = (k,) if draw(st.integers(0, 4)) == 4 else (*batch, *(core[::-1] if flag else core))
        operands.append(sample(rng, shape, draw(st.sampled_from(dtypes))))
    return rng, *operands, attrs


@given(products([dtype for dtype in DTYPES if dtype not in HALVES]))
def test_shapes_and_promotion_follow_numpy(on, product):
    _, x, y, attrs = product
    want = swap(x, attrs["transpose_x"]) @ swap(y, attrs["transpose_y"])
    assert_same(on.call("matmul", x, y, **attrs), want, ulps=16)


@given(products(["float64", "complex128"]), st.sampled_from([1.0, 0.25, -3.0, 0.0]))
def test_gradients(on, product, alpha):
    rng, x, y, attrs = product
    attrs = {**attrs, "alpha": alpha}
    out = reference(x, y, **attrs)
    g = sample(rng, out.shape, out.dtype)
    dx, dy = on.vjp("matmul", x, y, cotangent=g, **attrs)
    assert_same(dx, finite_difference(lambda x: reference(x, y, **attrs), x, g), ulps=1e8)
    assert_same(dy, finite_difference(lambda y: reference(x, y, **attrs), y, g), ulps=1e8)


@pytest.mark.parametrize(
    ("x_shape", "y_shape", "attrs"),
    [
        ((601, 300), (300, 257), {}),
        ((300, 257), (601, 300), {"transpose_x": True, "transpose_y": True, "alpha": 2.0}),
        ((3, 200, 200), (3, 200, 190), {}),
        ((5, 1, 100, 150), (3, 150, 90), {}),
        ((7, 150, 200), (150, 180), {"transpose_x": True}),
        ((40, 64, 128), (1, 1, 128, 96), {}),
        ((1500,), (1500, 1400), {}),
        ((1500, 1400), (1400,), {}),
        ((3, 700_001), (700_001, 5), {}),
    ],
)
def test_products_large_enough_to_split(on, x_shape, y_shape, attrs):
    rng = np.random.default_rng(0)
    x, y = sample(rng, x_shape), sample(rng, y_shape)
    assert_same(on.call("matmul", x, y, **attrs), reference(x, y, **attrs), ulps=1000)


@pytest.mark.parametrize("dtype", [*INTEGERS, np.dtype(bool)], ids=str)
@pytest.mark.parametrize("bits", [3, 23, 24, 64])
def test_integer_products_are_exact_and_wrap(on, dtype, bits):
    """At 23 bits the sums just fit in a float64, and at 24 they need not."""
    rng = np.random.default_rng(bits)
    values = rng.integers(2 ** (bits - 1), 2**bits, (2, 70, 128), np.uint64)
    x, y = (values % 16 == 5) if dtype.kind == "b" else values.astype(dtype)
    exact = x.astype(object) @ y.astype(object).T
    want = exact.astype(bool) if dtype.kind == "b" else (exact % 2**64).astype("u8").astype(dtype)
    assert_same(on.call("matmul", x, y, transpose_y=True), want)


def test_an_integer_product_long_enough_to_be_cut(on):
    rng = np.random.default_rng(0)
    x, y, probe = (
        sample(rng, shape, "int64") for shape in [(2, 500, 600), (2, 600, 300), (300, 2)]
    )
    assert_same(on.call("matmul", x, y) @ probe, x @ (y @ probe))


def test_an_integer_product_with_more_rows_than_a_gpu_launches(on):
    rng = np.random.default_rng(0)
    x, y = sample(rng, (3_000_000, 3, 2), "int8"), sample(rng, (2, 1), "int8")
    assert_same(on.call("matmul", x, y), x @ y)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_precision_rounds_once(on, dtype):
    ones = np.ones(4096, dtype)
    assert_same(on.call("matmul", ones, ones), np.asarray(4096, dtype))
    # The product alone overflows float16.
    assert_same(on.call("matmul", ones * 16, ones * 16, alpha=2.0**-10), np.asarray(1024, dtype))
    x = np.ones((4096, 1, 1), dtype)
    assert on.vjp("matmul", x, x[0], cotangent=x)[1].item() == 4096


@pytest.mark.parametrize(
    ("other", "result"),
    [
        ("float16", "float32"),
        ("int8", "bfloat16"),
        ("int16", "float32"),
        ("complex64", "complex64"),
    ],
)
def test_bfloat16_promotion(on, other, result):
    got = on.call("matmul", np.ones((1, 3), BFLOAT16), np.ones((3, 1), other))
    assert_same(got, np.full((1, 1), 3, result))


def test_each_gradient_takes_its_own_inputs_dtype(on):
    x, y = np.ones((2, 3), "float16"), np.ones((3, 4), "float64")
    dx, dy = on.vjp("matmul", x, y, cotangent=np.ones((2, 4)))
    assert_same(dx, np.full((2, 3), 4, "float16"))
    assert_same(dy, np.full((3, 4), 2.0))
    assert on.vjp("matmul", x.astype(int), y, cotangent=np.ones((2, 4)))[0] is None


def test_alpha_travels_as_a_double(on):
    assert on.call("matmul", [1.0], [1.0], alpha=0.1) == 0.1
    x = np.float32([2.0**-60])
    assert on.call("matmul", x, x, alpha=2.0**130) == 1024


@pytest.mark.parametrize(
    ("x", "y", "attrs", "message"),
    [
        (2.0, [1.0], {}, "x is 0-d"),
        ([1.0], np.array(2.0), {}, "y is 0-d"),
        (np.ones((2, 3)), np.ones((4, 5)), {}, r"3 and 4 differ: x is \[2, 3\] and y is \[4, 5\]"),
        (np.ones((2, 1, 1)), np.ones((3, 1, 1)), {}, r"batch axes .* \[2\] and \[3\]"),
        ([True], [True], {"alpha": 2}, "alpha must be 1 for a product of bool, not 2"),
    ],
)
def test_errors_name_the_argument_and_the_values(on, x, y, attrs, message):
    with pytest.raises(ndwire.InvalidArgument, match=f"^matmul: .*{message}"):
        on.call("matmul", x, y, **attrs)
