"""Convolutions in native code, and with the steps after them folded in, against plain loops."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import ndwire
import ndwire.array_api as xp
from ndwire._cache import SizedCache
from ndwire.ops.windows import Window
from ndwire_server.backends.cpu import conv as native
from ndwire_server.compiler.loops.machine_code import has_feature
from ndwire_server.compiler.loops.tiering import COMPILER
from ndwire_server.kernels.device import ConvLayer
from support import networks
from support.numerics import assert_same, double, noting, sample


@pytest.fixture(params=["compiling", "plain", "gpu"])
def client(request):
    if request.param == "gpu":
        return request.getfixturevalue("gpus")[0].client
    return request.getfixturevalue(request.param).client


def test_random_geometries(compiling):
    rng, tried = np.random.default_rng(0), 0
    while tried < 24:
        x, weight, bias, attrs = networks.random_conv(rng, "float32", channels=24, size=24)
        want = networks.conv(*map(double, (x, weight, bias)), **attrs)
        # Less work is left to BLAS.
        tried += want.size * weight[0].size >= 1 << 16
        with noting((x.shape, weight.shape, attrs)):
            got = compiling.client.call("conv", x, weight, bias, **attrs)
            assert_same(got, want.astype("float32"), ulps=16)


@pytest.mark.parametrize(
    ("images", "filters", "groups", "stride"),
    [
        ((2, 21, 19, 17), (21, 1, 3, 3), 21, 1),
        ((3, 11, 40, 45), (11, 1, 5, 2), 11, 2),
        ((1, 44, 29, 31), (88, 1, 3, 3), 44, 2),
        ((3, 300, 7, 7), (173, 300, 3, 3), 1, 1),
        ((3, 70, 33, 35), (47, 70, 1, 1), 1, 1),
    ],
    ids=[
        "depthwise",
        "strided depthwise",
        "two filters a channel",
        "cut by filters",
        "cut by positions",
    ],
)
def test_layers_of_many_blocks(compiling, images, filters, groups, stride):
    rng, attrs = np.random.default_rng(1), {"groups": groups, "stride": stride, "padding": 1}
    x, weight = sample(rng, images, "float32"), sample(rng, filters, "float32")
    want = networks.conv(double(x), double(weight), **attrs).astype("float32")
    assert_same(compiling.client.call("conv", x, weight, **attrs), want, ulps=32)


LAYERS = {
    "relu": lambda xp, y, r: xp.maximum(y, 0),
    "residual and clip": lambda xp, y, r: xp.clip(r + y, -1, 6),
    "only an upper bound": lambda xp, y, r: xp.minimum(0.5, y),
    "a sum after the bound": lambda xp, y, r: xp.maximum(y, 0) + r,
    "a bound that is NaN": lambda xp, y, r: xp.maximum(y + r, np.nan),
    "a residual that broadcasts": lambda xp, y, r: xp.maximum(y + r[:1, ...], 0),
    "a residual that is a view": lambda xp, y, r: y + xp.flip(r, axis=-1),
    "a result that is read twice": lambda xp, y, r: xp.maximum(y, 0) * y,
    "reshaped": lambda xp, y, r: xp.maximum(xp.reshape(y, (-1,)) + xp.reshape(r, (-1,)), 0),
}


@pytest.fixture(scope="module")
def layer():
    """The operands of a convolution that is large enough to be optimised, and its result."""
    rng = np.random.default_rng(2)
    x, weight, bias = (sample(rng, s, "float32") for s in [(4, 3, 23, 21), (70, 3, 3, 3), (70,)])
    x[1, 1, 5, 5] = np.nan
    y = networks.conv(*map(double, (x, weight, bias)), padding=1)
    return (x, weight, bias, sample(rng, y.shape, "float32")), y


@pytest.mark.parametrize("name", LAYERS)
def test_the_steps_after_a_convolution(client, layer, name):
    (x, weight, bias, residual), y = map(client.put, layer[0]), layer[1]
    got = LAYERS[name](xp, ndwire.op("conv", x, weight, bias, padding=1), residual)
    assert_same(got.numpy(), LAYERS[name](np, y, layer[0][3]).astype("float32"), ulps=16)


def test_two_convolutions_that_are_added_under_vmap(client, layer):
    (x, weight, bias, _), y = map(client.put, layer[0]), layer[1]

    def block(image):
        first, second = (
            ndwire.op("conv", image[None, ...], weight, b, padding=1) for b in (bias, None)
        )
        return xp.maximum(first + second, 0)[0, ...]

    want = np.maximum(2 * y - layer[0][2][:, None, None], 0)
    assert_same(ndwire.vmap(block)(x).numpy(), want.astype("float32"), ulps=16)


@pytest.mark.parametrize("lanes", [8, 16])
def test_the_native_code_writes_just_its_result_in_registers_of_either_width(monkeypatch, lanes):
    """LLVM splits the vectors that this processor's registers cannot hold."""
    if not has_feature("avx2"):
        pytest.skip("the code is for processors with AVX2")
    monkeypatch.setattr(COMPILER, "mode", "eager")
    monkeypatch.setattr(native, "has_feature", lambda name: name != "avx512f" or lanes == 16)
    monkeypatch.setattr(native, "_CODE", native.OnDemand(native._compile))
    for cache in ("_TABLES", "_SCHEDULES"):
        monkeypatch.setattr(native, cache, SizedCache(1 << 20))
    device = SimpleNamespace(
        cores=1,
        more_memory=lambda nbytes: nullcontext(),
        each=lambda work, parts, threads: [*map(work, parts)],
    )
    rng, window = np.random.default_rng(3), Window((3, 3), (2, 1), (1, 1), (1, 1), (1, 1))
    for groups in (1, 11):
        x, weight = (sample(rng, s, "float32") for s in [(3, 11, 30, 21), (11, 11 // groups, 3, 3)])
        want = networks.conv(double(x), double(weight), stride=(2, 1), padding=1, groups=groups)
        whole = np.full(want.size + 64, np.nan, "float32")
        out = whole[32:-32].reshape(want.shape)
        assert native.convolve(device, ConvLayer(x, weight, *[None] * 4, window, groups), out)
        assert_same(out, want.astype("float32"), ulps=16)
        assert np.isnan(whole).sum() == 64
    assert native._CODE.get().lanes == lanes
