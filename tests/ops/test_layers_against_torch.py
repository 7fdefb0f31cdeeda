"""The layers of neural networks and their gradients, against PyTorch's."""

import numpy as np
import pytest

from support.numerics import assert_same, sample

pytestmark = pytest.mark.torch

IMAGES, HEADS = (2, 4, 9, 8), [(2, 4, 3, 5), (2, 2, 6, 5), (2, 2, 6, 7)]
STEPS = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}
POOL = {"stride": 2, "padding": 1, "ceil_mode": True}
SMOOTH = {"antialias": True, "exclude_outside": True, "cubic_coefficient": -0.5}

# Our op, its inputs' shapes and its attributes, and PyTorch's function and its keywords.
CASES = [
    ("conv", [IMAGES, (6, 2, 3, 2), (6,)], STEPS, "conv2d", STEPS),
    ("conv", [(1, 2, 5, 4, 6), (3, 2, 2, 3, 2)], {"stride": 2}, "conv3d", {"stride": 2}),
    ("conv_transpose", [IMAGES, (4, 3, 3, 2), (6,)], STEPS, "conv_transpose2d", STEPS),
    ("max_pool", [IMAGES], {"kernel": 3, **POOL}, "max_pool2d", {"kernel_size": 3, **POOL}),
    ("avg_pool", [IMAGES], {"kernel": 3, **POOL}, "avg_pool2d", {"kernel_size": 3, **POOL}),
    ("avg_pool", [IMAGES], {"kernel": 2, **POOL}, "avg_pool2d", {"kernel_size": 2, **POOL}),
    ("gelu", [IMAGES], {"approximate": "tanh"}, "gelu", {"approximate": "tanh"}),
    ("layer_norm", [IMAGES], {"axis": 2}, "layer_norm", {"normalized_shape": (9, 8)}),
    ("rms_norm", [IMAGES], {}, "rms_norm", {"normalized_shape": (8,), "eps": 1e-5}),
    ("group_norm", [IMAGES], {"groups": 2}, "group_norm", {"num_groups": 2}),
    (
        "batch_norm",
        [IMAGES],
        {},
        "batch_norm",
        {"running_mean": None, "running_var": None, "training": True},
    ),
    (
        "attention",
        HEADS,
        {"causal": True},
        "scaled_dot_product_attention",
        {"is_causal": True, "enable_gqa": True},
    ),
    (
        "attention",
        [*HEADS, (3, 6)],
        {"scale": 2},
        "scaled_dot_product_attention",
        {"scale": 2, "enable_gqa": True},
    ),
    *[
        ("resize", [IMAGES], {"size": size, **ours}, "interpolate", {"size": size, **theirs})
        for size in [(4, 3), (14, 17)]
        for ours, theirs in [
            ({"mode": "nearest", "coordinates": "asymmetric", "rounding": "floor"}, {}),
            ({}, {"mode": "bilinear"}),
            ({"coordinates": "align_corners"}, {"mode": "bilinear", "align_corners": True}),
            ({"mode": "cubic"}, {"mode": "bicubic"}),
            (SMOOTH, {"mode": "bilinear", "antialias": True}),
            ({"mode": "cubic", **SMOOTH}, {"mode": "bicubic", "antialias": True}),
        ]
    ],
]


@pytest.mark.parametrize(("op", "shapes", "attrs", "function", "keywords"), CASES)
def test_values_and_gradients(client, op, shapes, attrs, function, keywords):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    inputs = [sample(rng, shape) for shape in shapes]
    tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
    want = getattr(torch.nn.functional, function)(*tensors, **keywords)
    assert_same(client.call(op, *inputs, **attrs), want.detach().numpy(), ulps=256)
    g = sample(rng, want.shape)
    want.backward(torch.tensor(g))
    for got, x in zip(client.vjp(op, *inputs, cotangent=g, **attrs), tensors, strict=False):
        assert_same(got, x.grad.numpy(), ulps=256)
