"""Convolution, pooling and resizing in many geometries, and the layers' refusals."""

import numpy as np
import pytest

import ndwire
from support import networks
from support.numerics import assert_same, noting, sample


@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
def test_convolutions_and_their_gradients_in_random_geometries(on, op):
    rng = np.random.default_rng(0)
    for _ in range(24):
        x, weight, bias, attrs = networks.random_conv(rng, "float64")
        if op == "conv_transpose":
            x = networks.conv(x, weight, **attrs)
            bias = sample(rng, (weight.shape[1] * attrs["groups"],))
            attrs["output_padding"] = rng.integers(1, 4, x.ndim - 2) + attrs["stride"]
        with noting((x.shape, weight.shape, attrs)):
            reference = getattr(networks, op)
            want = reference(x, weight, bias, **attrs)
            assert_same(on.call(op, x, weight, bias, **attrs), want, ulps=64)
            # The op is linear in each input, so a gradient is right if it is in a random direction.
            g, dx, dw = (sample(rng, each.shape) for each in (want, x, weight))
            for_x, for_weight, _ = on.vjp(op, x, weight, bias, cotangent=g, **attrs)
            assert np.vdot(for_x, dx) == pytest.approx(np.vdot(g, reference(dx, weight, **attrs)))
            assert np.vdot(for_weight, dw) == pytest.approx(np.vdot(g, reference(x, dw, **attrs)))


@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
@pytest.mark.parametrize(("count", "channels", "groups"), [(3, 48, 1), (1, 96, 96), (1, 256, 2)])
def test_convolutions_of_many_tiles(on, op, count, channels, groups):
    rng = np.random.default_rng(1)
    x = sample(rng, (count, channels, *([900] if groups == 2 else [20, 19])))
    weight = sample(rng, (channels, channels // groups, *[3] * (x.ndim - 2)))
    want = getattr(networks, op)(x, weight, groups=groups, padding=1)
    assert_same(on.call(op, x, weight, groups=groups, padding=1), want, ulps=64)


def test_half_precision_is_summed_in_float32(on):
    ones = np.ones((1, 1, 6000), "float16")
    assert on.call("conv", ones, ones).item() == 6000
    assert on.call("avg_pool", ones * 100, kernel=6000).item() == 100


@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
def test_no_channels_give_the_bias_and_no_items_give_nothing(on, op):
    weight = np.ones((2, 0, 1) if op == "conv" else (0, 2, 1))
    assert on.call(op, np.ones((1, 0, 2)), weight, [3.0, 4.0]).tolist() == [[[3, 3], [4, 4]]]
    assert on.call(op, np.ones((0, 2, 3)), np.ones((2, 2, 1))).shape == (0, 2, 3)


def test_pooling_in_random_geometries(on):
    rng = np.random.default_rng(2)
    for _ in range(24):
        rank = rng.integers(1, 4)
        kernel = rng.integers(1, 4, rank)
        x = rng.integers(0, 5, (2, 2, *rng.integers(5, 8, rank))).astype(float)
        attrs = {
            "kernel": kernel,
            "stride": rng.integers(1, 4, rank),
            "padding": rng.integers(0, np.tile(kernel // 2 + 1, 2)),
            "dilation": rng.integers(1, 3, rank),
            "ceil_mode": bool(rng.integers(2)),
        }
        with noting((x.shape, attrs)):
            assert_same(
                on.call("avg_pool", x, **attrs, count_include_pad=False),
                networks.avg_pool(x, False, **attrs),
                8,
            )
            x[rng.random(x.shape) < 0.1] = np.nan
            x[rng.random(x.shape) < 0.1] = -np.inf
            for op in ("max_pool", "max_pool_indices"):
                assert_same(on.call(op, x, **attrs), getattr(networks, op)(x, **attrs))


def test_a_window_that_is_all_padding(on):
    x, attrs = np.array([[[5.0, 7.0]]]), {"kernel": 1, "padding": 1}
    assert on.call("max_pool", x, **attrs).tolist() == [[[-np.inf, 5, 7, -np.inf]]]
    assert on.call("max_pool_indices", x, **attrs).tolist() == [[[-1, 0, 1, -1]]]
    assert on.vjp("max_pool", x, cotangent=np.ones((1, 1, 4)), **attrs)[0].tolist() == [[[1, 1]]]


def test_layer_norm_keeps_its_digits_far_from_zero(on):
    x = np.array([[-1, 0, 1, 2]], "float32") + 1e6
    assert_same(on.call("layer_norm", x), networks.layer_norm(x.astype(float)).astype("f4"), 4)


@pytest.mark.parametrize(
    ("op", "shapes", "attrs", "cause"),
    [
        ("conv", [(1, 3, 5), (2, 2, 3)], {}, "needs 2 channels, but x has 3"),
        ("conv", [(1, 2, 5), (3, 1, 3)], {"groups": 2}, "groups must divide"),
        ("conv", [(1, 2, 5), (3, 2, 3)], {"groups": 0}, "groups must divide"),
        ("conv", [(1, 2, 2), (2, 2, 3)], {}, "does not fit"),
        ("conv", [(2, 5), (2, 3)], {}, "1 to 3 spatial axes"),
        ("conv", [(1, 2, 5), (2, 2, 3), (3,)], {}, r"bias must have the shape \[2\]"),
        ("conv", [(1, 2, 5), (2, 2, 3)], {"stride": 0}, "stride must be"),
        ("conv", [(1, 2, 5), (2, 2, 3)], {"padding": (1, 1, 1)}, "padding needs"),
        ("conv_transpose", [(1, 2, 1), (2, 2, 3)], {"padding": 2}, "leaves no result"),
        ("max_pool", [(1, 2, 5)], {"kernel": (2, 2)}, "kernel's size must be"),
        ("avg_pool", [(1, 2, 5)], {"kernel": 2, "padding": -1}, "padding must be 0 or more"),
        ("resize", [(4,)], {"size": (2, 2)}, "size must be up to 1"),
        ("resize", [(0,)], {"size": 2}, "no elements to interpolate"),
        ("layer_norm", [(2, 3), (2,)], {}, "weight of shape"),
        ("group_norm", [(2, 3)], {"groups": 2}, "must divide the 3 channels"),
        ("batch_norm", [(2, 3), (3,), (3,), (3,)], {}, "both mean and variance"),
        ("attention", [(3, 2, 4), (2, 5, 4), (2, 5, 4)], {}, "must divide the 3 of query"),
        ("attention", [(2, 4), (5, 3), (5, 4)], {}, "last size of query"),
    ],
)
def test_misfits_are_refused_by_name(client, op, shapes, attrs, cause):
    with pytest.raises(ndwire.InvalidArgument, match=cause):
        client.call(op, *map(np.ones, shapes), **attrs)
