"""Convolution, pooling, resizing and norms in models, where ONNX's own node tests do not reach."""

import numpy as np
import pytest

import ndwire
from support.onnx_models import assert_matches_runtime, floats, model, publish

WEIGHTS = {
    "w": floats(4, 2, 3, 2),
    "b": floats(4),
    "half": floats(2),
    "scales": np.float32([1, 1, 0.7, 2.5]),
    "inexact": np.float32([1, 1, 0.6, 1.7]),
    "more": np.float32([1, 1, 2, 1.5]),
}
NODES = [
    (11, 'y = Conv<group=2, strides=[3, 4], auto_pad="SAME_LOWER">(x, w, b)'),
    (11, 'y = Conv<group=2, strides=[2, 1], auto_pad="SAME_UPPER">(x, w)'),
    (11, 'y = ConvTranspose<group=2, strides=[2, 2], auto_pad="SAME_LOWER">(x, w, b)'),
    (11, "y = ConvTranspose<strides=[2, 3], output_shape=[18, 21]>(x, w)"),
    (12, "a, i = MaxPool<kernel_shape=[3, 2], storage_order=1>(x) y = Cast<to=1>(i)"),
    (12, "a, i = MaxPool<kernel_shape=[2, 2]>(x) y = MaxUnpool<kernel_shape=[2, 2]>(a, i)"),
    (
        19,
        "y = AveragePool<kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1, count_include_pad=1>(x)",
    ),
    (18, 'y = LpPool<kernel_shape=[3, 2], p=3, auto_pad="SAME_UPPER">(x)'),
    (11, "y = GlobalLpPool<p=3>(x)"),
    (10, "y = Resize(x, scales)"),
    (10, 'y = Resize<mode="linear">(x, scales)'),
    (13, 'y = Resize<nearest_mode="round_prefer_ceil">(x, "", inexact)'),
    (
        13,
        'y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">'
        '(x, "", inexact)',
    ),
    (13, 'y = Resize<mode="cubic">(x, "", scales)'),
    (9, 'y = Upsample<mode="linear">(x, more)'),
    (7, "y = Upsample<scales=[1.0, 1.0, 3.0, 2.0]>(x)"),
    (18, "y = GroupNormalization<num_groups=2>(x, half, half)"),
    (13, "y = LRN<size=3, alpha=0.5>(x)"),
]


def only_used(nodes):
    return {name: x for name, x in WEIGHTS.items() if f", {name}" in nodes}


@pytest.mark.parametrize(("opset", "nodes"), NODES)
def test_a_layer_matches_the_runtime(client, opset, nodes):
    text = f"g (float[2, 4, 10, 7] x) => (float[] y) {{ {nodes} }}"
    source = model(text, opset, **only_used(nodes))
    assert_matches_runtime(publish(client, source), source, floats(2, 4, 10, 7))


@pytest.mark.parametrize(
    ("opset", "nodes", "cause"),
    [
        (
            19,
            "y = AveragePool<kernel_shape=[2], dilations=[2], ceil_mode=1, count_include_pad=1>(x)",
            "AveragePool with all of",
        ),
        (9, "y, m, v, s, t = BatchNormalization(x, b, b, b, b)", "no training_mode"),
    ],
)
def test_what_has_no_one_meaning_is_refused_at_publish(client, opset, nodes, cause):
    source = model(f"g (float[2, 4, 9] x) => (float[] y) {{ {nodes} }}", opset, **only_used(nodes))
    with pytest.raises(ndwire.Error, match=cause):
        publish(client, source)
